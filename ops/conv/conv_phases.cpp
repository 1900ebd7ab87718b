#include <algorithm>
#include <utility>

#include "engine/core/alignment.h"
#include "engine/core/parallel.h"
#include "engine/device/device.h"
#include "ops/conv/runs.h"
#include "ops/conv/winograd_plan.h"

namespace soybean {
namespace {

/// Each square of stride x stride pixels becomes one pixel, with their channels side by side.
ConvTile without_stride(ConvTile tile, int64_t size) {
  tile.inputs *= tile.rows.stride * tile.columns.stride;
  for (Sliding* axis : {&tile.rows, &tile.columns}) {
    axis->inputs = axis->outputs + size - 1;
    axis->size = size;
    axis->stride = 1;
    axis->lead = 0;
  }
  return tile;
}

/// Images or filters, as they are and as squares. `lead` of the rows and columns of the squares come before them.
struct PhaseCopy {
  int64_t count;
  std::array<int64_t, 2> extents;
  std::array<int64_t, 2> squares;
  std::array<int64_t, 2> lead;
  std::array<int64_t, 2> strides;
  int64_t channels;

  int64_t size() const { return count * squares[0] * squares[1] * strides[0] * strides[1] * channels; }

  /// Calls `copy(plain, squared, runs)` for some runs at a time, as `to_squares` takes them, after `clear(squared,
  /// length)` for its row of squares.
  template <typename Clear, typename Copy>
  void for_each_run(Clear clear, Copy copy) const {
    const int64_t run = strides[1] * channels;
    const int64_t row_size = squares[1] * strides[0] * run;
    parallel_for_balanced(count * squares[0], row_size, [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        clear(row * row_size, row_size);
        for (int64_t phase = 0; phase < strides[0]; ++phase) {
          const int64_t h = row % squares[0] * strides[0] + phase - lead[0];
          const int64_t start = (row / squares[0] * extents[0] + h) * extents[1] * channels;
          for (int64_t square = 0; square < squares[1] && h >= 0 && h < extents[0]; ++square) {
            const int64_t first = square * run - lead[1] * channels;
            const Range held = intersect({first, first + run}, {0, extents[1] * channels});
            if (held.empty()) continue;
            const int64_t alike =
                held.size() < run ? 1 : std::min(squares[1] - square, (extents[1] * channels - first) / run);
            copy(start + held.begin, row * row_size + (square * strides[0] + phase) * run + held.begin - first,
                 Runs{alike, held.size(), strides[0] * run, run});
            square += alike - 1;
          }
        }
      }
    });
  }

  void to_squares(const float* plain, float* squared) const {
    for_each_run([=](int64_t at, int64_t length) { std::fill_n(squared + at, length, 0.0F); },
                 [=](int64_t from, int64_t to, Runs runs) { copy_runs(runs, plain + from, squared + to); });
  }
  void from_squares(const float* squared, float* plain) const {
    for_each_run([](int64_t /*at*/, int64_t /*length*/) {},
                 [=](int64_t to, int64_t from, Runs runs) {
                   std::swap(runs.to_step, runs.from_step);
                   copy_runs(runs, squared + from, plain + to);
                 });
  }
};

}  // namespace

std::optional<WinogradPlan> choose_winograd_by_phases(const ConvTile& tile) {
  const int64_t size =
      std::max(divide_up(tile.rows.size, tile.rows.stride), divide_up(tile.columns.size, tile.columns.stride));
  if (tile.pass == ConvPass::InputGradient || tile.groups > 1 || tile.rows.stride * tile.columns.stride == 1 ||
      tile.rows.dilation * tile.columns.dilation > 1 || size < 3 || size > 5)
    return std::nullopt;
  // With fewer channels, the products are too shallow to keep up with the rule's estimate.
  if (tile.inputs * tile.rows.stride * tile.columns.stride < 32) return std::nullopt;
  std::optional<WinogradPlan> plan = choose_winograd(without_stride(tile, size == 3 ? 3 : 5));
  // What is left must pay for the copy.
  return plan && plan->work().flops < 0.7 * tile.direct_work().flops ? plan : std::nullopt;
}

std::unique_ptr<Kernel> winograd_conv_by_phases(const ConvTile& tile, const WinogradPlan& plan, const Chain& chain) {
  const Sliding& h = tile.rows;
  const Sliding& w = tile.columns;
  const ConvTile& squared = plan.tile;
  const PhaseCopy images{tile.batch,       {h.inputs, w.inputs}, {squared.rows.inputs, squared.columns.inputs},
                         {h.lead, w.lead}, {h.stride, w.stride}, tile.inputs};
  const PhaseCopy filters{tile.outputs, {h.size, w.size},     {squared.rows.size, squared.columns.size},
                          {0, 0},       {h.stride, w.stride}, tile.inputs};
  const int64_t image_bytes = round_up(images.size() * kElementBytes, kAlignment);
  const int64_t both_bytes = image_bytes + round_up(filters.size() * kElementBytes, kAlignment);
  const std::shared_ptr<Kernel> inner = winograd_conv(plan, chain);
  const auto body = [=, is_forward = tile.pass == ConvPass::Forward](const KernelArgs& args) {
    auto* x = reinterpret_cast<float*>(args.workspace);
    auto* f = reinterpret_cast<float*>(args.workspace + image_bytes);
    KernelArgs own = args;
    own.workspace += both_bytes;
    images.to_squares(std::exchange(own.inputs[is_forward ? 0 : 1], x), x);
    if (is_forward) filters.to_squares(std::exchange(own.inputs[1], f), f);
    if (!is_forward) own.outputs[0] = f;
    inner->run(own);
    if (!is_forward) filters.from_squares(f, args.outputs[0]);
  };
  return make_kernel(body, both_bytes + inner->workspace_bytes());
}

}  // namespace soybean
