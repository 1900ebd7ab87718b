#pragma once

// What the general ops' references are written with.

#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "tests/ops/reference.h"

namespace soybean {

using reference::Array;
using Given = const std::vector<Array>&;

/// The element at a place that is lined up with the array's end, and broadcast.
inline double element_at(const Array& array, const Shape& place) {
  int64_t offset = 0;
  for (size_t dim = 0; dim < array.shape.size(); ++dim)
    offset = offset * array.shape[dim] + (array.shape[dim] > 1 ? place[place.size() - array.shape.size() + dim] : 0);
  return array.values.at(offset);
}

inline Array tabulate(const Shape& shape, const std::function<double(Shape)>& value) {
  Array array(shape);
  Shape place(shape.size());
  for (double& element : array.values) {
    element = value(place);
    for (size_t dim = shape.size(); dim-- > 0;) {
      if (++place[dim] < shape[dim]) break;
      place[dim] = 0;
    }
  }
  return array;
}

/// The elements along one dimension through a place.
inline std::vector<double> line_through(const Array& array, Shape place, size_t dim) {
  std::vector<double> line;
  for (place[dim] = 0; place[dim] < array.shape[dim]; ++place[dim]) line.push_back(element_at(array, place));
  return line;
}

inline double total_of(const std::vector<double>& values, const std::function<double(double)>& term) {
  return std::accumulate(values.begin(), values.end(), 0.0,
                         [&](double sum, double value) { return sum + term(value); });
}

inline double log_total_exp(const std::vector<double>& values) {
  return std::log(total_of(values, [](double x) { return std::exp(x); }));
}

inline HostTensor holding(const Shape& shape, std::vector<float> values) {
  HostTensor tensor(shape);
  tensor.values = std::move(values);
  return tensor;
}

}  // namespace soybean
