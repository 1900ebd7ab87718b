#pragma once

#include <cstdint>

#include "engine/core/element_type.h"

namespace soybean::standin {

/// One spatial dimension of a convolution.
struct Axis {
  int64_t input = 0, filter = 0, pad = 0, stride = 1, dilation = 1;

  int64_t reach() const { return (filter - 1) * dilation + 1; }
  int64_t output() const { return (input + 2 * pad - reach()) / stride + 1; }
};

/// y[n, p, q, k] = sum over r, s and c of x[n, p * stride + r * dilation - pad, (likewise q, s), first + c] *
/// w[k, r, s, c], where `first` is the first input channel of k's group. All three are packed in that order.
struct Convolution {
  int64_t images = 0, channels = 0, filters = 0, groups = 1;
  Axis height, width;
  bool flipped = false;  ///< a true convolution, which reads w backwards along r and s

  ElementType type = ElementType::Float32;

  int64_t x_elements() const { return images * height.input * width.input * channels; }
  int64_t w_elements() const { return filters * height.filter * width.filter * (channels / groups); }
  int64_t y_elements() const { return images * height.output() * width.output() * filters; }
};

/// Each pass takes its operands in cuDNN's order.
enum class Pass {
  Forward,         ///< x, w -> y
  BackwardData,    ///< w, dy -> dx
  BackwardFilter,  ///< x, dy -> dw
};

/// result = alpha * pass(first, second) + beta * result. With beta 0, `result` is not read.
void convolve(const Convolution& shape, Pass pass, float alpha, const float* first, const float* second, float beta,
              float* result);

}  // namespace soybean::standin
