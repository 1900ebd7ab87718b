// The CPU's matrix product, after Goto and van de Geijn (2008). A block of B is packed to stay in the second cache, and
// a few rows of A in the first. What will be packed next is fetched between the multiplications.

#include <unistd.h>

#include <cstring>

#include <hwy/aligned_allocator.h>

#include "ops/kernels/gemm_part.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/kernels/gemm_simd.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include "ops/kernels/vectors.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace soybean::HWY_NAMESPACE {
namespace {

/// The registers hold this much of C.
constexpr int64_t kRows = kHas32Registers ? 12 : 6;
constexpr int64_t kColumns = 2 * kLanes;
constexpr int64_t kDepth = 384;
/// Of a packed row of A. It is not a power of two, so that the rows fall into different cache sets.
constexpr int64_t kRowStep = kDepth + 16;
/// A transposed A is packed this many rows at a time, so that whole cache lines of it are used.
constexpr int64_t kTransposedRows = 96;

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
  const float* a;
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
  const float* a = panels.a;
  const float* b = panels.b;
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
        const Vector factor = hn::Set(kFloats, a[Transposed ? i : i * kRowStep]);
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
void pack_b(const Operand& b, Range columns, Range depth, float* to) {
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

/// As [rows, kRowStep], or if it is transposed as [panels, kRowStep, kRows].
void pack_a(const Operand& a, Range rows, Range depth, float* to) {
  const float* first = a.at(rows.begin, depth.begin);
  const int64_t count = depth.size();
  for (int64_t i = 0; i < rows.size() && a.depth_is_inner; ++i) {
    for (int64_t k = 0; k < count + count % 2; k += kLanes)
      hn::Store(load_some(first + i * a.stride + k, count - k), kFloats, to + i * kRowStep + k);
  }
  for (int64_t k = 0; k < count + count % 2 && !a.depth_is_inner; ++k) {
    for (int64_t i = 0; i < rows.size(); i += kRows) {
      float* place = to + i * kRowStep + k * kRows;
      if (k < count && i + kRows <= rows.size()) {
        std::memcpy(place, first + k * a.stride + i, kRows * sizeof(float));
      } else {
        for (int64_t lane = 0; lane < kRows; lane += kLanes)
          store_some(load_some(first + k * a.stride + i + lane, k < count ? rows.size() - i - lane : 0), place + lane,
                     kRows - lane);
      }
    }
  }
}

/// In elements: three eighths of the second cache, which leaves room for the next block on its way.
int64_t packed_b_size() {
  static const int64_t size = std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 1 << 19, 1 << 21) * 3 / 32;
  return size;
}

class BlockedProduct {
 public:
  explicit BlockedProduct(const GemmPart& part)
      : part_(part),
        a_{part.a, part.gemm.a_stride, !part.gemm.a_transposed},
        b_{part.b, part.gemm.b_stride, part.gemm.b_transposed},
        height_(a_.depth_is_inner ? kRows : kTransposedRows),
        depth_(even_share(part.depth.size(), kDepth, kLine)),
        width_(even_share(part.columns.size(), packed_b_size() / depth_ / kGemmColumns * kGemmColumns, kGemmColumns)) {
    // A thread's first product allocates these, and no later one does.
    thread_local const auto buffer = [] {
      auto floats = hwy::AllocateAligned<float>(kTransposedRows * kRowStep + packed_b_size());
      std::fill_n(floats.get(), kTransposedRows * kRowStep, 0.0F);
      return floats;
    }();
    packed_a_ = buffer.get();
    packed_b_ = packed_a_ + kTransposedRows * kRowStep;
  }

  void run() {
    for (int64_t column = part_.columns.begin; column < part_.columns.end; column += width_) {
      for (int64_t k = part_.depth.begin; k < part_.depth.end; k += depth_)
        run_block(columns_from(column), depth_from(k));
    }
  }

 private:
  /// The size of the fewest equal shares of at most `most`.
  static int64_t even_share(int64_t whole, int64_t most, int64_t multiple) {
    return round_up(divide_up(whole, divide_up(whole, most)), multiple);
  }

