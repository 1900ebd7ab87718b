// The packed panels of a matrix product, and the loop that multiplies two in the registers. As vectors.h, it is read
// once for each instruction set.

#if defined(SOYBEAN_OPS_KERNELS_GEMM_PANELS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SOYBEAN_OPS_KERNELS_GEMM_PANELS_H
#undef SOYBEAN_OPS_KERNELS_GEMM_PANELS_H
#else
#define SOYBEAN_OPS_KERNELS_GEMM_PANELS_H
#endif

#include <hwy/aligned_allocator.h>

#include "ops/kernels/gemm_part.h"
#include "ops/kernels/gemm_steps.h"

HWY_BEFORE_NAMESPACE();
namespace soybean::HWY_NAMESPACE {

/// The registers hold this much of C.
inline constexpr int64_t kRows = kHas32Registers ? 12 : 6;
inline constexpr int64_t kColumns = 2 * kLanes;
/// The floats from one packed row of A to the next. It is not a power of two, so that the rows fall into different
/// cache sets.
inline constexpr int64_t kRowStep = kGemmSteps + 16;
/// Whether the rows of a panel of A are few enough to be read where they lie: each takes a register for its address,
/// and may take a way of the same cache sets.
inline constexpr bool kReadsInPlace = !kHas32Registers;
/// A transposed A is packed this many rows at a time, so that whole cache lines of it are used.
inline constexpr int64_t kTransposedRows = 96;

/// A matrix as it is stored, seen as [outer, depth]: A, or the transpose of B.
template <typename T>
struct Stored {
  const T* data;
  int64_t stride;
  bool depth_is_inner;

  const T* at(int64_t outer, int64_t depth) const {
    return data + (depth_is_inner ? outer * stride + depth : depth * stride + outer);
  }
  Prefetcher lines(Range outer, Range depth, int64_t offset = 0) const {
    if (outer.empty() || depth.empty()) return {};
    return {at(outer.begin, depth.begin) + offset, (depth_is_inner ? outer : depth).size(),
            (depth_is_inner ? depth : outer).size(), stride};
  }
};

using Operand = Stored<float>;

struct Panels {
  Operand a;
  const float* b;
  int64_t steps;
  float* c;
  int64_t c_stride;
  int64_t rows;
  int64_t columns;
  bool adds;
  /// The part of C to ask for: this one, or where that would come too late, the next below.
  const float* wanted = nullptr;
  /// Where the sums of bfloat16s go if they are complete, in place of `c`.
  BFloat16* rounded = nullptr;
};

/// Otherwise GCC leaves a sum in a factor's register, and has to move it back.
HWY_INLINE void keep_in_register([[maybe_unused]] Vector factor) {
#if HWY_TARGET <= HWY_AVX2
  asm volatile("" : : "v"(factor.raw));
#endif
}

template <typename T, int Rows, int Vectors, bool Transposed>
HWY_NOINLINE void multiply_panels(const Panels& panels, Prefetcher& prefetcher) {
  constexpr bool kRounds = std::is_same_v<T, BFloat16>;
  Registers<Registers<Vector, Vectors>, Rows> sums;
#pragma GCC unroll 12
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; ++v) {
      sums[i][v] = hn::Zero(kFloats);
      if (!kRounds || panels.wanted != nullptr)
        __builtin_prefetch(panels.wanted + i * panels.c_stride + v * kLanes, 1, 2);
    }
    if (kRounds && panels.rounded != nullptr) __builtin_prefetch(panels.rounded + i * panels.c_stride, 1, 2);
  }
  const float* a = panels.a.data;
  const float* b = panels.b;
  const int64_t a_stride = kReadsInPlace ? panels.a.stride : kRowStep;
  Prefetcher ahead = prefetcher;
