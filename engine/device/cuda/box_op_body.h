#pragma once

#include "engine/core/box_op.h"
#include "engine/core/stored_form.h"
#include "engine/device/cuda/launch.h"

namespace soybean {

/// Where a row of a BoxOp starts in each of its tiles.
class BoxRows {
 public:
  explicit BoxRows(const BoxOp& op) : depth_(op.depth), steps_{op.first_steps, op.second_steps, op.target_steps} {
    for (int level = 0; level < op.depth; ++level) rows_[level] = Divisor(op.rows[level]);
  }

  /// An element's offsets in `first`, `second` and `target`.
  SOYBEAN_PORTABLE std::array<int64_t, 3> offsets(uint32_t row, int64_t column) const {
    std::array<int64_t, 3> at = {column, column, column};
    for (int level = 0; level < depth_; ++level) {
      const uint32_t place = rows_[level].divide(row);
      SOYBEAN_UNROLL
      for (int tile = 0; tile < 3; ++tile) at[tile] += place * steps_[tile][level];
    }
    return at;
  }

 private:
  int depth_;
  std::array<Divisor, kMaxDims> rows_;
  std::array<DimArray, 3> steps_;
};

/// first, second -> target, for a BoxOp on float32 and bfloat16.
struct BoxOpBody {
  BoxRows rows;
  /// Which of `first`, `second` and `target` are bfloat16.
  std::array<bool, 3> narrow;
  Reduction reduction;
  float fill;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const Operands& t = at.operands;
    const std::array<int64_t, 3> offsets = rows.offsets(at.row, at.column);
    const auto load = [&](int i) {
      return narrow[i] ? load_pack<At::kWidth>(t.input<BFloat16>(i) + offsets[i]) : at.load_float(i, offsets[i]);
    };
    typename At::Values values = t.inputs[0] == nullptr ? At::all(fill) : load(0);
    if (t.inputs[1] != nullptr)
      values = each([&](float a, float b) { return combine_partials(a, b, reduction); }, values, load(1));
    narrow[2] ? store_pack(t.output<BFloat16>(0) + offsets[2], values) : store_pack(t.outputs[0] + offsets[2], values);
  }
};

/// As BoxOpBody, for a type whose values a float32 cannot hold.
template <typename T>
struct ExactBoxOpBody {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;

  BoxRows rows;
  Reduction reduction;
  float fill;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const Operands& t = at.operands;
    const std::array<int64_t, 3> offsets = rows.offsets(at.row, at.column);
    T value = t.inputs[0] == nullptr ? T(fill) : t.input<T>(0)[offsets[0]];
    if (t.inputs[1] != nullptr) value = combine_partials(value, t.input<T>(1)[offsets[1]], reduction);
    t.output<T>(0)[offsets[2]] = value;
  }
};

/// A copy from or to float16, whose other side is of any floating type.
struct Float16CopyBody {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;

  BoxRows rows;
  ElementType from;
  ElementType to;
  float fill;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const Operands& t = at.operands;
    const std::array<int64_t, 3> offsets = rows.offsets(at.row, at.column);
    const float value = t.inputs[0] == nullptr ? fill : StoredForm{from}.value(t.inputs[0], offsets[0]);
    if (to == ElementType::Float16) t.output<Float16>(0)[offsets[2]] = Float16(value);
    if (to == ElementType::BFloat16) t.output<BFloat16>(0)[offsets[2]] = BFloat16(value);
    if (to == ElementType::Float32) t.outputs[0][offsets[2]] = value;
  }
};

/// Copies a run of 16-bit words for each row. As many runs as fit in a kernel's 4 KiB of arguments travel with it.
struct CopyRunsBody {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;
  /// The words that each spot copies.
  static constexpr int64_t kSpotWords = 8;

  struct Run {
    uint16_t* target;
    const uint16_t* source;
    int64_t words;
  };
  std::array<Run, 144> runs;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    using Words = StoredPack<uint16_t, kSpotWords>;
    const Run run = runs[at.row];
    const int64_t first = at.column * kSpotWords;
    const bool aligned =
        (reinterpret_cast<uintptr_t>(run.target) | reinterpret_cast<uintptr_t>(run.source)) % sizeof(Words) == 0;
    if (aligned && first + kSpotWords <= run.words) {
      *reinterpret_cast<Words*>(run.target + first) = *reinterpret_cast<const Words*>(run.source + first);
      return;
    }
    for (int64_t i = first; i < first + kSpotWords && i < run.words; ++i) run.target[i] = run.source[i];
  }
};

SOYBEAN_ELEMENTWISE(BoxOpBody);
SOYBEAN_ELEMENTWISE(ExactBoxOpBody<int32_t>);
SOYBEAN_ELEMENTWISE(ExactBoxOpBody<uint8_t>);
SOYBEAN_ELEMENTWISE(ExactBoxOpBody<double>);
SOYBEAN_ELEMENTWISE(Float16CopyBody);
SOYBEAN_ELEMENTWISE(CopyRunsBody);

}  // namespace soybean
