#include "engine/core/parallel.h"
#include "engine/device/device.h"
#include "ops/conv/conv_tile.h"
#include "ops/conv/runs.h"
#include "ops/kernels/chain.h"
#include "ops/kernels/cpu_loops.h"
#include "ops/kernels/gemm.h"

namespace soybean {
namespace {

/// Each output pixel's window, for one group, is a row of `width_` elements in the filters' own order (r, s, c).
class UnfoldingConv final : public Kernel {
 public:
  UnfoldingConv(const ConvTile& tile, const Chain& chain)
      : tile_(tile),
        chain_(chain),
        pixels_(tile.batch * tile.rows.outputs * tile.columns.outputs),
        width_(tile.rows.size * tile.columns.size * tile.inputs),
        copies_(!tile.is_pointwise()) {
    // A chunk stays in the cache, unless it would then be small beside the filters, which each one packs again.
    const int64_t most = thread_count() * std::max<int64_t>(384, (int64_t{1} << 17) / (width_ + tile.outputs));
    chunk_ = copies_ ? divide_up(pixels_, divide_up(pixels_, most)) : pixels_;
    for (int64_t s = 0; s < tile.columns.size; ++s) inside_.push_back(inside(s));
  }

  int64_t workspace_bytes() const override { return copies_ ? chunk_ * width_ * kElementBytes : 0; }

  void run(const KernelArgs& args) override {
    const bool folds = copies_ && tile_.pass == ConvPass::InputGradient;
    if (folds) args.stream->apply(BoxOp::run(args.outputs[0], tile_.batch * tile_.x_image()));
    for (int64_t first = 0; first < pixels_; first += chunk_) {
      for (int64_t group = 0; group < tile_.groups; ++group)
        run_chunk(args, {first, std::min(first + chunk_, pixels_)}, group);
    }
    if (!folds || chain_.empty()) return;
    const Grid grid{tile_.batch * tile_.rows.inputs * tile_.columns.inputs, tile_.groups * tile_.inputs};
    for_each_block(grid, [&](Range rows, Range columns) {
      apply_chain_on_cpu(chain_, args, args.outputs[0], ElementType::Float32, grid, rows, columns);
    });
  }

 private:
  /// The chain's operands, for a part of the result that starts at this element and channel.
  Operands operands_from(Operands operands, int64_t element, int64_t channel) const {
    for (int i = 0, input = chain_.first_operand; i < chain_.length; ++i) {
      if (chain_.steps[i].has_operand())
        operands.inputs[input++] += chain_.steps[i].kind == ChainStep::Kind::Bias ? channel : element;
    }
    return operands;
  }

  void run_chunk(const KernelArgs& args, Range pixels, int64_t group) const {
    auto* matrix = reinterpret_cast<float*>(args.workspace);
    const int64_t k = tile_.outputs;
    const int64_t x_stride = copies_ ? width_ : tile_.groups * width_;
    const int64_t x_at = group * width_;
    const int64_t y_stride = tile_.groups * k;
    const int64_t y_at = pixels.begin * y_stride + group * k;
    const int64_t f_at = group * k * width_;
    const auto windows_of = [&](const float* x) -> const float* {
      if (copies_) unfold(x, pixels, group, matrix);
      return copies_ ? matrix : x + x_at;
    };
    if (tile_.pass == ConvPass::Forward) {
      cpu_gemm({pixels.size(), k, width_, false, true, x_stride, width_, y_stride}, windows_of(args.inputs[0]),
               args.inputs[1] + f_at, args.outputs[0] + y_at, chain_, operands_from(args, y_at, group * k));
    } else if (tile_.pass == ConvPass::FilterGradient) {
      cpu_gemm({k, width_, pixels.size(), true, false, y_stride, x_stride, width_, pixels.begin > 0},
               args.inputs[0] + y_at, windows_of(args.inputs[1]), args.outputs[0] + f_at);
    } else {
      cpu_gemm({pixels.size(), width_, k, false, false, y_stride, width_, x_stride}, args.inputs[0] + y_at,
               args.inputs[1] + f_at, copies_ ? matrix : args.outputs[0] + x_at, copies_ ? Chain() : chain_,
               operands_from(args, x_at, x_at));
      if (copies_) fold(matrix, pixels, group, args.outputs[0]);
    }
  }

