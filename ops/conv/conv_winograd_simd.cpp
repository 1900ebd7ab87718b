#include "engine/core/error.h"
#include "engine/core/parallel.h"
#include "ops/conv/winograd_matrices.h"
#include "ops/conv/winograd_plan.h"
#include "ops/kernels/gemm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/conv/conv_winograd_simd.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include "ops/kernels/vectors.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace soybean::HWY_NAMESPACE {
namespace {

// In each matrix the rows of ±p differ only in the sign of their odd columns, which halves the work. The loops
// unroll, so that zeros and ones cost nothing; sums start from -0, which unlike 0 can be dropped from an addition.

/// out = Matrix · in
template <const auto& Matrix, size_t Columns, size_t Rows>
HWY_INLINE void multiply_by(const Registers<Vector, Columns>& in, Registers<Vector, Rows>& out) {
#pragma GCC unroll 8
  for (size_t row = 0; row < Rows; ++row) {
    if (row > 0 && row % 2 == 0) continue;
    Vector even = hn::Set(kFloats, -0.0F);
    Vector odd = even;
#pragma GCC unroll 8
    for (size_t k = 0; k < Columns; ++k) {
      if (Matrix[row][k] != 0) (k % 2 == 0 ? even : odd) += hn::Set(kFloats, Matrix[row][k]) * in[k];
    }
    out[row] = even + odd;
    if (row % 2 == 1 && row + 1 < Rows) out[row + 1] = even - odd;
  }
}

/// out = Matrixᵀ · in
template <const auto& Matrix, size_t Rows, size_t Columns>
HWY_INLINE void multiply_by_transposed(const Registers<Vector, Rows>& in, Registers<Vector, Columns>& out) {
#pragma GCC unroll 8
  for (size_t k = 0; k < Columns; ++k) {
    Vector sum = hn::Set(kFloats, -0.0F);
#pragma GCC unroll 8
    for (size_t row = 0; row < Rows; ++row) {
      if ((row > 0 && row % 2 == 0) || Matrix[row][k] == 0) continue;
      if (row % 2 == 0 || row + 1 == Rows) {
        sum += hn::Set(kFloats, Matrix[row][k]) * in[row];
      } else {
        sum += hn::Set(kFloats, Matrix[row][k]) * (k % 2 == 0 ? in[row] + in[row + 1] : in[row] - in[row + 1]);
      }
    }
    out[k] = sum;
  }
}

/// A transform has more streams than a processor follows by itself, so it asks for what lies this far on in each.
constexpr int64_t kAhead = 2 * kLine;

HWY_INLINE void store_point(Vector value, float* to, int64_t count) {
  store_some(value, to, count);
  __builtin_prefetch(to + kAhead, 1);
}

/// Applies the matrix, or its transpose, to both sides of a square of vectors. `source(i)` points to element i
/// of the square, row by row, of which `count` lanes are read, and `sink(i, value)` takes element i of the result.
template <const auto& Matrix, bool Transposed, typename Source, typename Sink>
HWY_INLINE void transform_square(const Source& source, int64_t count, const Sink& sink) {
  constexpr size_t kIn = Transposed ? Matrix.size() : Matrix[0].size();
  constexpr size_t kOut = Transposed ? Matrix[0].size() : Matrix.size();
  const auto apply = [](const Registers<Vector, kIn>& in, Registers<Vector, kOut>& out) HWY_ATTR {
    if constexpr (Transposed) {
      multiply_by_transposed<Matrix>(in, out);
    } else {
      multiply_by<Matrix>(in, out);
    }
  };
  Registers<Registers<Vector, kOut>, kIn> half;
  for (size_t row = 0; row < kIn; ++row) {
    Registers<Vector, kIn> in;
#pragma GCC unroll 8
    for (size_t column = 0; column < kIn; ++column) {
      in[column] = load_some(source(row * kIn + column), count);
      __builtin_prefetch(source(row * kIn + column) + kAhead);
    }
    apply(in, half[row]);
  }
  for (size_t column = 0; column < kOut; ++column) {
    Registers<Vector, kIn> in;
    Registers<Vector, kOut> out;
#pragma GCC unroll 8
    for (size_t row = 0; row < kIn; ++row) in[row] = half[row][column];
    apply(in, out);
#pragma GCC unroll 8
    for (size_t row = 0; row < kOut; ++row) sink(row * kOut + column, out[row]);
  }
}

/// One matrix for each point of the transform, in the workspace.
struct PointMatrices {
  float* data = nullptr;
  int64_t row_step = 0;
  int64_t point_step = 0;

