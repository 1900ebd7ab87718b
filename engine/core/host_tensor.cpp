#include "engine/core/host_tensor.h"

#include <cmath>
#include <limits>

#include "engine/core/error.h"

namespace soybean {
namespace {

/// Calls `visit(offset in the row-major whole, offset in the tile)` for each element of `box`.
template <typename Visit>
void for_each_element(const Shape& shape, const Box& box, Visit visit) {
  SOYBEAN_ASSERT(static_cast<int>(shape.size()) == box.rank());
  if (box.empty()) return;
  Strides logical{};
  int64_t first = 0;
  int64_t stride = 1;
  for (int dim = box.rank() - 1; dim >= 0; --dim) {
    logical[dim] = stride;
    first += box[dim].begin * stride;
    stride *= shape[dim];
  }
  Strides size{1, 1, 1, 1};
  Strides step{};
  for (int position = 0; position < box.rank(); ++position) {
    const int dim = stored_dim(box.rank(), position);
    size[kMaxRank - box.rank() + position] = box.size(dim);
    step[kMaxRank - box.rank() + position] = logical[dim];
  }
  int64_t at = 0;
  for (int64_t a = 0; a < size[0]; ++a) {
    for (int64_t b = 0; b < size[1]; ++b) {
      for (int64_t c = 0; c < size[2]; ++c) {
        const int64_t row = first + a * step[0] + b * step[1] + c * step[2];
        for (int64_t d = 0; d < size[3]; ++d) visit(row + d * step[3], at++);
      }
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

double norm(std::span<const float> values) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  return std::sqrt(squares);
}

std::vector<Difference> compare(const NamedTensors& tested, const NamedTensors& reference) {
  double all = 0;
  for (const auto& [name, tensor] : reference) all = std::hypot(all, norm(tensor.values));

  std::vector<Difference> differences;
  for (const auto& [name, expected] : reference) {
    const HostTensor& found = tested.at(name);
    SOYBEAN_ASSERT(found.shape == expected.shape);
    double squares = 0;
    for (size_t i = 0; i < found.values.size(); ++i) {
      const double gap = static_cast<double>(found.values[i]) - expected.values[i];
      squares += gap * gap;
    }
    const double excess = std::sqrt(squares) - 1e-7 * all;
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
