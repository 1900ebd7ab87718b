// The products of a linear layer with a small batch, which has little time to read the weights in. Each takes them
// in the order in which they lie, and fetches them while it multiplies. As vectors.h, it is read once for each
// instruction set.

#if defined(SOYBEAN_OPS_KERNELS_GEMM_THIN_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SOYBEAN_OPS_KERNELS_GEMM_THIN_H
#undef SOYBEAN_OPS_KERNELS_GEMM_THIN_H
#else
#define SOYBEAN_OPS_KERNELS_GEMM_THIN_H
#endif

#include "ops/kernels/gemm_panels.h"

HWY_BEFORE_NAMESPACE();
namespace soybean::HWY_NAMESPACE {

/// Multiplies a few rows of A by a B that is never packed. The two swap roles: A's rows lie along the vectors, and each
/// element of B is read where it lies. The sums are thus C's transpose.
class SwappedProduct {
 public:
  explicit SwappedProduct(const GemmPart& part)
      : part_(part),
        height_(round_up(part.rows.size(), kLanes)),
        panel_(even_share(height_, kVectors * kLanes, kLanes)),
        sums_(part.gemm.b_transposed ? space_.a : space_.b),
        own_(part.gemm, part.a, part.b, part.gemm.b_transposed ? space_.b : space_.a) {}

  void run() {
    if (const GemmPart::Addend& addend = part_.addend; addend.gemm != nullptr)
      pack(added_.emplace(*addend.gemm, addend.a, addend.b, space_.a + kChunk * kMostSwappedRows), addend.depth());
    own_.b.depth_is_inner ? run_along_sums() : run_across_sums();
  }

 private:
  /// The registers hold so many of C's columns, each with up to so many vectors.
  static constexpr int64_t kStrip = 6;
  static constexpr int64_t kVectors = kHas32Registers ? 4 : 2;
  static constexpr int64_t kGroup = 48;
  static constexpr int64_t kChunk = 96;
  /// Of a sum in one register, whose rounding error grows with it.
  static constexpr int64_t kLongestSum = 768;

  static_assert((kChunk + kMostAddedDepth) * kMostSwappedRows <= kTransposedRows * kRowStep);

  struct Factors {
    Operand a;
    Operand b;
    /// Some steps of A, as [panels, padded steps, the panel's rows].
    float* packed;

    Factors(const Gemm& gemm, const float* first, const float* second, float* space)
        : a{first, gemm.a_stride, true}, b{second, gemm.b_stride, gemm.b_transposed}, packed(space) {}
  };

  struct Strip {
    const float* b;
    int64_t b_stride;
    const float* a;
    int64_t steps;
    float* sums;
    int64_t sums_stride;
    bool adds;
  };

  /// B's rows are C's columns, and a group of those is finished at a time.
  void run_along_sums() {
    const int64_t most = even_share(part_.depth.size(), packed_b_size() / height_ / kLine * kLine, kLine);
    for (int64_t start = part_.depth.begin; start < part_.depth.end; start += most) {
      const Range depth = within(part_.depth, start, most);
      own_.b.lines(within(part_.columns, part_.columns.begin, 2 * kStrip), depth).finish();
      pack(own_, depth);
      for (int64_t first = part_.columns.begin; first < part_.columns.end; first += kGroup) {
        const Range group = within(part_.columns, first, kGroup);
        for (int64_t column = first; column < group.end; column += kStrip) {
          Prefetcher next = own_.b.lines(within(part_.columns, column + 2 * kStrip, kStrip), depth);
          multiply(own_, within(group, column, kStrip), depth, sums_ + (column - first) * height_, false, next);
          next.finish();
        }
        store(group, start > part_.depth.begin, depth.end == part_.depth.end);
      }
    }
  }