  /// Steps that are multiples of a large power of two would put a product's rows, or a transform's many streams, in
  /// the same few cache sets.
  PointMatrices(int64_t rows, int64_t columns)
      : row_step(columns % 128 == 0 ? columns + 16 : columns), point_step(round_up(rows * row_step, 32) + 16) {}

  float* row(int64_t i) const { return data + i * row_step; }
  float* point(int64_t i) const { return data + i * point_step; }
};

/// Transforms, one matrix product per point, and transforms back; see WinogradPlan and Winograd.
template <typename W>
class WinogradConv final : public Kernel {
 public:
  WinogradConv(const WinogradPlan& plan, const Chain& chain)
      : plan_(plan),
        tile_(plan.tile),
        chain_(chain),
        backwards_(tile_.pass == ConvPass::InputGradient),
        read_(divide_up(plan.patches(), plan.patch_blocks), plan.reads),
        given_(divide_up(plan.patches(), plan.patch_blocks), channels_of(0).size()),
        filters_(backwards_ ? plan.reads : channels_of(0).size(), backwards_ ? channels_of(0).size() : plan.reads),
        zeros_(std::max(plan.reads, plan.gives)) {}

  int64_t workspace_bytes() const override {
    return kPoints * (read_.point_step + given_.point_step + filters_.point_step) * kElementBytes;
  }

  void run(const KernelArgs& args) override {
    read_.data = reinterpret_cast<float*>(args.workspace);
    given_.data = read_.point(kPoints);
    filters_.data = given_.point(kPoints);
    for (group_ = 0; group_ < tile_.groups; ++group_) {
      for (int64_t block = 0; block < plan_.patch_blocks; ++block) {
        patches_ = Range{0, plan_.patches()}.part(block, plan_.patch_blocks);
        transform_windows(args.inputs[tile_.pass == ConvPass::FilterGradient ? 1 : 0]);
        for (int64_t part = 0; part < plan_.channel_blocks; ++part) {
          channels_ = channels_of(part);
          if (!channels_.empty()) run_block(args, block);
        }
      }
    }
  }

 private:
  static constexpr int64_t kPoints = W::kSide * W::kSide;
  static constexpr int64_t kArea = W::kTaps * W::kTaps;

  /// A block's channels, in whole vectors, so that only the last block has a ragged end.
  Range channels_of(int64_t block) const {
    const Range vectors = Range{0, divide_up(plan_.gives, 16)}.part(block, plan_.channel_blocks);
    return intersect({16 * vectors.begin, 16 * vectors.end}, {0, plan_.gives});
  }

  void run_block(const KernelArgs& args, int64_t block) {
    // A single block of filters stays in the workspace from one block of patches to the next.
    const bool stays = plan_.channel_blocks == 1;
    if (tile_.pass != ConvPass::FilterGradient) {
      if (block == 0 || !stays) transform_filters(args.inputs[1]);
      multiply({patches_.size(), channels_.size(), plan_.reads, false, !backwards_}, read_, filters_, given_);
      return write_outputs(args);
    }
    transform_output_gradients(args.inputs[0]);
    Gemm gemm{channels_.size(), plan_.reads, patches_.size(), true, false};
    gemm.accumulate = stays && block > 0;
    multiply(gemm, given_, read_, filters_);
    if (!stays || block + 1 == plan_.patch_blocks) write_filter_gradients(args.outputs[0], !stays && block > 0);
  }

  static void multiply(Gemm gemm, const PointMatrices& a, const PointMatrices& b, const PointMatrices& c) {
    gemm.a_stride = a.row_step;
    gemm.b_stride = b.row_step;
    gemm.c_stride = c.row_step;
    gemm.count = kPoints;
    gemm.steps = {a.point_step, b.point_step, c.point_step};
    run_gemm_on_cpu(gemm, a.data, b.data, c.data);
  }

