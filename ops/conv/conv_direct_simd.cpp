// Convolutions whose groups are too narrow for a matrix product, with a vector of channels at a time. Each thread
// copies the rows that it reads into a ring, between zeros, so no loop has a case for the edges, and any size, stride
// and dilation take the same path.

#include <utility>
#include <vector>

#include "engine/core/parallel.h"
#include "ops/conv/conv_tile.h"
#include "ops/conv/runs.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/conv/conv_direct_simd.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include "ops/conv/direct_loops.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace soybean::HWY_NAMESPACE {
namespace {

/// Along one dimension: which position of the source each position of the target reads, for each tap of the window.
struct Reach {
  Sliding axis;
  /// Whether the source is dy, and the target dx.
  bool is_backward;

  int64_t sources() const { return is_backward ? axis.outputs : axis.inputs; }
  int64_t targets() const { return is_backward ? axis.inputs : axis.outputs; }
  /// Targets this far apart use the same taps of the window, and their sources are `source_step` apart.
  int64_t target_step() const { return is_backward ? axis.stride : 1; }
  int64_t source_step() const { return is_backward ? 1 : axis.stride; }

  bool meets(int64_t target, int64_t tap) const {
    return !is_backward || (target + axis.lead - tap * axis.dilation) % axis.stride == 0;
  }
  /// The position that a target reads for a tap. It may lie in the padding.
  int64_t source(int64_t target, int64_t tap) const {
    return is_backward ? (target + axis.lead - tap * axis.dilation) / axis.stride : axis.input(target, tap);
  }
  Range padded() const {
    return {std::min({source(0, 0), source(0, axis.size - 1), int64_t{0}}),
            std::max({source(targets() - 1, 0) + 1, source(targets() - 1, axis.size - 1) + 1, sources()})};
  }
};

template <bool IsDepthwise>
class DirectConv final : public Kernel {
 public:
  DirectConv(const ConvTile& tile, const Chain& chain)
      : tile_(tile),
        chain_(chain),
        rows_{tile.rows, tile.pass == ConvPass::InputGradient},
        columns_{tile.columns, rows_.is_backward},
        reads_(tile.groups * (rows_.is_backward ? tile.outputs : tile.inputs)),
        gives_(tile.groups * (rows_.is_backward ? tile.inputs : tile.outputs)),
        area_(tile.rows.size * tile.columns.size),
        // A multiple of a large power of two would put neighbouring pixels into the same cache sets.
        pixel_step_(reads_ % 256 == 0 ? reads_ + kLine : reads_),
        slots_(std::min((tile.rows.size - 1) * tile.rows.dilation + 1, rows_.sources())),
        slot_size_(round_up(columns_.padded().size() * pixel_step_, kLine) + kLine) {
    int64_t weights = IsDepthwise ? gives_ : 0;
    for (int64_t c = 0; c < gives_ && !IsDepthwise; c += kLanes) {
      const auto group_of = [&](int64_t channel) { return std::min(channel, gives_ - 1) / (gives_ / tile.groups); };
      const int64_t width = reads_ / tile.groups;
      stretches_.push_back({{group_of(c) * width, (group_of(c + kLanes - 1) + 1) * width}, weights});
      weights += stretches_.back().channels.size() * kLanes;
    }
    weights_step_ = round_up(weights, kLine) + kLine;
    // One more row of weights takes the sums of taps that only fill up a last group.
    own_size_ = (area_ + 1) * weights_step_ + slots_ * slot_size_;
    const int64_t rows = tile.batch * rows_.targets();
    threads_.resize(std::clamp<int64_t>(rows * row_work() >> 14, 1, std::min<int64_t>(rows, thread_count())));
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
    const Range filters = {0, tile_.groups * tile_.outputs};
    parallel_run(count, [&](int number) HWY_ATTR {
      Thread& thread = threads_[number];
      thread.weights = workspace + number * own_size_;
      std::fill_n(thread.weights, own_size_, 0.0F);
      std::ranges::fill(thread.held, -1);
      if (!sums_filters)
        return for_each_weight(filters, [&](int64_t at, int64_t place) { thread.weights[place] = args.inputs[1][at]; });
      // Sums keep their order only if each thread keeps its rows.
      const Range own = Range{0, rows}.part(number, count);
      for (int64_t row = own.begin; row < own.end; ++row) sum_row(thread, args, row);
    });
    if (sums_filters) {
      return parallel_for(filters.size(), count * area_ * tile_.inputs, [&](Range some) {
        for_each_weight(some, [&](int64_t at, int64_t place) {
          float sum = 0;
          for (const Thread& thread : threads_) sum += thread.weights[place];
          args.outputs[0][at] = sum;
        });
      });
    }
    parallel_run_balanced(count, rows, row_work(), [&](int number, Range some) HWY_ATTR {
      for (int64_t row = some.begin; row < some.end; ++row) write_row(threads_[number], args, row);
    });
  }