  /// B's rows are steps of the sum, and a chunk of those is added to a block of columns at a time.
  void run_across_sums() {
    const int64_t width = even_share(part_.columns.size(), packed_b_size() / 2 / height_ / kGroup * kGroup, kGroup);
    const auto first_lines = [&](int64_t first) {
      return own_.b.lines(within(part_.columns, first, width), within(part_.depth, part_.depth.begin, kChunk));
    };
    first_lines(part_.columns.begin).finish();
    for (int64_t first = part_.columns.begin; first < part_.columns.end; first += width) {
      const Range block = within(part_.columns, first, width);
      for (int64_t start = part_.depth.begin; start < part_.depth.end; start += kChunk) {
        const Range depth = within(part_.depth, start, kChunk);
        Prefetcher next = depth.end < part_.depth.end ? own_.b.lines(block, within(part_.depth, depth.end, kChunk))
                                                      : first_lines(block.end);
        pack(own_, depth);
        for (int64_t column = first; column < block.end; column += kStrip) {
          multiply(own_, within(block, column, kStrip), depth, sums_ + (column - first) * height_,
                   start > part_.depth.begin, next);
        }
      }
      store(block, false, true);
    }
  }

  static Range within(Range all, int64_t first, int64_t most) { return intersect(all, {first, first + most}); }
  int64_t lanes_from(int64_t row) const { return std::min(panel_, height_ - row); }

  void pack(const Factors& factors, Range depth) const {
    for (int64_t row = 0; row < height_; row += kLanes) {
      const int64_t top = row / panel_ * panel_;
      float* panel = factors.packed + top * padded_steps(depth.size()) + row - top;
      for (int64_t k = 0; k < depth.size(); k += kLanes) {
        transpose_square(factors.a.at(part_.rows.begin + row, depth.begin + k), factors.a.stride,
                         part_.rows.size() - row, depth.size() - k, panel + k * lanes_from(top), lanes_from(top));
      }
    }
  }

  template <bool Along, int Columns, int Vectors>
  static HWY_NOINLINE void multiply_strip(const Strip& strip, Prefetcher& prefetcher) {
    Registers<Registers<Vector, Vectors>, Columns> sums;
#pragma GCC unroll 6
    for (int i = 0; i < Columns; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[i][v] = hn::Zero(kFloats);
    }
    const float* a = strip.a;
    const float* b = strip.b;
    const int64_t stride = strip.b_stride;
    const auto step = [&]() HWY_ATTR {
      Registers<Vector, Vectors> rows;
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) rows[v] = hn::Load(kFloats, a + v * kLanes);
#pragma GCC unroll 6
      for (int i = 0; i < Columns; ++i) {
        const Vector factor = hn::Set(kFloats, b[Along ? i * stride : i]);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) sums[i][v] = hn::MulAdd(factor, rows[v], sums[i][v]);
        keep_in_register(factor);
      }
      a += Vectors * kLanes;
      b += Along ? 1 : stride;
    };
    Prefetcher ahead = prefetcher;
#pragma GCC unroll 1
    for (int64_t left = strip.steps / 2; left > 0; --left) {
      ahead.next();
      step();
      step();
    }
    if (strip.steps % 2 != 0) step();
    prefetcher = ahead;
    const Strip own = strip;
#pragma GCC unroll 6
    for (int i = 0; i < Columns; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        float* sum = own.sums + i * own.sums_stride + v * kLanes;
        hn::Store(own.adds ? hn::Add(sums[i][v], hn::Load(kFloats, sum)) : sums[i][v], kFloats, sum);
      }
    }
  }

  template <bool Along, int Columns>
  static auto strip_kernel(int64_t vectors) {
    constexpr std::array kKernels = {multiply_strip<Along, Columns, 1>, multiply_strip<Along, Columns, 2>,
                                     multiply_strip<Along, Columns, kVectors - 1>,
                                     multiply_strip<Along, Columns, kVectors>};
    return kKernels[vectors - 1];
  }

  void multiply(const Factors& factors, Range columns, Range depth, float* sums, bool adds, Prefetcher& next) const {
    const bool is_whole = columns.size() == kStrip;
    for (int64_t row = 0; row < height_; row += panel_) {
      const int64_t vectors = lanes_from(row) / kLanes;
      const auto kernel = factors.b.depth_is_inner
                              ? (is_whole ? strip_kernel<true, kStrip> : strip_kernel<true, 1>)(vectors)
                              : (is_whole ? strip_kernel<false, kStrip> : strip_kernel<false, 1>)(vectors);
      for (int64_t i = 0; i < (is_whole ? 1 : columns.size()); ++i) {
        for (int64_t k = 0; k < depth.size(); k += kLongestSum) {
          kernel({factors.b.at(columns.begin + i, depth.begin + k), factors.b.stride,
                  factors.packed + row * padded_steps(depth.size()) + k * lanes_from(row),
                  std::min(kLongestSum, depth.size() - k), sums + i * height_ + row, height_, adds || k > 0},
                 next);
        }
      }
    }
  }

  void store(Range columns, bool adds, bool is_last) const {
    Prefetcher none;
    for (int64_t column = columns.begin; column < columns.end && is_last && added_; column += kStrip) {
      multiply(*added_, within(columns, column, kStrip), part_.addend.depth(),
               sums_ + (column - columns.begin) * height_, true, none);
    }
    HWY_ALIGN std::array<float, kLanes * kLanes> square;  // NOLINT(*-member-init)
    const int64_t stride = part_.gemm.c_stride;
    for (int64_t row = 0; row < height_; row += kLanes) {
      const Range rows = within(part_.rows, part_.rows.begin + row, kLanes);
      for (int64_t column = 0; column < columns.size(); column += kLanes) {
        const int64_t count = columns.size() - column;
        transpose_square(sums_ + column * height_ + row, height_, count, kLanes, square.data(), kLanes);
        for (int64_t i = 0; i < rows.size(); ++i) {
          float* c = part_.c + (rows.begin + i) * stride + columns.begin + column;
          const Vector sum = hn::Load(kFloats, square.data() + i * kLanes);
          store_some(adds || part_.gemm.accumulate ? hn::Add(sum, load_some(c, count)) : sum, c, count);
        }
      }
      if (!is_last) continue;
      apply_chain_to({part_.c, rows.begin * stride + columns.begin, rows.size(), stride, columns.begin, columns.size()},
                     part_.chain, part_.operands);
    }
  }

  const GemmPart& part_;
  /// A's rows in whole vectors, and those of them that the registers take at a time.
  int64_t height_;
  int64_t panel_;
  PackingSpace space_;
  /// [columns, height_]
  float* sums_;
  Factors own_;
  std::optional<Factors> added_;
};

