#include "engine/core/host_tensor.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "engine/core/box_op.h"
#include "engine/core/error.h"

namespace soybean {
namespace {

/// Calls `visit(offset in the row-major whole, offset in the tile)` for each element of `box`.
template <typename Visit>
void for_each_element(const Shape& shape, const Box& box, Visit visit) {
  SOYBEAN_ASSERT(static_cast<int>(shape.size()) == box.rank());
  if (box.empty()) return;
  const Box whole(shape, StorageOrder::RowMajor);
  // Where the orders differ, rows are single elements, so the innermost level is walked here.
  const BoxOp walk = BoxOp::strided(box, box, whole, whole);
  const int64_t first = whole.offset_of(box);
  int64_t at = 0;
  for (int64_t row = 0, rows = walk.row_count(); row < rows; row += walk.rows[0]) {
    const int64_t start = first + walk.row_start(row, walk.first_steps);
    for (int64_t i = 0; i < walk.rows[0]; ++i) {
      for (int64_t j = 0; j < walk.length; ++j) visit(start + i * walk.first_steps[0] + j, at++);
    }
  }
}

}  // namespace

void HostTensor::read_tile(const Box& box, float* tile) const {
  for_each_element(shape, box, [&](int64_t whole, int64_t at) { tile[at] = values[whole]; });
}

std::vector<float> HostTensor::tile(const Box& box) const {
  std::vector<float> elements(box.volume());
  read_tile(box, elements.data());
  return elements;
}

void HostTensor::write_tile(const Box& box, const float* tile) {
  for_each_element(shape, box, [&](int64_t whole, int64_t at) { values[whole] = tile[at]; });
}

void HostTensor::add_tile(const Box& box, const float* tile) {
  for_each_element(shape, box, [&](int64_t whole, int64_t at) { values[whole] += tile[at]; });
}

bool HostTensor::is_finite() const {
  return std::all_of(values.begin(), values.end(), [](float value) { return std::isfinite(value); });
}

void TensorView::require_count(int64_t values) const {
  if (values != volume(shape_))
    throw InputError("a tensor of shape {} cannot have {} values", to_string(shape_), values);
}

std::span<const std::byte> TensorView::bytes() const {
  return {data_.bytes, static_cast<size_t>(volume(shape_) * element_bytes(type()))};
}

void TensorView::read_tile(const Box& box, ElementPointer tile) const {
  SOYBEAN_ASSERT(tile.type == type());
  with_element_type(type(), [&]<typename T>(T) {
    for_each_element(shape_, box, [&](int64_t whole, int64_t at) {
      std::memcpy(tile.bytes + at * sizeof(T), data_.bytes + whole * sizeof(T), sizeof(T));
    });
  });
}

double norm(std::span<const float> values) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  return std::sqrt(squares);
}

double distance_between(const HostTensor& a, const HostTensor& b) {
  SOYBEAN_ASSERT(a.shape == b.shape);
  double squares = 0;
  for (size_t i = 0; i < a.values.size(); ++i) {
    const double gap = static_cast<double>(a.values[i]) - b.values[i];
    squares += gap * gap;
  }
  return std::sqrt(squares);
}

std::vector<Difference> compare(const NamedTensors& tested, const NamedTensors& reference, double floor,
                                const std::map<std::string, double>& allowances) {
  double all = 0;
  for (const auto& [name, tensor] : reference) all = std::hypot(all, norm(tensor.values));

  std::vector<Difference> differences;
  for (const auto& [name, expected] : reference) {
    const double excess = distance_between(tested.at(name), expected) - floor * all -
                          (allowances.contains(name) ? allowances.at(name) : 0);
    const double error = excess <= 0 ? 0 : excess / norm(expected.values);
    differences.push_back({name, std::isnan(error) ? std::numeric_limits<double>::infinity() : error});
  }
  sort_worst_first(differences);
  return differences;
}

void sort_worst_first(std::vector<Difference>& differences) {
  std::stable_sort(differences.begin(), differences.end(),
                   [](const Difference& a, const Difference& b) { return a.error > b.error; });
}

}  // namespace soybean
