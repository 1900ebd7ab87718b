#pragma once

#include <array>
#include <cstdint>

#include "engine/graph/tensor.h"

namespace soybean::ops {

/// How one dimension is resized. Position i of the result is at `scale * i + shift` in the input, or at its nearer end.
struct Resampling {
  /// A value is interpolated between its two neighbours, or taken from one of them. A Nearest tie goes down, and a
  /// NearestUp one up.
  enum class Mode : uint8_t { Linear, Floor, Ceil, Nearest, NearestUp };

  int64_t size = 1;
  double scale = 1;
  double shift = 0;
  Mode mode = Mode::Linear;
};

Tensor resample(Tensor x, int dim, const Resampling& resampling);

/// Images at another height and width, as PyTorch's `interpolate` gives them in its modes "nearest" and "bilinear".
Tensor resize_nearest(Tensor x, const std::array<int64_t, 2>& size);
Tensor resize_bilinear(Tensor x, const std::array<int64_t, 2>& size, bool align_corners = false);

}  // namespace soybean::ops