/// As `cpu_gemm_by_strips`, for the rows and columns of `part`.
inline void multiply_in_strips(const GemmPart& part, const StripReader& reader) {
  constexpr int64_t kStep = kStripColumns + kLine;
  static_assert(kRows * (kRowStep + kStep) <= kTransposedRows * kRowStep);
  const PackingSpace space;
  const Gemm& gemm = part.gemm;
  float* strip = space.a + kRows * kRowStep;
  for (int64_t first = part.columns.begin; first < part.columns.end; first += kStripColumns) {
    const Range columns = {first, std::min(first + kStripColumns, part.columns.end)};
    pack_b({part.b, gemm.b_stride, gemm.b_transposed}, columns, part.depth, space.b);
    for (int64_t top = part.rows.begin; top < part.rows.end; top += kRows) {
      const Range rows = {top, std::min(top + kRows, part.rows.end)};
      const Operand a = panels_of_a({part.a, gemm.a_stride, false}, rows, part.depth, space.a);
      size_t fetched = 0;
      Prefetcher ahead;
      for (int64_t column = 0; column < columns.size(); column += kColumns) {
        if (ahead.is_done() && fetched < reader.also_reads.size())
          ahead = Operand{reader.also_reads[fetched++], gemm.c_stride, true}.lines(rows, columns).doubled();
        const int64_t count = std::min(kColumns, columns.size() - column);
        kernel_for<true>(rows.size(), count)({a, space.b + column * padded_steps(gemm.k), gemm.k, strip + column, kStep,
                                              rows.size(), count, false, strip + column},
                                             ahead);
      }
      for (int64_t row = rows.begin; row < rows.end; ++row) reader.take(row, columns, strip + (row - top) * kStep);
    }
  }
}

}  // namespace soybean::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
