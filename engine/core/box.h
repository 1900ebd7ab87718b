#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "engine/core/shape.h"

namespace soybean {

/// The integers from `begin` up to, not including, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }

  /// Part `i` of `parts` consecutive parts whose sizes differ by at most one, the larger first.
  Range part(int64_t i, int64_t parts) const {
    const int64_t small = size() / parts;
    const int64_t extra = size() % parts;
    const int64_t first = begin + i * small + std::min(i, extra);
    return {first, first + small + (i < extra ? 1 : 0)};
  }

  /// Part `i` of consecutive parts whose sizes are in a ratio, with each edge rounded to the nearest integer.
  Range part_in_ratio(int64_t i, std::span<const int64_t> ratio) const;

  auto operator<=>(const Range&) const = default;  // NOLINT(modernize-use-nullptr): clang-tidy 14 misreads it
};

inline Range intersect(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

/// One number for each dimension of a tensor of any rank.
using DimArray = std::array<int64_t, kMaxDims>;

/// A rectangular part of a tensor: one range per logical dimension. A tile is a box's elements, stored densely in
/// the box's order. That is `unmarked_order` unless it is given.
class Box {
 public:
  Box() = default;
  Box(std::initializer_list<Range> ranges);
  /// The whole of a tensor.
  explicit Box(const Shape& shape);
  Box(const Shape& shape, StorageOrder order) : Box(Box(shape).in_order(order)) {}
  /// A box whose ranges are yet to be set.
  static Box of_rank(int rank, StorageOrder order) {
    Box box;
    box.rank_ = rank;
    return box.in_order(order);
  }

  StorageOrder order() const { return order_; }
  /// The same elements, stored in another order. Up to rank 2 there is only row-major.
  Box in_order(StorageOrder order) const;
  /// The logical dimension at `position` in memory, from the outermost.
  int dim_at(int position) const { return stored_dim(order_, rank_, position); }
  /// An empty box of the same rank and order, even for a scalar.
  Box none() const;

  int rank() const { return rank_; }
  Range& operator[](int dim) { return ranges_[dim]; }
  const Range& operator[](int dim) const { return ranges_[dim]; }
  int64_t size(int dim) const { return ranges_[dim].size(); }

  Shape shape() const;
  int64_t volume() const;
  bool empty() const { return volume() == 0; }
  bool contains(const Box& part) const;

  /// The distance in this box's tile between neighbours along each logical dimension.
  DimArray dim_strides() const;
  /// Where `part` starts in this box's tile.
  int64_t offset_of(const Box& part) const;
  /// Whether `part` is one unbroken run of this box's tile.
  bool is_run(const Box& part) const;

  /// Part `i` of `parts` along the outermost dimension longer than one, so that each part is a run. The first
  /// part of a scalar is all of it.
  Box part(int64_t i, int64_t parts) const;
  Box part_in_ratio(int64_t i, std::span<const int64_t> ratio) const;

  auto operator<=>(const Box&) const = default;  // NOLINT(modernize-use-nullptr): clang-tidy 14 misreads it

 private:
  /// The dimension that `part` divides.
  int parted_dim() const;

  int rank_ = 0;
  StorageOrder order_ = StorageOrder::RowMajor;
  /// Marks an empty box of a scalar, which has no range to be empty.
  bool absent_ = false;
  std::array<Range, kMaxDims> ranges_{};
};

Box intersect(const Box& a, const Box& b);
std::string to_string(const Box& box);  ///< [0:4, 0:3]

}  // namespace soybean
