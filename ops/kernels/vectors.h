// What the kernels that are written with Highway share. Like its own headers, this is read once for each instruction
// set, so it comes after hwy/foreach_target.h.

#if defined(SOYBEAN_OPS_KERNELS_VECTORS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SOYBEAN_OPS_KERNELS_VECTORS_H
#undef SOYBEAN_OPS_KERNELS_VECTORS_H
#else
#define SOYBEAN_OPS_KERNELS_VECTORS_H
#endif

#include <algorithm>
#include <array>

#include <hwy/highway.h>

#include "engine/core/instructions.h"
#include "engine/graph/chain.h"
#include "engine/graph/kernel.h"

/// Highway's choice among the versions of a function, once any limit on it is set.
#define SOYBEAN_DISPATCH(function) (static_cast<void>(instruction_set()), HWY_DYNAMIC_DISPATCH(function))

HWY_BEFORE_NAMESPACE();
namespace soybean::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kFloats;
using Vector = hn::Vec<hn::ScalableTag<float>>;
/// std::array's constructor is not compiled for the instruction set, which on Arm a vector's own must be.
template <typename T, size_t Count>
using Registers = T[Count];  // NOLINT(modernize-avoid-c-arrays)
inline constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(kFloats));
inline constexpr bool kHas32Registers = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64;

/// Up to a vector of `count` floats, and then zeros.
HWY_INLINE Vector load_some(const float* from, int64_t count) {
  if (count >= kLanes) return hn::LoadU(kFloats, from);
#if HWY_MEM_OPS_MIGHT_FAULT || HWY_TARGET == HWY_SCALAR  // Its masked load reads too.
  std::array<float, kLanes> all{};
  std::copy_n(from, std::max<int64_t>(count, 0), all.begin());
  return hn::LoadU(kFloats, all.data());
#else
  return hn::MaskedLoad(hn::FirstN(kFloats, std::max<int64_t>(count, 0)), kFloats, from);
#endif
}

HWY_INLINE void store_some(Vector values, float* to, int64_t count) {
  if (count >= kLanes) return hn::StoreU(values, kFloats, to);
#if HWY_MEM_OPS_MIGHT_FAULT
  std::array<float, kLanes> all{};
  hn::StoreU(values, kFloats, all.data());
  std::copy_n(all.begin(), std::max<int64_t>(count, 0), to);
#else
  hn::BlendedStore(values, hn::FirstN(kFloats, std::max<int64_t>(count, 0)), kFloats, to);
#endif
}

/// Calls `body(first, count)` for each vector of channels. All but the last know their count as they are compiled.
template <typename Body>
HWY_INLINE void for_each_vector(int64_t channels, const Body& body) {
  int64_t first = 0;
  for (; first + kLanes <= channels; first += kLanes) body(first, std::integral_constant<int64_t, kLanes>());
  if (kLanes > 1 && first < channels) body(first, channels - first);
}

/// The floats in a cache line.
inline constexpr int64_t kLine = 16;

/// Walks the cache lines of a block of a matrix, asking for one at a time.
class Prefetcher {
 public:
  Prefetcher() = default;
  template <typename T>
  Prefetcher(const T* first, int64_t rows, int64_t length, int64_t stride)
      : at_(reinterpret_cast<const char*>(first)),
        end_(reinterpret_cast<const char*>(first + (length == stride ? rows * length : length - 1)) +
             (length == stride ? 0 : kLineBytes)),
        rows_(length == stride ? std::min<int64_t>(rows, 1) : rows),
        length_(end_ - at_),
        stride_(stride * int64_t{sizeof(T)}) {}

  bool is_done() const { return rows_ <= 0; }

  /// A prefetcher that asks for two lines at a time.
  Prefetcher doubled() const {
    Prefetcher faster = *this;
    faster.second_ = kLineBytes;
    return faster;
  }

