// The packed panels of a matrix product, and the loop that multiplies two in the registers. As vectors.h, it is read
// once for each instruction set.

#if defined(SOYBEAN_OPS_KERNELS_GEMM_PANELS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SOYBEAN_OPS_KERNELS_GEMM_PANELS_H
#undef SOYBEAN_OPS_KERNELS_GEMM_PANELS_H
#else
#define SOYBEAN_OPS_KERNELS_GEMM_PANELS_H
#endif

#include <unistd.h>

#include <hwy/aligned_allocator.h>

#include "ops/kernels/gemm_part.h"
#include "ops/kernels/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace soybean::HWY_NAMESPACE {

/// The registers hold this much of C.
inline constexpr int64_t kRows = kHas32Registers ? 12 : 6;
inline constexpr int64_t kColumns = 2 * kLanes;
inline constexpr int64_t kDepth = 384;
/// Of a packed row of A. It is not a power of two, so that the rows fall into different cache sets.
inline constexpr int64_t kRowStep = kDepth + 16;
/// Whether the rows of a panel of A are few enough to be read where they lie: each takes a register for its address,
/// and may take a way of the same cache sets.
inline constexpr bool kReadsInPlace = !kHas32Registers;
/// A transposed A is packed this many rows at a time, so that whole cache lines of it are used.
inline constexpr int64_t kTransposedRows = 96;

/// A matrix as it is stored, seen as [outer, depth]: A, or the transpose of B.
struct Operand {
  const float* data;
  int64_t stride;
  bool depth_is_inner;

  const float* at(int64_t outer, int64_t depth) const {
    return data + (depth_is_inner ? outer * stride + depth : depth * stride + outer);
  }
  Prefetcher lines(Range outer, Range depth, int64_t offset = 0) const {
    if (outer.empty() || depth.empty()) return {};
    return {at(outer.begin, depth.begin) + offset, (depth_is_inner ? outer : depth).size(),
            (depth_is_inner ? depth : outer).size(), stride};
  }
};

struct Panels {
  Operand a;
  const float* b;
  int64_t depth;
  float* c;
  int64_t c_stride;
  int64_t rows;
  int64_t columns;
  bool adds;
  /// The part of C to ask for: this one, or where that would come too late, the next below.
  const float* wanted = nullptr;
};

template <int Rows, int Vectors, bool Transposed>
HWY_NOINLINE void multiply_panels(const Panels& panels, Prefetcher& prefetcher) {
  Registers<Registers<Vector, Vectors>, Rows> sums;
#pragma GCC unroll 12
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; ++v) {
      sums[i][v] = hn::Zero(kFloats);
      __builtin_prefetch(panels.wanted + i * panels.c_stride + v * kLanes, 1, 2);
    }
  }
  const float* a = panels.a.data;
  const float* b = panels.b;
  const int64_t a_stride = kReadsInPlace ? panels.a.stride : kRowStep;
  Prefetcher ahead = prefetcher;
#pragma GCC unroll 1
  for (int64_t left = panels.depth; left > 0; left -= 2) {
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
        sums[i][0] = hn::MulAdd(factor, first, sums[i][0]);
        if constexpr (Vectors == 2) sums[i][1] = hn::MulAdd(factor, second, sums[i][1]);
#if HWY_TARGET <= HWY_AVX2
        // Otherwise GCC leaves a sum in the factor's register, and has to move it back.
        asm volatile("" : : "v"(factor.raw));
#endif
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
      float* c = own.c + i * own.c_stride + v * kLanes;
      const int64_t count = v + 1 < Vectors ? kLanes : own.columns - v * kLanes;
      store_some(own.adds ? hn::Add(sums[i][v], load_some(c, count)) : sums[i][v], c, count);
    }
  }
}

using PanelKernel = void (*)(const Panels&, Prefetcher&);

template <bool Transposed>
PanelKernel kernel_for(int64_t rows, int64_t columns) {
  constexpr int kThird = kRows / 3;
  constexpr std::array<PanelKernel, 6> kKernels = {
      multiply_panels<kThird, 1, Transposed>,     multiply_panels<kThird, 2, Transposed>,
      multiply_panels<2 * kThird, 1, Transposed>, multiply_panels<2 * kThird, 2, Transposed>,
      multiply_panels<kRows, 1, Transposed>,      multiply_panels<kRows, 2, Transposed>};
  return kKernels[(rows - 1) / kThird * 2 + (columns > kLanes ? 1 : 0)];
}

/// A square of up to kLanes rows of `from`, each `count` long, becomes columns of a panel of B.
HWY_INLINE void transpose_square(const float* from, int64_t stride, int64_t rows, int64_t count, float* to) {
  Registers<Vector, kLanes> square;
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) square[i] = i < rows ? load_some(from + i * stride, count) : hn::Zero(kFloats);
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
  for (int64_t i = 0; i < kLanes; ++i) hn::Store(square[i], kFloats, to + i * kColumns);
}

