#pragma once

#include <functional>
#include <vector>

#include "engine/core/host_tensor.h"
#include "engine/graph/kernel.h"
#include "ops/kernels/sliding.h"
#include "ops/lrn/lrn.h"

/// Each op by its formula: plain loops over whole row-major tensors, in double precision.
namespace soybean::reference {

struct Array {
  Shape shape;
  std::vector<double> values;

  explicit Array(const Shape& extents) : shape(extents), values(volume(extents)) {}
  explicit Array(const HostTensor& tensor) : shape(tensor.shape), values(tensor.values.begin(), tensor.values.end()) {}

  double& at(int64_t n, int64_t c, int64_t h, int64_t w) {
    return values[((n * shape[1] + c) * shape[2] + h) * shape[3] + w];
  }
  double at(int64_t n, int64_t c, int64_t h, int64_t w) const { return const_cast<Array&>(*this).at(n, c, h, w); }
};

Array conv(const Array& x, const Array& f, const Windows& windows, int64_t groups);
/// The gradients of x and f, for shapes too large for finite differences.
std::vector<Array> conv_gradients(const Array& x, const Array& f, const Array& dy, const Windows& windows,
                                  int64_t groups);
Array linear(const Array& x, const Array& w);
Array add_bias(Array x, const Array& b);
Array relu(Array x);
Array pool(const Array& x, const Windows& windows, bool max, bool count_padding = true);
Array adaptive_avg_pool(const Array& x, int64_t height, int64_t width);
Array map(Array x, const std::function<double(double)>& function);
/// b may have extents of 1, or be [c].
Array combine(Array a, Array b, const std::function<double(double, double)>& function);
/// x, weight and bias, and then the mean and the variance if they are not the batch's.
Array batch_norm(const std::vector<Array>& inputs, double eps);
Array concat(const std::vector<Array>& parts, int dim);
Array pad(const Array& x, const std::array<int64_t, 4>& sides, double value);
Array transpose(const Array& x, const std::array<int, 3>& order);
Array local_response_norm(const Array& x, const LrnSettings& settings);
Array dropout(Array x, double p, std::string_view key, const StepState& state);
Array flatten(Array x);
Array softmax_cross_entropy(const Array& x, const Array& labels);

}  // namespace soybean::reference