  HWY_INLINE void next() {
    if (rows_ <= 0) return;
    __builtin_prefetch(at_, 0, 2);
    __builtin_prefetch(at_ + second_, 0, 2);
    at_ += kLineBytes + second_;
    if (at_ < end_) return;
    end_ += stride_;
    at_ = end_ - length_;
    --rows_;
  }

  /// Asks for all that are left.
  HWY_INLINE void finish() {
    while (!is_done()) next();
  }

 private:
  static constexpr int64_t kLineBytes = kLine * sizeof(float);

  const char* at_ = nullptr;
  const char* end_ = nullptr;
  int64_t rows_ = 0;
  int64_t length_ = 0;
  int64_t stride_ = 0;
  int64_t second_ = 0;
};

/// Some rows of a result that has just been written, each `columns` long.
struct Patch {
  float* result = nullptr;
  /// The offset of the first row in the result, and in each operand of its shape.
  int64_t first = 0;
  int64_t rows = 0;
  int64_t row_step = 0;
  int64_t first_channel = 0;
  int64_t columns = 0;
};

template <ChainStep::Kind Kind>
HWY_INLINE void apply_step_to(const Patch& patch, ChainStep step, const float* operand) {
  const Vector least = hn::Set(kFloats, step.least);
  const Vector most = hn::Set(kFloats, step.most);
  for (int64_t row = 0, at = patch.first; row < patch.rows; ++row, at += patch.row_step) {
    for (int64_t column = 0; column < patch.columns; column += kLanes) {
      const int64_t count = patch.columns - column;
      Vector value = load_some(patch.result + at + column, count);
      if constexpr (Kind == ChainStep::Kind::Clip) {
        value = hn::IfThenElse(hn::Lt(value, least), least, hn::IfThenElse(hn::Gt(value, most), most, value));
      } else {
        const Vector other =
            load_some(operand + (Kind == ChainStep::Kind::Bias ? patch.first_channel : at) + column, count);
        if constexpr (Kind == ChainStep::Kind::Mask) {
          value = hn::IfThenElseZero(hn::Gt(other, least), value);
          if (step.most != INFINITY) value = hn::IfThenElseZero(hn::Lt(other, most), value);
        } else {
          value = Kind == ChainStep::Kind::Multiply ? hn::Mul(value, other) : hn::Add(value, other);
        }
      }
      store_some(value, patch.result + at + column, count);
    }
  }
}

/// Asks for what a chain will read of its operands, whose elements are of type T.
template <typename T = float>
HWY_INLINE void prefetch_operands(const Patch patch, const Chain& chain, const Operands& operands) {
  for (int i = 0, input = chain.first_operand; i < chain.length; ++i) {
    if (!chain.steps[i].has_operand()) continue;
    const T* operand = operands.input<T>(input++);
    for (int64_t row = 0; row < patch.rows && chain.steps[i].kind != ChainStep::Kind::Bias; ++row) {
      for (int64_t at = 0; at < patch.columns; at += kLine)
        __builtin_prefetch(operand + patch.first + row * patch.row_step + at, 0, 2);
    }
  }
}

/// Takes a patch through a chain, while it is in the fastest cache.
inline void apply_chain_to(const Patch patch, const Chain& chain, const Operands& operands) {
  using enum ChainStep::Kind;
  for (int i = 0, input = chain.first_operand; i < chain.length; ++i) {
    const ChainStep step = chain.steps[i];
    if (step.kind == Clip) apply_step_to<Clip>(patch, step, nullptr);
    if (step.kind == Bias) apply_step_to<Bias>(patch, step, operands.inputs[input++]);
    if (step.kind == Add) apply_step_to<Add>(patch, step, operands.inputs[input++]);
    if (step.kind == Multiply) apply_step_to<Multiply>(patch, step, operands.inputs[input++]);
    if (step.kind == Mask) apply_step_to<Mask>(patch, step, operands.inputs[input++]);
  }
}

}  // namespace soybean::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