/// Panels are padded with zeros to this depth, since the kernel takes two steps at a time.
constexpr int64_t padded_depth(int64_t depth) { return round_up(depth, std::max<int64_t>(kLanes, 2)); }

/// As [panels, padded depth, kColumns].
inline void pack_b(const Operand b, Range columns, Range depth, float* to) {
  const int64_t panel = padded_depth(depth.size()) * kColumns;
  const auto place = [&](int64_t column, int64_t k) {
    return to + column / kColumns * panel + k * kColumns + column % kColumns;
  };
  for (int64_t column = 0; column < columns.size() && depth.size() % 2 != 0; column += kLanes)
    hn::Store(hn::Zero(kFloats), kFloats, place(column, depth.size()));
  const float* first = b.at(columns.begin, depth.begin);
  if (!b.depth_is_inner) {
    // A few rows at a time, so that each panel is written in runs.
    for (int64_t top = 0; top < depth.size(); top += 8) {
      for (int64_t column = 0; column < columns.size(); column += kLanes) {
        for (int64_t k = top; k < std::min(top + 8, depth.size()); ++k)
          hn::Store(load_some(first + k * b.stride + column, columns.size() - column), kFloats, place(column, k));
      }
    }
    return;
  }
  for (int64_t column = 0; column < columns.size(); column += kLanes) {
    for (int64_t k = 0; k < depth.size(); k += kLanes) {
      const float* from = first + column * b.stride + k;
      if (column + kLanes <= columns.size() && k + kLanes <= depth.size()) {
        transpose_square(from, b.stride, kLanes, kLanes, place(column, k));
      } else {
        transpose_square(from, b.stride, columns.size() - column, depth.size() - k, place(column, k));
      }
    }
  }
}

/// As [rows, kRowStep].
inline void pack_a(const Operand a, Range rows, Range depth, float* to) {
  const float* first = a.at(rows.begin, depth.begin);
  const int64_t count = depth.size();
  for (int64_t i = 0; i < rows.size(); ++i) {
    for (int64_t k = 0; k < count + count % 2; k += kLanes)
      hn::Store(load_some(first + i * a.stride + k, count - k), kFloats, to + i * kRowStep + k);
  }
}

/// As [panels, kRowStep, kRows]. Each step stores whole vectors, and the next overwrites what those spill.
inline void pack_transposed_a(const Operand a, Range rows, Range depth, float* to) {
  const auto copy = [&](int64_t i, Range steps, auto count) HWY_ATTR {
    const float* from = a.at(rows.begin + i, depth.begin + steps.begin);
    float* place = to + i * kRowStep + steps.begin * kRows;
    for (int64_t left = steps.size(); left > 0; --left, from += a.stride, place += kRows) {
      for (int64_t lane = 0; lane < kRows; lane += kLanes)
        hn::StoreU(load_some(from + lane, count - lane), kFloats, place + lane);
    }
  };
  constexpr std::integral_constant<int64_t, round_up(kRows, kLanes)> kCopied;
  for (int64_t top = 0; top < depth.size(); top += 8) {
    const Range steps = {top, std::min(top + 8, depth.size())};
    for (int64_t i = 0; i < rows.size(); i += kRows)
      i + kCopied <= rows.size() ? copy(i, steps, kCopied) : copy(i, steps, rows.size() - i);
  }
  for (int64_t i = 0; i < rows.size() && depth.size() % 2 != 0; i += kRows)
    std::fill_n(to + i * kRowStep + depth.size() * kRows, kRows, 0.0F);
}

/// Some rows of A as `multiply_panels` takes them: packed into `space`, or where they lie.
inline Operand panels_of_a(const Operand a, Range rows, Range depth, float* space) {
  if (kReadsInPlace && a.depth_is_inner && rows.size() == kRows && depth.size() % 2 == 0)
    return {a.at(rows.begin, depth.begin), a.stride, true};
  a.depth_is_inner ? pack_a(a, rows, depth, space) : pack_transposed_a(a, rows, depth, space);
  return {space, kRowStep, a.depth_is_inner};
}

/// In elements: three eighths of the second cache, which leaves room for the next block on its way.
inline int64_t packed_b_size() {
  static const int64_t size = std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 1 << 19, 1 << 21) * 3 / 32;
  return size;
}

/// The size of the fewest equal shares of at most `most`.
inline int64_t even_share(int64_t whole, int64_t most, int64_t multiple) {
  return round_up(divide_up(whole, divide_up(whole, most)), multiple);
}

/// The calling thread's own. Its first product allocates them, and no later one does.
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