  Range rows_from(int64_t row) const { return {row, std::min(row + height_, part_.rows.end)}; }
  Range columns_from(int64_t column) const { return {column, std::min(column + width_, part_.columns.end)}; }
  Range depth_from(int64_t k) const { return {k, std::min(k + depth_, part_.depth.end)}; }

  void run_block(Range columns, Range depth) {
    pack_b(b_, columns, depth, packed_b_);
    const bool is_last = depth.end == part_.depth.end;
    const Range next_depth = depth_from(is_last ? part_.depth.begin : depth.end);
    // After the last block comes the first of any next product.
    const bool goes_on = is_last && columns.end == part_.columns.end && part_.gemm.count > 1;
    const Range next_columns = goes_on   ? columns_from(part_.columns.begin)
                               : is_last ? columns_from(columns.end)
                                         : columns;
    Prefetcher next_b = b_.lines(next_columns, next_depth, goes_on ? part_.gemm.steps[1] : 0);
    for (int64_t row = part_.rows.begin; row < part_.rows.end; row += height_) {
      const Range rows = rows_from(row);
      pack_a(a_, rows, depth, packed_a_);
      Prefetcher next_a = rows.end < part_.rows.end ? a_.lines(rows_from(rows.end), depth)
                          : next_columns.empty()
                              ? Prefetcher()
                              : a_.lines(rows_from(part_.rows.begin), next_depth, goes_on ? part_.gemm.steps[0] : 0);
      // Any sooner, and the next block would only crowd this one.
      const bool is_near_end = part_.rows.end - rows.end < 12 * kRows;
      for (int64_t top = rows.begin; top < rows.end; top += kRows) {
        run_rows({top, std::min(top + kRows, rows.end)}, columns, depth, packed_a_ + (top - row) * kRowStep, next_a,
                 is_near_end ? next_b : next_a);
      }
    }
  }

  void run_rows(Range rows, Range columns, Range depth, const float* a, Prefetcher& sooner, Prefetcher& later) const {
    const int64_t stride = part_.gemm.c_stride;
    Panels panels{a,
                  packed_b_,
                  depth.size(),
                  part_.c + rows.begin * stride + columns.begin,
                  stride,
                  rows.size(),
                  0,
                  part_.gemm.accumulate || depth.begin > part_.depth.begin};
    const bool finishes = depth.end == part_.depth.end && !part_.chain.empty();
    for (int64_t column = columns.begin; column < columns.end; column += kColumns) {
      panels.columns = std::min(kColumns, columns.end - column);
      if (finishes)
        prefetch_operands({part_.c, rows.begin * stride + column, rows.size(), stride, column, panels.columns},
                          part_.chain, part_.operands);
      panels.wanted = panels.c + (depth.size() < 128 && rows.end < part_.rows.end ? kRows * stride : 0);
      const PanelKernel kernel = a_.depth_is_inner ? kernel_for<false>(panels.rows, panels.columns)
                                                   : kernel_for<true>(panels.rows, panels.columns);
      kernel(panels, sooner.is_done() ? later : sooner);
      panels.b += padded_depth(depth.size()) * kColumns;
      panels.c += kColumns;
    }
    if (finishes) {
      apply_chain_to({part_.c, rows.begin * stride + columns.begin, rows.size(), stride, columns.begin, columns.size()},
                     part_.chain, part_.operands);
    }
  }

  const GemmPart& part_;
  Operand a_;
  Operand b_;
  /// Of the blocks that are packed.
  int64_t height_;
  int64_t depth_;
  int64_t width_;
  float* packed_a_ = nullptr;
  float* packed_b_ = nullptr;
};

}  // namespace

void multiply_in_blocks(const GemmPart& part) { BlockedProduct(part).run(); }

}  // namespace soybean::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace soybean {

HWY_EXPORT(multiply_in_blocks);

void multiply_part(const GemmPart& part) { SOYBEAN_DISPATCH(multiply_in_blocks)(part); }

}  // namespace soybean
#endif
