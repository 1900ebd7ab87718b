#pragma once

#include "engine/core/random.h"
#include "engine/device/cuda/launch.h"

namespace soybean {

/// x -> y
class DropoutBody {
 public:
  /// `batched` says that the first dimension is the batch, whose samples count from the start of the whole step's.
  DropoutBody(const Box& box, const Shape& whole, bool batched, double p, uint64_t key)
      : rank_(std::max(box.rank(), 1)),
        p_(static_cast<float>(p)),
        scale_(p < 1 ? static_cast<float>(1 / (1 - p)) : 0),
        key_(key) {
    DimArray logical{};
    int64_t stride = 1;
    for (int dim = box.rank() - 1; dim >= 0; stride *= whole[dim--]) {
      logical[dim] = stride;
      first_ += box[dim].begin * stride;
    }
    if (batched) sample_stride_ = logical[0];
    for (int position = 0; position < box.rank(); ++position) {
      sizes_[position] = box.size(box.dim_at(position));
      strides_[position] = logical[box.dim_at(position)];
    }
  }

  void prepare(const KernelArgs& args) {
    random_ = Random(args.state.seed).fork(key_).fork(args.state.step);
    first_ += args.first_sample * sample_stride_;
  }

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const { drop(i, global_index(i), t); }

  /// Where the tile's element i lies in the row-major whole.
  SOYBEAN_PORTABLE int64_t global_index(int64_t i) const {
    int64_t global = first_;
    for (int position = kMaxDims - 1; position > 0; --position) {
      if (position >= rank_) continue;
      global += i % sizes_[position] * strides_[position];
      i /= sizes_[position];
    }
    return global + i * strides_[0];
  }

  SOYBEAN_PORTABLE void drop(int64_t i, int64_t global, const Operands& t) const {
    // Arithmetic, since a branch on a random bit is mispredicted.
    t.outputs[0][i] = t.inputs[0][i] * scale_ * static_cast<float>(random_.uniform(global) >= p_);
  }

  /// The tile is rows of this length, whose elements lie `row_step()` apart in the whole.
  int64_t row_length() const { return sizes_[rank_ - 1]; }
  int64_t row_step() const { return strides_[rank_ - 1]; }

 private:
  int rank_;
  /// In storage order: the tile's sizes, and the strides of the row-major whole.
  DimArray sizes_ = {1};
  DimArray strides_{};
  int64_t first_ = 0;
  int64_t sample_stride_ = 0;
  float p_;
  float scale_;
  uint64_t key_;
  Random random_{0};
};

SOYBEAN_LAUNCHABLE(DropoutBody);

}  // namespace soybean