 private:
  struct Thread {
    /// [taps, weights_step_], and then the ring.
    float* weights = nullptr;
    /// The row of the whole batch that each slot of the ring has.
    std::vector<int64_t> held;
    std::vector<Tap> taps;
  };

  int64_t row_work() const { return columns_.targets() * weights_step_; }

  /// Calls `visit(at, place)` with where each element of some filters is among them all, and in a thread's weights.
  template <typename Visit>
  void for_each_weight(Range filters, const Visit& visit) const {
    const int64_t inputs = IsDepthwise ? 1 : tile_.inputs;
    for (int64_t k = filters.begin; k < filters.end; ++k) {
      const int64_t first_input = IsDepthwise ? k : k / tile_.outputs * inputs;
      for (int64_t i = 0; i < inputs; ++i) {
        const int64_t place = rows_.is_backward ? place_of(k, first_input + i) : place_of(first_input + i, k);
        for (int64_t tap = 0; tap < area_; ++tap) visit((k * area_ + tap) * inputs + i, tap * weights_step_ + place);
      }
    }
  }

  /// The offset, among a tap's weights, of the weight from a channel of the source to one of the target.
  int64_t place_of(int64_t source, int64_t target) const {
    if (IsDepthwise) return target;
    const Stretch& stretch = stretches_[target / kLanes];
    return stretch.weights + (source - stretch.channels.begin) * kLanes + target % kLanes;
  }

  void copy_row(const float* from, float* to) const {
    if (pixel_step_ != reads_) return copy_runs({columns_.sources(), reads_, pixel_step_, reads_}, from, to);
    std::copy_n(from, columns_.sources() * reads_, to);
  }

  /// Finds the taps of a row's pixels from `first` on. Rows of padding have none.
  void find_taps(Thread& thread, const float* source, int64_t row, int64_t first) const {
    const int64_t length = columns_.sources() * reads_;
    const int64_t target = row % rows_.targets();
    thread.taps.clear();
    for (int64_t r = 0; r < tile_.rows.size; ++r) {
      const int64_t at = rows_.source(target, r);
      if (!rows_.meets(target, r) || at < 0 || at >= rows_.sources()) continue;
      const int64_t wanted = row / rows_.targets() * rows_.sources() + at;
      float* copy = thread.weights + (area_ + 1) * weights_step_ + at % slots_ * slot_size_ -
                    columns_.padded().begin * pixel_step_;
      if (std::exchange(thread.held[at % slots_], wanted) != wanted) copy_row(source + wanted * length, copy);
      for (int64_t s = 0; s < tile_.columns.size; ++s) {
        if (columns_.meets(first, s))
          thread.taps.push_back({copy + columns_.source(first, s) * pixel_step_,
                                 thread.weights + (r * tile_.columns.size + s) * weights_step_});
      }
    }
  }

  RowsAhead rows_after(int64_t row, const Thread& thread, const float* source, const float* target) const {
    const int64_t length = columns_.sources() * reads_;
    const int64_t next = std::ranges::max(thread.held) + 1;
    const int64_t width = columns_.targets() * gives_;
    return {
        {{source + next * length, std::min(rows_.source_step(), tile_.batch * rows_.sources() - next), length, length},
         {target + (row + 1) * width, row + 1 < tile_.batch * rows_.targets() ? 1 : 0, width, width}}};
  }