#pragma GCC unroll 1
  for (int64_t left = panels.steps; left > 0; left -= 2) {
    ahead.next();
#pragma GCC unroll 2
    for (int step = 0; step < 2; ++step, a += Transposed ? kRows : 1, b += kColumns) {
      const Vector first = hn::Load(kFloats, b);
      const Vector second = hn::Load(kFloats, b + (Vectors - 1) * kLanes);
      __builtin_prefetch(b + 16 * kColumns);
      if (kColumns > kLine) __builtin_prefetch(b + 16 * kColumns + kLine);
#pragma GCC unroll 12
      for (int i = 0; i < Rows; ++i) {
        const Vector factor = hn::Set(kFloats, a[Transposed ? i : i * a_stride]);
        sums[i][0] = Steps<T>::multiply_add(factor, first, sums[i][0]);
        if constexpr (Vectors == 2) sums[i][1] = Steps<T>::multiply_add(factor, second, sums[i][1]);
        keep_in_register(factor);
      }
    }
  }
  prefetcher = ahead;
  const Panels own = panels;
#pragma GCC unroll 12
  for (int i = 0; i < Rows; ++i) {
    if (i >= own.rows) break;
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; ++v) {
      const int64_t at = i * own.c_stride + v * kLanes;
      const int64_t count = v + 1 < Vectors ? kLanes : own.columns - v * kLanes;
      const Vector sum = own.adds ? hn::Add(sums[i][v], load_some(own.c + at, count)) : sums[i][v];
      if constexpr (kRounds) {
        own.rounded != nullptr ? Steps<T>::store_rounded(sum, own.rounded + at, count)
                               : store_some(sum, own.c + at, count);
      } else {
        store_some(sum, own.c + at, count);
      }
    }
  }
}

using PanelKernel = void (*)(const Panels&, Prefetcher&);

template <bool Transposed, typename T = float>
PanelKernel kernel_for(int64_t rows, int64_t columns) {
  constexpr int kThird = kRows / 3;
  constexpr std::array<PanelKernel, 6> kKernels = {
      multiply_panels<T, kThird, 1, Transposed>,     multiply_panels<T, kThird, 2, Transposed>,
      multiply_panels<T, 2 * kThird, 1, Transposed>, multiply_panels<T, 2 * kThird, 2, Transposed>,
      multiply_panels<T, kRows, 1, Transposed>,      multiply_panels<T, kRows, 2, Transposed>};
  return kKernels[(rows - 1) / kThird * 2 + (columns > kLanes ? 1 : 0)];
}

/// A square of up to kLanes rows of `from`, each `count` long, becomes columns of a panel.
template <typename T>
HWY_INLINE void transpose_square(const T* from, int64_t stride, int64_t rows, int64_t count, float* to,
                                 int64_t to_stride = kColumns) {
  Registers<Vector, kLanes> square;
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i)
    square[i] = i < rows ? Steps<T>::along(from + i * stride, count) : hn::Zero(kFloats);
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int64_t round = 1; round < kLanes; round *= 2) {
    Registers<Vector, kLanes> dealt;
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      dealt[i] = hn::ConcatEven(kFloats, square[2 * i + 1], square[2 * i]);
      dealt[i + kLanes / 2] = hn::ConcatOdd(kFloats, square[2 * i + 1], square[2 * i]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) square[i] = dealt[i];
  }
#endif
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) hn::Store(square[i], kFloats, to + i * to_stride);
}

/// Panels are padded with zeros to so many steps, since the kernel takes two at a time.
constexpr int64_t padded_steps(int64_t steps) { return round_up(steps, std::max<int64_t>(kLanes, 2)); }

/// Packs a block of B as [panels, padded steps, kColumns].
template <typename T = float>
void pack_b(const Stored<T> b, Range columns, Range depth, float* to) {
  constexpr int64_t kEach = Steps<T>::kElements;
  const int64_t steps = steps_in<T>(depth.size());
  const int64_t panel = padded_steps(steps) * kColumns;
  const auto place = [&](int64_t column, int64_t step) {
    return to + column / kColumns * panel + step * kColumns + column % kColumns;
  };
  for (int64_t column = 0; column < columns.size() && steps % 2 != 0; column += kLanes)
    hn::Store(hn::Zero(kFloats), kFloats, place(column, steps));
  const T* first = b.at(columns.begin, depth.begin);
  if (!b.depth_is_inner) {
    // A few rows at a time, so that each panel is written in runs.
    for (int64_t top = 0; top < steps; top += 8) {
      for (int64_t column = 0; column < columns.size(); column += kLanes) {
        for (int64_t step = top; step < std::min(top + 8, steps); ++step) {
          hn::Store(Steps<T>::across(first + step * kEach * b.stride + column, columns.size() - column, b.stride,
                                     depth.size() - step * kEach),
                    kFloats, place(column, step));
        }
      }
    }
    return;
  }
  for (int64_t column = 0; column < columns.size(); column += kLanes) {
    for (int64_t k = 0; k < depth.size(); k += kLanes * kEach) {
      const T* from = first + column * b.stride + k;
      if (column + kLanes <= columns.size() && k + kLanes * kEach <= depth.size()) {
        transpose_square(from, b.stride, kLanes, kLanes * kEach, place(column, k / kEach));
      } else {
        transpose_square(from, b.stride, columns.size() - column, depth.size() - k, place(column, k / kEach));
      }
    }
  }
}