  /// Calls `body(i)` for each i below `count`, on all threads.
  template <typename Body>
  static void for_each(int64_t count, int64_t channels, const Body& body) {
    parallel_for_balanced(
        count, channels * kPoints, [&](Range part) HWY_ATTR __attribute__((flatten)) {
          for (int64_t i = part.begin; i < part.end; ++i) body(i);
        });
  }

  /// The pixels of the images that a patch reads, with `Side` as kSide, or that it gives; -1 where there is none.
  template <int Side>
  std::array<int64_t, Side * Side> pixels_of(int64_t patch) const {
    constexpr bool kReads = Side == W::kSide;
    const auto locate = [](const MosaicAxis& axis, int64_t position, int64_t image_step, int64_t step) {
      const int64_t start = position * W::kOutputs - (kReads ? axis.lead : 0);
      int64_t image = std::max<int64_t>(start, 0) / axis.period;
      std::array<int64_t, Side> offsets{};
      for (int64_t i = 0, at = start - image * axis.period; i < Side; ++i, ++at) {
        if (at == axis.period) {
          at = 0;
          ++image;
        }
        const bool inside = image < axis.images && at >= 0 && at < (kReads ? axis.inputs : axis.outputs);
        offsets[i] = inside ? image * image_step + at * step : -1;
      }
      return offsets;
    };
    const int64_t width = kReads ? plan_.columns.inputs : plan_.columns.outputs;
    const int64_t area = width * (kReads ? plan_.rows.inputs : plan_.rows.outputs);
    const std::array<int64_t, Side> rows =
        locate(plan_.rows, patch / plan_.columns.patches, plan_.columns.images * area, width);
    const std::array<int64_t, Side> columns = locate(plan_.columns, patch % plan_.columns.patches, area, 1);
    std::array<int64_t, Side * Side> pixels{};
    for (int i = 0; i < Side * Side; ++i) {
      const int64_t row = rows[i / Side];
      const int64_t column = columns[i % Side];
      pixels[i] = row < 0 || column < 0 || row + column >= tile_.batch * area ? -1 : row + column;
    }
    return pixels;
  }

  /// Transforms the channels `channels` of each patch of `images`, whose groups have `width` channels, into `to`.
  template <const auto& Matrix, int Side>
  void transform_patches(const float* images, int64_t width, Range channels, const PointMatrices& to) const {
    for_each(patches_.size(), channels.size(), [&](int64_t i) HWY_ATTR {
      const std::array<int64_t, Side* Side> pixels = pixels_of<Side>(patches_.begin + i);
      std::array<const float*, Side * Side> sources{};
      for (size_t k = 0; k < pixels.size(); ++k) {
        sources[k] =
            pixels[k] < 0 ? zeros_.data() : images + (pixels[k] * tile_.groups + group_) * width + channels.begin;
      }
      for_each_vector(
          channels.size(), [&sources, row = to.row(i), step = to.point_step](int64_t c, auto count) HWY_ATTR {
            transform_square<Matrix, false>([&](size_t k) { return sources[k] + c; }, count,
                                            [&](size_t k, Vector value)
                                                HWY_ATTR { store_point(value, row + k * step + c, count); });
          });
    });
  }

  void transform_windows(const float* images) const {
    transform_patches<W::kBt, W::kSide>(images, plan_.reads, {0, plan_.reads}, read_);
  }
  void transform_output_gradients(const float* dy) const {
    transform_patches<W::kA, W::kOutputs>(dy, plan_.gives, channels_, given_);
  }

  /// The filters f[k, r, s, c] of this block: its k, and its c.
  std::pair<Range, Range> filter_block() const {
    return backwards_ ? std::pair(Range{0, plan_.reads}, channels_) : std::pair(channels_, Range{0, plan_.reads});
  }
  int64_t filter_at(int64_t k, int64_t c) const { return (group_ * tile_.outputs + k) * kArea * tile_.inputs + c; }

