#include "engine/core/box.h"

#include <numeric>

#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {

Range Range::part_in_ratio(int64_t i, std::span<const int64_t> ratio) const {
  const int64_t before = std::accumulate(ratio.begin(), ratio.begin() + i, int64_t{0});
  const int64_t total = std::accumulate(ratio.begin() + i, ratio.end(), before);
  // The edge is computed in two terms, so that no product overflows.
  const auto edge = [&](int64_t sum) {
    return begin + size() / total * sum + (size() % total * sum + total / 2) / total;
  };
  return {edge(before), edge(before + ratio[i])};
}

Box::Box(std::initializer_list<Range> ranges) : rank_(static_cast<int>(ranges.size())), order_(unmarked_order(rank_)) {
  SOYBEAN_ASSERT(rank_ <= kMaxDims);
  std::copy(ranges.begin(), ranges.end(), ranges_.begin());
}

Box::Box(const Shape& shape) : rank_(static_cast<int>(shape.size())), order_(unmarked_order(rank_)) {
  SOYBEAN_ASSERT(rank_ <= kMaxDims);
  for (int dim = 0; dim < rank_; ++dim) ranges_[dim] = {0, shape[dim]};
}

Box Box::in_order(StorageOrder order) const {
  Box result = *this;
  result.order_ = rank_ > 2 ? order : StorageOrder::RowMajor;
  return result;
}

Box Box::none() const {
  Box result = *this;
  result.ranges_ = {};
  result.absent_ = rank_ == 0;
  return result;
}

Shape Box::shape() const {
  Shape extents(rank_);
  for (int dim = 0; dim < rank_; ++dim) extents[dim] = size(dim);
  return extents;
}

int64_t Box::volume() const {
  int64_t count = absent_ ? 0 : 1;
  for (int dim = 0; dim < rank_; ++dim) count *= size(dim);
  return count;
}

bool Box::contains(const Box& part) const {
  for (int dim = 0; dim < rank_; ++dim) {
    if (part[dim].begin < ranges_[dim].begin || part[dim].end > ranges_[dim].end) return false;
  }
  return !absent_;
}

DimArray Box::dim_strides() const {
  DimArray result{};
  int64_t stride = 1;
  for (int position = rank_ - 1; position >= 0; --position) {
    const int dim = dim_at(position);
    result[dim] = stride;
    stride *= size(dim);
  }
  return result;
}

int64_t Box::offset_of(const Box& part) const {
  const DimArray stride = dim_strides();
  int64_t offset = 0;
  for (int dim = 0; dim < rank_; ++dim) offset += (part[dim].begin - ranges_[dim].begin) * stride[dim];
  return offset;
}

bool Box::is_run(const Box& part) const {
  const DimArray stride = dim_strides();
  int64_t span = 1;
  for (int dim = 0; dim < rank_; ++dim) span += (part.size(dim) - 1) * stride[dim];
  return span == part.volume();
}

int Box::parted_dim() const {
  int position = 0;
  while (position + 1 < rank_ && size(dim_at(position)) == 1) ++position;
  return dim_at(position);
}

Box Box::part(int64_t i, int64_t parts) const {
  if (rank_ == 0) return i == 0 ? *this : none();
  Box result = *this;
  result[parted_dim()] = ranges_[parted_dim()].part(i, parts);
  return result;
}

Box Box::part_in_ratio(int64_t i, std::span<const int64_t> ratio) const {
  if (rank_ == 0) return part(i, std::ssize(ratio));
  Box result = *this;
  result[parted_dim()] = ranges_[parted_dim()].part_in_ratio(i, ratio);
  return result;
}

Box intersect(const Box& a, const Box& b) {
  Box result = a.rank() == 0 && b.empty() ? a.none() : a;
  for (int dim = 0; dim < a.rank(); ++dim) result[dim] = intersect(a[dim], b[dim]);
  return result;
}

std::string to_string(const Box& box) {
  std::vector<std::string> ranges;
  ranges.reserve(box.rank());
  for (int dim = 0; dim < box.rank(); ++dim) ranges.push_back(fmt::format("{}:{}", box[dim].begin, box[dim].end));
  return fmt::format("[{}]", fmt::join(ranges, ", "));
}

}  // namespace soybean