/// Packs some rows of A as [rows, kRowStep].
template <typename T>
void pack_a(const Stored<T> a, Range rows, Range depth, float* to) {
  constexpr int64_t kEach = Steps<T>::kElements;
  const T* first = a.at(rows.begin, depth.begin);
  const int64_t count = depth.size();
  const int64_t steps = round_up(steps_in<T>(count), 2);
  for (int64_t i = 0; i < rows.size(); ++i) {
    for (int64_t step = 0; step < steps; step += kLanes) {
      hn::Store(Steps<T>::along(first + i * a.stride + step * kEach, count - step * kEach), kFloats,
                to + i * kRowStep + step);
    }
  }
}

/// Packs some rows of a transposed A as [panels, kRowStep, kRows]. Each step stores whole vectors, and the next
/// overwrites what those spill.
template <typename T>
void pack_transposed_a(const Stored<T> a, Range rows, Range depth, float* to) {
  constexpr int64_t kEach = Steps<T>::kElements;
  const int64_t steps = steps_in<T>(depth.size());
  const auto copy = [&](int64_t i, Range some, auto count) HWY_ATTR {
    const T* from = a.at(rows.begin + i, depth.begin + some.begin * kEach);
    float* place = to + i * kRowStep + some.begin * kRows;
    for (int64_t step = some.begin; step < some.end; ++step, from += kEach * a.stride, place += kRows) {
      for (int64_t lane = 0; lane < kRows; lane += kLanes) {
        hn::StoreU(Steps<T>::across(from + lane, count - lane, a.stride, depth.size() - step * kEach), kFloats,
                   place + lane);
      }
    }
  };
  constexpr std::integral_constant<int64_t, round_up(kRows, kLanes)> kCopied;
  for (int64_t top = 0; top < steps; top += 8) {
    const Range some = {top, std::min(top + 8, steps)};
    for (int64_t i = 0; i < rows.size(); i += kRows)
      i + kCopied <= rows.size() ? copy(i, some, kCopied) : copy(i, some, rows.size() - i);
  }
  for (int64_t i = 0; i < rows.size() && steps % 2 != 0; i += kRows)
    std::fill_n(to + i * kRowStep + steps * kRows, kRows, 0.0F);
}

/// Some rows of A as `multiply_panels` takes them: packed into `space`, or where they lie.
template <typename T = float>
Operand panels_of_a(const Stored<T> a, Range rows, Range depth, float* space) {
  if constexpr (kReadsInPlace) {
    if (a.depth_is_inner && rows.size() == kRows && depth.size() % 2 == 0)
      return {a.at(rows.begin, depth.begin), a.stride, true};
  }
  a.depth_is_inner ? pack_a(a, rows, depth, space) : pack_transposed_a(a, rows, depth, space);
  return {space, kRowStep, a.depth_is_inner};
}

/// The size of the fewest equal shares of at most `most`.
inline int64_t even_share(int64_t whole, int64_t most, int64_t multiple) {
  return round_up(divide_up(whole, divide_up(whole, most)), multiple);
}

/// The calling thread's buffers for packed panels. Its first product allocates them, and no later one does.
struct PackingSpace {
  float* a;
  float* b;

  PackingSpace() {
    thread_local const auto buffer = [] {
      auto floats = hwy::AllocateAligned<float>(kTransposedRows * kRowStep +
                                                std::max(packed_b_size(), kThinRows * kStripColumns));
      std::fill_n(floats.get(), kTransposedRows * kRowStep, 0.0F);
      return floats;
    }();
    a = buffer.get();
    b = a + kTransposedRows * kRowStep;
  }
};

}  // namespace soybean::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