  /// The run that starts at `pixel`, counted among the pixels that share the taps.
  Run run_from(int64_t pixel, std::span<const Tap> taps) const {
    const int64_t step = columns_.source_step() * pixel_step_;
    return {taps, stretches_.data(), pixel * step, step, columns_.target_step() * gives_, gives_};
  }

  void write_row(Thread& thread, const KernelArgs& args, int64_t row) const {
    constexpr std::array kKernels = {weigh_pixels<IsDepthwise, 1>, weigh_pixels<IsDepthwise, 2>,
                                     weigh_pixels<IsDepthwise, 3>, weigh_pixels<IsDepthwise, 4>,
                                     weigh_pixels<IsDepthwise, 5>, weigh_pixels<IsDepthwise, 6>,
                                     weigh_pixels<IsDepthwise, 7>, weigh_pixels<IsDepthwise, kMostPixels>};
    const int64_t step = columns_.target_step();
    RowsAhead ahead;
    for (int64_t phase = 0; phase < std::min(step, columns_.targets()); ++phase) {
      find_taps(thread, args.inputs[0], row, phase);
      if (phase == 0) ahead = rows_after(row, thread, args.inputs[0], args.outputs[0]);
      const Range pixels = {0, divide_up(columns_.targets() - phase, step)};
      for (int64_t block = 0, blocks = divide_up(pixels.size(), kMostPixels); block < blocks; ++block) {
        const Range own = pixels.part(block, blocks);
        const int64_t first = (row * columns_.targets() + phase + own.begin * step) * gives_;
        const Patch patch{args.outputs[0], first, own.size(), step * gives_, 0, gives_};
        prefetch_operands(patch, chain_, args);
        kKernels[own.size() - 1](run_from(own.begin, thread.taps), patch.result + first, ahead);
        apply_chain_to(patch, chain_, args);
      }
    }
  }

  void sum_row(Thread& thread, const KernelArgs& args, int64_t row) const {
    constexpr int64_t kPixels = IsDepthwise ? 16 : 32;
    find_taps(thread, args.inputs[1], row, 0);
    std::vector<Tap>& taps = thread.taps;
    while (taps.size() % kTapsAtOnce != 0)
      taps.push_back({taps.front().source, thread.weights + area_ * weights_step_});
    const int64_t width = columns_.targets();
    RowsAhead ahead = rows_after(row, thread, args.inputs[1], args.inputs[0]);
    for (int64_t first = 0; first < width; first += kPixels) {
      for (size_t tap = 0; tap < taps.size(); tap += kTapsAtOnce) {
        add_tap_gradients<IsDepthwise>(run_from(first, std::span(taps).subspan(tap, kTapsAtOnce)),
                                       args.inputs[0] + (row * width + first) * gives_,
                                       std::min(kPixels, width - first), ahead);
      }
    }
  }

  ConvTile tile_;
  Chain chain_;
  Reach rows_;
  Reach columns_;
  /// The channels of the source, and of the target.
  int64_t reads_;
  int64_t gives_;
  int64_t area_;
  /// The floats from one pixel to the next in the ring.
  int64_t pixel_step_;
  int64_t slots_;
  int64_t slot_size_;
  int64_t weights_step_ = 0;
  int64_t own_size_ = 0;
  std::vector<Stretch> stretches_;
  std::vector<Thread> threads_;
};

}  // namespace

std::unique_ptr<Kernel> make_direct_conv(const ConvTile& tile, const Chain& chain) {
  if (tile.is_depthwise()) return std::make_unique<DirectConv<true>>(tile, chain);
  return std::make_unique<DirectConv<false>>(tile, chain);
}

}  // namespace soybean::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace soybean {

HWY_EXPORT(make_direct_conv);

std::unique_ptr<Kernel> direct_conv(const ConvTile& tile, const Chain& chain) {
  return SOYBEAN_DISPATCH(make_direct_conv)(tile, chain);
}

}  // namespace soybean
#endif