  void transform_filters(const float* f) const {
    const Range ks = filter_block().first;
    const Range cs = filter_block().second;
    const int64_t tap_step = backwards_ ? -tile_.inputs : tile_.inputs;
    for_each(ks.size(), cs.size(), [&](int64_t i) HWY_ATTR {
      const float* taps = f + filter_at(ks.begin + i, cs.begin) + (backwards_ ? (kArea - 1) * tile_.inputs : 0);
      for_each_vector(cs.size(), [taps, tap_step, row = filters_.row(i), step = filters_.point_step](
                                     int64_t c, auto count) HWY_ATTR {
        transform_square<W::kG, false>([&](int64_t k) { return taps + k * tap_step + c; }, count,
                                       [&](size_t k, Vector value)
                                           HWY_ATTR { store_point(value, row + k * step + c, count); });
      });
    });
  }

  void write_filter_gradients(float* df, bool accumulate) const {
    for_each(channels_.size(), plan_.reads, [&](int64_t i) HWY_ATTR {
      float* taps = df + filter_at(channels_.begin + i, 0);
      for_each_vector(plan_.reads, [taps, accumulate, width = plan_.reads, row = filters_.row(i),
                                    step = filters_.point_step](int64_t c, auto count) HWY_ATTR {
        const auto sink = [&](size_t k, Vector value) HWY_ATTR {
          float* tap = taps + k * width + c;
          store_some(accumulate ? load_some(tap, count) + value : value, tap, count);
        };
        transform_square<W::kG, true>([&](size_t k) { return row + k * step + c; }, count, sink);
      });
    });
  }

  void write_outputs(const KernelArgs& args) const {
    const int64_t first = group_ * plan_.gives + channels_.begin;
    for_each(patches_.size(), channels_.size(), [&](int64_t i) HWY_ATTR {
      std::array<int64_t, W::kOutputs* W::kOutputs> places = pixels_of<W::kOutputs>(patches_.begin + i);
      for (int64_t& place : places) place = place < 0 ? -1 : place * tile_.groups * plan_.gives + first;
      for (const int64_t place : places) {
        if (place >= 0) prefetch_operands({args.outputs[0], place, 1, 0, first, channels_.size()}, chain_, args);
      }
      for_each_vector(channels_.size(), [&places, y = args.outputs[0], row = given_.row(i), step = given_.point_step](
                                            int64_t c, auto count) HWY_ATTR {
        const auto sink = [&](size_t k, Vector value) HWY_ATTR {
          if (places[k] >= 0) store_point(value, y + places[k] + c, count);
        };
        transform_square<W::kA, true>([&](size_t k) { return row + k * step + c; }, count, sink);
      });
      for (const int64_t place : places) {
        if (place >= 0) apply_chain_to({args.outputs[0], place, 1, 0, first, channels_.size()}, chain_, args);
      }
    });
  }

  WinogradPlan plan_;
  ConvTile tile_;
  Chain chain_;
  bool backwards_;
  /// The transforms of a block's windows, of its outputs or their gradients, and of its filters or their gradients.
  PointMatrices read_;
  PointMatrices given_;
  PointMatrices filters_;
  /// Stands for a pixel of padding.
  std::vector<float> zeros_;
  /// The block under way.
  int64_t group_ = 0;
  Range patches_;
  Range channels_;
};

}  // namespace

std::unique_ptr<Kernel> make_winograd_conv(const WinogradPlan& plan, const Chain& chain) {
  if (plan.tile.rows.size == 5) return std::make_unique<WinogradConv<Winograd<4, 5>>>(plan, chain);
  if (plan.patch == 6) return std::make_unique<WinogradConv<Winograd<6, 3>>>(plan, chain);
  return std::make_unique<WinogradConv<Winograd<4, 3>>>(plan, chain);
}

}  // namespace soybean::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace soybean {

HWY_EXPORT(make_winograd_conv);

std::unique_ptr<Kernel> winograd_conv(const WinogradPlan& plan, const Chain& chain) {
  return SOYBEAN_DISPATCH(make_winograd_conv)(plan, chain);
}

}  // namespace soybean
#endif