  /// The outputs of a row for which this column of the window lies inside the image.
  Range inside(int64_t s) const {
    const Sliding& axis = tile_.columns;
    const auto first_from = [&](int64_t input) {
      return std::min(divide_up(std::max<int64_t>(input - axis.input(0, s), 0), axis.stride), axis.outputs);
    };
    return {first_from(0), first_from(axis.inputs)};
  }

  /// Calls `visit(pixels, column, at, length)` for the runs at one position in the windows of some neighbours. The
  /// first is at `at` in x, or that is -1 for padding. With `join`, a row of a window inside the image is one run.
  template <typename Visit>
  void for_each_run(Range pixels, int64_t group, bool join, Visit visit) const {
    const Sliding& rows = tile_.rows;
    const Sliding& columns = tile_.columns;
    const int64_t channels = tile_.inputs;
    for (int64_t row = pixels.begin / columns.outputs; row * columns.outputs < pixels.end; ++row) {
      const int64_t start = row * columns.outputs;
      const Range own = intersect({0, columns.outputs}, {pixels.begin - start, pixels.end - start});
      const auto within = [](Range some, Range all) {
        const int64_t begin = std::clamp(some.begin, all.begin, all.end);
        return Range{begin, std::clamp(some.end, begin, all.end)};
      };
      const Range joined = within(join ? Range{inside_.front().begin, inside_.back().end} : Range(), own);
      for (int64_t r = 0; r < rows.size; ++r) {
        const int64_t h = rows.input(row % rows.outputs, r);
        const int64_t line =
            row / rows.outputs * tile_.x_image() + h * columns.inputs * pixel_step() + group * channels;
        const auto take = [&](Range some, int64_t s, int64_t taps, bool is_inside) {
          if (some.empty()) return;
          visit(Range{start + some.begin, start + some.end}, (r * columns.size + s) * channels,
                is_inside ? line + columns.input(some.begin, s) * pixel_step() : -1, taps * channels);
        };
        take(rows.holds(h) ? joined : own, 0, columns.size, rows.holds(h));
        for (int64_t s = 0; s < columns.size && rows.holds(h); ++s) {
          for (const Range side : {Range{own.begin, joined.begin}, Range{joined.end, own.end}}) {
            const Range held = within(inside_[s], side);
            take({side.begin, held.begin}, s, 1, false);
            take(held, s, 1, true);
            take({held.end, side.end}, s, 1, false);
          }
        }
      }
    }
  }

  int64_t pixel_step() const { return tile_.groups * tile_.inputs; }

  void unfold(const float* x, Range pixels, int64_t group, float* matrix) const {
    const bool join = tile_.groups == 1 && tile_.columns.dilation == 1;
    const auto copy = [&](Range some, int64_t column, int64_t at, int64_t length) {
      copy_runs({some.size(), length, width_, tile_.columns.stride * pixel_step()}, at < 0 ? nullptr : x + at,
                matrix + (some.begin - pixels.begin) * width_ + column);
    };
    parallel_for(pixels.size(), width_, [&](Range part) {
      for_each_run({pixels.begin + part.begin, pixels.begin + part.end}, group, join, copy);
    });
  }

  // Windows overlap, so threads share out the channels.
  void fold(const float* matrix, Range pixels, int64_t group, float* dx) const {
    constexpr int64_t kLine = 16;
    parallel_for(divide_up(tile_.inputs, kLine), pixels.size() * kLine, [&](Range lines) {
      const Range channels = {lines.begin * kLine, std::min(lines.end * kLine, tile_.inputs)};
      for_each_run(pixels, group, false, [&](Range some, int64_t column, int64_t at, int64_t /*length*/) {
        if (at < 0) return;
        add_runs({some.size(), channels.size(), tile_.columns.stride * pixel_step(), width_},
                 matrix + (some.begin - pixels.begin) * width_ + column + channels.begin, dx + at + channels.begin);
      });
    });
  }

  ConvTile tile_;
  Chain chain_;
  int64_t pixels_;
  int64_t width_;
  bool copies_;
  int64_t chunk_ = 0;
  std::vector<Range> inside_;
};

}  // namespace

std::unique_ptr<Kernel> unfolding_conv(const ConvTile& tile, const Chain& chain) {
  return std::make_unique<UnfoldingConv>(tile, chain);
}

}  // namespace soybean
