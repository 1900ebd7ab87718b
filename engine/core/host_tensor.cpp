#include "engine/core/host_tensor.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "engine/core/box_op.h"
#include "engine/core/error.h"
#include "engine/core/parallel.h"

namespace soybean {
namespace {

/// Calls `visit(offset in the row-major whole, offset in the tile)` for each element of `box`, on the calling thread's
/// threads if `shares`.
template <typename Visit>
void for_each_element(const Shape& shape, const Box& box, Visit visit, bool shares = false) {
  SOYBEAN_ASSERT(static_cast<int>(shape.size()) == box.rank());
  if (box.empty()) return;
  const Box whole(shape, StorageOrder::RowMajor);
  // Where the orders differ, rows are single elements and a pixel has few, so two levels are walked here.
  const BoxOp walk = BoxOp::strided(box, box, whole, whole);
  const int64_t first = whole.offset_of(box);
  const int64_t outer = walk.depth > 1 ? walk.rows[1] : 1;
  const int64_t rows = outer * walk.rows[0];
  const auto run = [&](Range planes) {
    // A write of bytes might change anything that is not the loop's own.
    const Visit own = visit;
    const BoxOp steps = walk;
    int64_t at = planes.begin * rows * steps.length;
    for (int64_t plane = planes.begin; plane < planes.end; ++plane) {
      int64_t start = first + steps.row_start(plane * rows, steps.first_steps);
      for (int64_t k = 0; k < outer; ++k, start += steps.first_steps[1]) {
        if (steps.length == 1) {
          for (int64_t i = 0; i < steps.rows[0]; ++i) own(start + i * steps.first_steps[0], at++);
          continue;
        }
        for (int64_t i = 0; i < steps.rows[0]; ++i) {
          for (int64_t j = 0; j < steps.length; ++j) own(start + i * steps.first_steps[0] + j, at++);
        }
      }
    }
  };
  const int64_t planes = walk.row_count() / rows;
  shares ? parallel_for(planes, rows * walk.length, run) : run({0, planes});
}

}  // namespace

void copy_to_tile(const Shape& shape, const float* whole, const Box& box, float* tile) {
  for_each_element(shape, box, [=](int64_t place, int64_t at) { tile[at] = whole[place]; });
}

void copy_from_tile(const Shape& shape, float* whole, const Box& box, const float* tile) {
  for_each_element(shape, box, [=](int64_t place, int64_t at) { whole[place] = tile[at]; });
}

void HostTensor::read_tile(const Box& box, float* tile) const { copy_to_tile(shape, values.data(), box, tile); }

std::vector<float> HostTensor::tile(const Box& box) const {
  std::vector<float> elements(box.volume());
  read_tile(box, elements.data());
  return elements;
}

void HostTensor::write_tile(const Box& box, const float* tile) { copy_from_tile(shape, values.data(), box, tile); }

void HostTensor::add_tile(const Box& box, const float* tile) {
  for_each_element(shape, box, [tile, sums = values.data()](int64_t whole, int64_t at) { sums[whole] += tile[at]; });
}

bool HostTensor::is_finite() const {
  // Without an early exit, the loop is vectorised.
  const float* data = values.data();
  const size_t count = values.size();
  int faults = 0;
#pragma omp simd reduction(| : faults)
  for (size_t i = 0; i < count; ++i) faults |= std::abs(data[i]) <= std::numeric_limits<float>::max() ? 0 : 1;
  return faults == 0;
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
    const auto copy = [to = tile.bytes, from = data_.bytes](int64_t whole, int64_t at) {
      std::memcpy(to + at * sizeof(T), from + whole * sizeof(T), sizeof(T));
    };
    for_each_element(shape_, box, copy, true);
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

std::vector<Difference> compare(const NamedTensors& tested, const NamedTensors& reference, double floor) {
  double all = 0;
  for (const auto& [name, tensor] : reference) all = std::hypot(all, norm(tensor.values));

  std::vector<Difference> differences;
  for (const auto& [name, expected] : reference) {
    const double excess = distance_between(tested.at(name), expected) - floor * all;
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
