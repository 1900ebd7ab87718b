// Depthwise convolutions, with a vector of channels at a time. Each thread copies the rows that it reads into a ring,
// between zeros, so no loop has a case for the edges, and any size, stride and dilation take the same path.

#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "engine/core/parallel.h"
#include "ops/conv/conv_tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/conv/conv_depthwise_simd.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include "ops/kernels/vectors.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace soybean::HWY_NAMESPACE {
namespace {

/// The sums that the registers hold: of neighbouring pixels, or for the filters' gradient, of taps.
constexpr int kMostPixels = 8;
constexpr int kTapsAtOnce = 9;

/// One place of the window: where the first pixel reads for it, and its weights or their gradient.
struct Tap {
  const float* source;
  float* weights;
};

/// The next rows of the source, and of the target or of dy.
using RowsAhead = std::array<Prefetcher, 2>;

struct Run {
  std::span<const Tap> taps;
  /// From the taps' first pixel, and from each pixel to the next.
  int64_t source_start;
  int64_t source_step;
  float* target;
  int64_t target_step;
  int64_t channels;
};

template <int Pixels>
HWY_NOINLINE void weigh_pixels(const Run& given, RowsAhead& prefetchers) {
  const Run run = given;
  RowsAhead ahead = prefetchers;
  for (int64_t c = 0; c < run.channels; c += kLanes) {
    Registers<Vector, Pixels> sums;
    for (Vector& sum : sums) sum = hn::Zero(kFloats);
    for (const Tap& tap : run.taps) {
      for (Prefetcher& rows : ahead) rows.next();
      const Vector weight = hn::LoadU(kFloats, tap.weights + c);
      const float* source = tap.source + run.source_start + c;
#pragma GCC unroll 8
      for (int i = 0; i < Pixels; ++i)
        sums[i] = hn::MulAdd(weight, hn::LoadU(kFloats, source + i * run.source_step), sums[i]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < Pixels; ++i) store_some(sums[i], run.target + i * run.target_step + c, run.channels - c);
    // With a stride, a pixel's taps are too few to fetch it in.
    for (int i = 0; i < Pixels; ++i) {
      for (Prefetcher& rows : ahead) rows.next();
    }
  }
  prefetchers = ahead;
}

/// Adds to the weights of `taps` their products with some pixels of dy.
HWY_NOINLINE void add_tap_gradients(const Tap* taps, int64_t source_start, int64_t source_step, const float* dy,
                                    int64_t pixels, int64_t channels, RowsAhead& prefetchers) {
  RowsAhead ahead = prefetchers;
  for (int64_t c = 0; c < channels; c += kLanes) {
    Registers<Vector, kTapsAtOnce> sums;
    for (Vector& sum : sums) sum = hn::Zero(kFloats);
    for (int64_t pixel = 0, at = source_start + c; pixel < pixels; ++pixel, at += source_step) {
      for (Prefetcher& rows : ahead) rows.next();
      const Vector gradient = load_some(dy + pixel * channels + c, channels - c);
#pragma GCC unroll 9
      for (int i = 0; i < kTapsAtOnce; ++i)
        sums[i] = hn::MulAdd(gradient, hn::LoadU(kFloats, taps[i].source + at), sums[i]);
    }
#pragma GCC unroll 9
    for (int i = 0; i < kTapsAtOnce; ++i)
      hn::StoreU(hn::Add(sums[i], hn::LoadU(kFloats, taps[i].weights + c)), kFloats, taps[i].weights + c);
  }
  prefetchers = ahead;
}

/// Along one dimension: which place of the source each place of the target reads for each of the window's.
struct Reach {
  Sliding axis;
  /// Whether the source is dy, and the target dx.
  bool is_backward;

  int64_t sources() const { return is_backward ? axis.outputs : axis.inputs; }
  int64_t targets() const { return is_backward ? axis.inputs : axis.outputs; }
  /// Targets this far apart use the same places of the window, and their sources are `source_step` apart.
  int64_t target_step() const { return is_backward ? axis.stride : 1; }
  int64_t source_step() const { return is_backward ? 1 : axis.stride; }

  bool meets(int64_t target, int64_t tap) const {
    return !is_backward || (target + axis.lead - tap * axis.dilation) % axis.stride == 0;
  }
  /// It may lie in the padding.
  int64_t source(int64_t target, int64_t tap) const {
    return is_backward ? (target + axis.lead - tap * axis.dilation) / axis.stride : axis.input(target, tap);
  }
  Range padded() const {
    return {std::min({source(0, 0), source(0, axis.size - 1), int64_t{0}}),
            std::max({source(targets() - 1, 0) + 1, source(targets() - 1, axis.size - 1) + 1, sources()})};
  }
};

class DepthwiseConv final : public Kernel {
 public:
  DepthwiseConv(const ConvTile& tile, const Chain& chain)
      : tile_(tile),
        chain_(chain),
        rows_{tile.rows, tile.pass == ConvPass::InputGradient},
        columns_{tile.columns, rows_.is_backward},
        channels_(tile.groups),
        area_(tile.rows.size * tile.columns.size),
        weights_step_(round_up(channels_, kLine)),
        slots_(std::min((tile.rows.size - 1) * tile.rows.dilation + 1, rows_.sources())),
        slot_size_(round_up(columns_.padded().size() * channels_, kLine) + kLine),
        // One more row of weights takes the sums of taps that only fill up a last group.
        own_size_((area_ + 1) * weights_step_ + slots_ * slot_size_) {
    const int64_t rows = tile.batch * rows_.targets();
    threads_.resize(
        std::clamp<int64_t>(rows * columns_.targets() * channels_ >> 14, 1, std::min<int64_t>(rows, thread_count())));
    for (Thread& thread : threads_) {
      thread.held.resize(slots_);
      thread.taps.reserve(area_ + kTapsAtOnce);
    }
  }

  int64_t workspace_bytes() const override { return std::ssize(threads_) * own_size_ * kElementBytes; }

  void run(const KernelArgs& args) override {
    const bool sums_filters = tile_.pass == ConvPass::FilterGradient;
    auto* workspace = reinterpret_cast<float*>(args.workspace);
    const auto count = static_cast<int>(threads_.size());
    const int64_t rows = tile_.batch * rows_.targets();
    parallel_run(count, [&](int number) HWY_ATTR {
      Thread& thread = threads_[number];
      thread.weights = workspace + number * own_size_;
      std::fill_n(thread.weights, own_size_, 0.0F);
      std::ranges::fill(thread.held, -1);
      for (int64_t c = 0; c < channels_ && !sums_filters; ++c) {
        for (int64_t tap = 0; tap < area_; ++tap)
          thread.weights[tap * weights_step_ + c] = args.inputs[1][c * area_ + tap];
      }
      // Sums keep their order only if each thread keeps its rows.
      const Range own = Range{0, rows}.part(number, count);
      for (int64_t row = own.begin; row < own.end && sums_filters; ++row) sum_row(thread, args, row);
    });
    parallel_run_balanced(count, sums_filters ? 0 : rows, columns_.targets() * channels_,
                          [&](int number, Range some) HWY_ATTR {
                            for (int64_t row = some.begin; row < some.end; ++row)
                              write_row(threads_[number], args, row);
                          });
    for (int64_t c = 0; c < channels_ && sums_filters; ++c) {
      for (int64_t tap = 0; tap < area_; ++tap) {
        float sum = 0;
        for (const Thread& thread : threads_) sum += thread.weights[tap * weights_step_ + c];
        args.outputs[0][c * area_ + tap] = sum;
      }
    }
  }

 private:
  struct Thread {
    /// [taps, channels], and then the ring.
    float* weights = nullptr;
    /// The row of the whole batch that each slot of the ring has.
    std::vector<int64_t> held;
    std::vector<Tap> taps;
  };

  /// Finds the taps of a row's pixels from `first` on. Rows of padding have none.
  void find_taps(Thread& thread, const float* source, int64_t row, int64_t first) const {
    const int64_t length = columns_.sources() * channels_;
    const int64_t target = row % rows_.targets();
    thread.taps.clear();
    for (int64_t r = 0; r < tile_.rows.size; ++r) {
      const int64_t at = rows_.source(target, r);
      if (!rows_.meets(target, r) || at < 0 || at >= rows_.sources()) continue;
      const int64_t wanted = row / rows_.targets() * rows_.sources() + at;
      float* copy =
          thread.weights + (area_ + 1) * weights_step_ + at % slots_ * slot_size_ - columns_.padded().begin * channels_;
      if (std::exchange(thread.held[at % slots_], wanted) != wanted)
        std::memcpy(copy, source + wanted * length, length * sizeof(float));
      for (int64_t s = 0; s < tile_.columns.size; ++s) {
        if (columns_.meets(first, s))
          thread.taps.push_back({copy + columns_.source(first, s) * channels_,
                                 thread.weights + (r * tile_.columns.size + s) * weights_step_});
      }
    }
  }

  RowsAhead rows_after(int64_t row, const Thread& thread, const float* source, const float* target) const {
    const int64_t length = columns_.sources() * channels_;
    const int64_t next = std::ranges::max(thread.held) + 1;
    const int64_t width = columns_.targets() * channels_;
    return {
        {{source + next * length, std::min(rows_.source_step(), tile_.batch * rows_.sources() - next), length, length},
         {target + (row + 1) * width, row + 1 < tile_.batch * rows_.targets() ? 1 : 0, width, width}}};
  }

  void write_row(Thread& thread, const KernelArgs& args, int64_t row) const {
    constexpr std::array kKernels = {weigh_pixels<1>, weigh_pixels<2>, weigh_pixels<3>, weigh_pixels<4>,
                                     weigh_pixels<5>, weigh_pixels<6>, weigh_pixels<7>, weigh_pixels<kMostPixels>};
    const int64_t step = columns_.target_step();
    RowsAhead ahead;
    for (int64_t phase = 0; phase < std::min(step, columns_.targets()); ++phase) {
      find_taps(thread, args.inputs[0], row, phase);
      if (phase == 0) ahead = rows_after(row, thread, args.inputs[0], args.outputs[0]);
      const Range pixels = {0, divide_up(columns_.targets() - phase, step)};
      for (int64_t block = 0, blocks = divide_up(pixels.size(), kMostPixels); block < blocks; ++block) {
        const Range own = pixels.part(block, blocks);
        const Patch patch{args.outputs[0],
                          (row * columns_.targets() + phase + own.begin * step) * channels_,
                          own.size(),
                          step * channels_,
                          0,
                          channels_};
        const int64_t source_step = columns_.source_step() * channels_;
        prefetch_operands(patch, chain_, args);
        kKernels[own.size() - 1](
            {thread.taps, own.begin * source_step, source_step, patch.result + patch.first, patch.row_step, channels_},
            ahead);
        apply_chain_to(patch, chain_, args);
      }
    }
  }

  void sum_row(Thread& thread, const KernelArgs& args, int64_t row) const {
    constexpr int64_t kPixels = 16;
    find_taps(thread, args.inputs[1], row, 0);
    std::vector<Tap>& taps = thread.taps;
    while (taps.size() % kTapsAtOnce != 0)
      taps.push_back({taps.front().source, thread.weights + area_ * weights_step_});
    const int64_t width = columns_.targets();
    const float* dy = args.inputs[0] + row * width * channels_;
    RowsAhead ahead = rows_after(row, thread, args.inputs[1], args.inputs[0]);
    const int64_t step = columns_.source_step() * channels_;
    for (int64_t first = 0; first < width; first += kPixels) {
      for (size_t tap = 0; tap < taps.size(); tap += kTapsAtOnce) {
        add_tap_gradients(&taps[tap], first * step, step, dy + first * channels_, std::min(kPixels, width - first),
                          channels_, ahead);
      }
    }
  }

  ConvTile tile_;
  Chain chain_;
  Reach rows_;
  Reach columns_;
  int64_t channels_;
  int64_t area_;
  int64_t weights_step_;
  int64_t slots_;
  int64_t slot_size_;
  int64_t own_size_;
  std::vector<Thread> threads_;
};

}  // namespace

std::unique_ptr<Kernel> make_depthwise_conv(const ConvTile& tile, const Chain& chain) {
  return std::make_unique<DepthwiseConv>(tile, chain);
}

}  // namespace soybean::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace soybean {

HWY_EXPORT(make_depthwise_conv);

std::unique_ptr<Kernel> depthwise_conv(const ConvTile& tile, const Chain& chain) {
  return SOYBEAN_DISPATCH(make_depthwise_conv)(tile, chain);
}

}  // namespace soybean
#endif
