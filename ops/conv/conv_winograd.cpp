#include "engine/core/error.h"
#include "engine/core/parallel.h"
#include "ops/conv/winograd_plan.h"
#include "ops/conv/winograd_transforms.h"
#include "ops/kernels/gemm.h"

namespace soybean {
namespace {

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
  WinogradConv(const WinogradPlan& plan, Epilogue epilogue)
      : plan_(plan),
        tile_(plan.tile),
        epilogue_(epilogue),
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

  /// In whole vectors, so that only the last block has a ragged end.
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
    parallel_for(kPoints, gemm.m * gemm.n, [&](Range points) {
      for (int64_t i = points.begin; i < points.end; ++i) cpu_gemm(gemm, a.point(i), b.point(i), c.point(i));
    });
  }

  /// Calls `body(i)` for each i below `count`, on all threads and with the best instructions.
  template <typename Body>
  static void for_each(int64_t count, int64_t channels, const Body& body) {
    parallel_for(count, channels * kPoints, [&](Range part) {
      with_best_instructions([&] {
        for (int64_t i = part.begin; i < part.end; ++i) body(i);
      });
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
    for_each(patches_.size(), channels.size(), [&](int64_t i) {
      const std::array<int64_t, Side* Side> pixels = pixels_of<Side>(patches_.begin + i);
      std::array<const float*, Side * Side> sources{};
      for (size_t k = 0; k < pixels.size(); ++k) {
        sources[k] =
            pixels[k] < 0 ? zeros_.data() : images + (pixels[k] * tile_.groups + group_) * width + channels.begin;
      }
      for_each_lanes(channels.size(), [&sources, row = to.row(i), step = to.point_step]<typename T>(int64_t c) {
        transform_square<Matrix, false, T>([&](size_t k) { return sources[k] + c; },
                                           [&](size_t k, const T& value) { store(row + k * step + c, value); });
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
    for_each(ks.size(), cs.size(), [&](int64_t i) {
      const float* taps = f + filter_at(ks.begin + i, cs.begin) + (backwards_ ? (kArea - 1) * tile_.inputs : 0);
      for_each_lanes(
          cs.size(), [taps, tap_step, row = filters_.row(i), step = filters_.point_step]<typename T>(int64_t c) {
            transform_square<W::kG, false, T>([&](int64_t k) { return taps + k * tap_step + c; },
                                              [&](size_t k, const T& value) { store(row + k * step + c, value); });
          });
    });
  }

  void write_filter_gradients(float* df, bool accumulate) const {
    for_each(channels_.size(), plan_.reads, [&](int64_t i) {
      float* taps = df + filter_at(channels_.begin + i, 0);
      for_each_lanes(plan_.reads, [taps, accumulate, width = plan_.reads, row = filters_.row(i),
                                   step = filters_.point_step]<typename T>(int64_t c) {
        const auto sink = [&](size_t k, const T& value) {
          T sum{};
          if (accumulate) load(sum, taps + k * width + c);
          store(taps + k * width + c, sum + value);
        };
        transform_square<W::kG, true, T>([&](size_t k) { return row + k * step + c; }, sink);
      });
    });
  }

  void write_outputs(const KernelArgs& args) const {
    const int64_t first = group_ * plan_.gives + channels_.begin;
    for_each(patches_.size(), channels_.size(), [&](int64_t i) {
      std::array<int64_t, W::kOutputs* W::kOutputs> places = pixels_of<W::kOutputs>(patches_.begin + i);
      for (int64_t& place : places) place = place < 0 ? -1 : place * tile_.groups * plan_.gives + first;
      for_each_lanes(channels_.size(),
                     [&places, first, epilogue = epilogue_, extra = args.inputs[2], y = args.outputs[0],
                      row = given_.row(i), step = given_.point_step]<typename T>(int64_t c) {
                       const auto sink = [&](size_t k, const T& sum) {
                         if (places[k] < 0) return;
                         T value = sum;
                         epilogue.apply(value, extra, first + c, places[k] + c);
                         store(y + places[k] + c, value);
                       };
                       transform_square<W::kA, true, T>([&](size_t k) { return row + k * step + c; }, sink);
                     });
    });
  }

  WinogradPlan plan_;
  ConvTile tile_;
  Epilogue epilogue_;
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

std::unique_ptr<Kernel> winograd_conv(const WinogradPlan& plan, Epilogue epilogue) {
  if (plan.tile.rows.size == 5) return std::make_unique<WinogradConv<Winograd<4, 5>>>(plan, epilogue);
  if (plan.patch == 6) return std::make_unique<WinogradConv<Winograd<6, 3>>>(plan, epilogue);
  return std::make_unique<WinogradConv<Winograd<4, 3>>>(plan, epilogue);
}

}  // namespace soybean
