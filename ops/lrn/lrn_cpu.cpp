#include "engine/core/parallel.h"
#include "engine/graph/op.h"
#include "ops/kernels/arrays.h"
#include "ops/lrn/lrn_tile.h"

namespace soybean {
namespace {

/// Calls `visit(first output, first input, count)` for each shift of the window, with the channels that it pairs.
template <typename Visit>
void for_each_shift(const LrnTile& tile, Visit visit) {
  const int64_t reach = std::min(tile.reach, tile.inputs);
  for (int64_t shift = tile.offset - reach; shift <= tile.offset + reach; ++shift) {
    const Range outputs = intersect({0, tile.outputs}, {-shift, tile.inputs - shift});
    if (!outputs.empty()) visit(outputs.begin, outputs.begin + shift, outputs.size());
  }
}

/// A kernel that calls `body(args, pixel, base, spare)` with the base of each power, and a spare row as long.
template <typename Body>
std::unique_ptr<Kernel> for_each_pixel(const LrnTile& tile, Body body) {
  const int threads = thread_count();
  // Rows of whole cache lines, so that threads share none and each row is vectorised alike.
  const int64_t row = round_up(tile.outputs, 16);
  const auto run = [=](const KernelArgs& args) {
    parallel_run(threads, [&](int thread) {
      float* base = reinterpret_cast<float*>(args.workspace) + 2 * row * thread;
      const Range pixels = Range{0, tile.pixels}.part(thread, threads);
      for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
        const float* x = args.inputs[0] + pixel * tile.inputs;
        array(base, tile.outputs).setConstant(tile.k);
        for_each_shift(tile, [&](int64_t c, int64_t d, int64_t count) {
          array(base + c, count) += tile.weight * array(x + d, count).square();
        });
        body(args, pixel, array(base, tile.outputs), array(base + row, tile.outputs));
      }
    });
  };
  return make_kernel(run, 2 * row * threads * kElementBytes);
}

}  // namespace

std::unique_ptr<Kernel> cpu_lrn(const LrnTile& tile) {
  return for_each_pixel(tile, [tile](const KernelArgs& args, int64_t pixel, const auto& base, auto power) {
    power = (-tile.beta * base.log()).exp();
    array(args.outputs[0] + pixel * tile.outputs, tile.outputs) =
        power * array(args.inputs[0] + pixel * tile.inputs + tile.offset, tile.outputs);
  });
}

// dx[d] = dy[d] * base[d]^-beta - 2 * beta * weight * x[d] * sum over c near d of dy[c] * x[c] * base[c]^(-beta - 1),
// with the terms of this tile's channels c only.
std::unique_ptr<Kernel> cpu_lrn_gradient(const LrnTile& tile) {
  return for_each_pixel(tile, [tile](const KernelArgs& args, int64_t pixel, auto base, auto direct) {
    const float* x = args.inputs[0] + pixel * tile.inputs;
    float* dx = args.outputs[0] + pixel * tile.inputs;
    direct = (-tile.beta * base.log()).exp() * array(args.inputs[1] + pixel * tile.outputs, tile.outputs);
    base = direct * array(x + tile.offset, tile.outputs) / base;
    array(dx, tile.inputs).setZero();
    for_each_shift(tile, [&](int64_t c, int64_t d, int64_t count) { array(dx + d, count) += base.segment(c, count); });
    array(dx, tile.inputs) *= -2 * tile.beta * tile.weight * array(x, tile.inputs);
    array(dx + tile.offset, tile.outputs) += direct;
  });
}

}  // namespace soybean
