#include "ops/resize/resize.h"

#include <cmath>

#include "engine/core/error.h"
#include "ops/kernels/indexed.h"
#include "ops/kernels/loops.h"
#include "ops/resize/resize_body.h"

namespace soybean::ops {

namespace {

/// The offset that turns each rounding into a floor. A position that should be whole, or a half, may be a rounding
/// short of it.
double offset_for(Resampling::Mode mode) {
  constexpr double kSlack = 1e-6;
  constexpr std::array kOffsets = {0.0, kSlack, 1 - kSlack, 0.5 - kSlack, 0.5 + kSlack};
  return kOffsets[static_cast<size_t>(mode)];
}

MakeKernel resample_kernel(int dim, const Resampling& how, int64_t extent, bool is_gradient) {
  return [=](const Tile& tile, Loops loops) {
    const Range read = tile.inputs[0][dim];
    const AroundDim written(tile.outputs[0], dim);
    const ResampleBody body{how.scale,
                            how.shift + offset_for(how.mode),
                            how.mode == Resampling::Mode::Linear,
                            is_gradient,
                            extent,
                            read.begin,
                            read.size(),
                            written.range.begin,
                            Divisor(written.range.size()),
                            written.inner};
    return loops.elementwise(body, checked_grid(written.outer * written.range.size(), written.inner), tile.type);
  };
}

Tensor resize_images(Tensor x, const std::array<int64_t, 2>& size, Resampling::Mode mode, bool align_corners) {
  if (x.shape().size() != 4)
    throw InputError("resize: it takes images, but its input has shape {}", to_string(x.shape()));
  for (const int dim : {2, 3}) {
    const int64_t corner = align_corners ? 1 : 0;
    const double scale = static_cast<double>(x.shape()[dim] - corner) /
                         static_cast<double>(std::max<int64_t>(size[dim - 2] - corner, 1));
    x = resample(
        x, dim, {size[dim - 2], scale, mode == Resampling::Mode::Linear && !align_corners ? (scale - 1) / 2 : 0, mode});
  }
  return x;
}

}  // namespace

// Splitting the input's positions leaves partial sums, and splitting the result's needs all of the input's.
Tensor resample(Tensor x, int dim, const Resampling& resampling) {
  dim = checked_dim("resize", x, dim);
  if (resampling.size < 1 || !(resampling.scale >= 0) || !std::isfinite(resampling.scale + resampling.shift))
    throw InputError("resize: it cannot make {} elements at a scale of {}", resampling.size, resampling.scale);
  const int64_t extent = x.shape()[dim];
  if (resampling.size == extent && resampling.scale == 1 && resampling.shift == 0) return x;
  const Indexed from = indexed("x", x);
  Indexed to = from.named("y");
  to.dims[dim] = "resized";
  const double flops = 4 / static_cast<double>(extent);
  const auto gradient = [=](const GradientArgs& args) {
    return apply_loops("resize dx", signature_of({to.named("dy")}, {from.named("dx")}).flops(flops), {args.dy()},
                       resample_kernel(dim, resampling, extent, true));
  };
  return apply_loops(
             "resize", signature_of({from}, {to}).extent("resized", resampling.size).flops(flops), {x},
             resample_kernel(dim, resampling, extent, false), gradient,
             {.dims = {dim}, .settings = {resampling.scale, resampling.shift, static_cast<double>(resampling.mode)}})
      .front();
}

Tensor resize_nearest(Tensor x, const std::array<int64_t, 2>& size) {
  return resize_images(x, size, Resampling::Mode::Floor, false);
}

Tensor resize_bilinear(Tensor x, const std::array<int64_t, 2>& size, bool align_corners) {
  return resize_images(x, size, Resampling::Mode::Linear, align_corners);
}

}  // namespace soybean::ops
