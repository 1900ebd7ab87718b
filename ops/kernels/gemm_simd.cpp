// The CPU's matrix product, after Goto and van de Geijn (2008). A block of B is packed to stay in the second cache, and
// a few rows of A in the first. What will be packed next is fetched between the multiplications.

#include "ops/kernels/chain.h"
#include "ops/kernels/gemm_part.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/kernels/gemm_simd.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include "ops/kernels/gemm_thin.h"
#include "ops/kernels/gemm_widen.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace soybean::HWY_NAMESPACE {
namespace {

template <typename T>
class BlockedProduct {
 public:
  explicit BlockedProduct(const GemmPart& part)
      : part_(part),
        a_{reinterpret_cast<const T*>(part.a), part.gemm.a_stride, !part.gemm.a_transposed},
        b_{reinterpret_cast<const T*>(part.b), part.gemm.b_stride, part.gemm.b_transposed},
        height_(a_.depth_is_inner ? kRows : kTransposedRows),
        streams_(is_thin(part.gemm)),
        depth_(even_share(part.depth.size(), steps_in_block(part.gemm) * kEach, kLine * kEach)),
        added_steps_(steps_in<T>(part.addend.depth().size())),
        width_(even_share(part.columns.size(),
                          packed_b_size() / (streams_ ? 2 : 1) / (depth_ / kEach + padded_steps(added_steps_)) /
                              kGemmColumns * kGemmColumns,
                          kGemmColumns)) {}

  void run() {
    const int64_t deep = divide_up(part_.depth.size(), depth_);
    const int64_t blocks = divide_up(part_.columns.size(), width_) * deep;
    const int64_t unit = round_up(divide_up(kTurnMultiplications, depth_ / kEach * width_), height_);
    const int64_t units = divide_up(part_.rows.size(), unit);
    const auto run = [&](int64_t block, Range rows, bool is_new_block) HWY_ATTR {
      if (is_new_block)
        start_block(columns_from(part_.columns.begin + block / deep * width_),
                    depth_from(part_.depth.begin + block % deep * depth_));
      run_block(rows);
    };
    if (part_.turns == nullptr || part_.rows.size() < kSharedRows) {
      for (int64_t block = 0; block < blocks && !part_.helps; ++block) run(block, part_.rows, true);
    } else if (!part_.helps || (blocks * units - part_.turns->taken()) * unit >= kSharedRows) {
      part_.turns->take(part_.helps, blocks, units, [&](int64_t block, int64_t at, bool is_new_block) HWY_ATTR {
        const int64_t first = part_.rows.begin + at * unit;
        run(block, {first, std::min(first + unit, part_.rows.end)}, is_new_block);
      });
    }
  }

 private:
  static constexpr int64_t kEach = Steps<T>::kElements;
  /// Enough multiplications to hide the cost of taking a turn.
  static constexpr int64_t kTurnMultiplications = 1 << 21;
  /// A helper packs B again, which fewer rows would not repay.
  static constexpr int64_t kSharedRows = 96;

  Range rows_from(int64_t row) const { return {row, std::min(row + height_, part_.rows.end)}; }
  Range columns_from(int64_t column) const { return {column, std::min(column + width_, part_.columns.end)}; }
  Range depth_from(int64_t k) const { return {k, std::min(k + depth_, part_.depth.end)}; }

  bool has_addend(Range depth) const { return added_steps_ > 0 && depth.begin == part_.depth.begin; }
  float* added_b() const { return space_.b + depth_ / kEach * width_; }

  void start_block(Range columns, Range depth) {
    block_ = {columns, depth};
    if (const GemmPart::Addend& addend = part_.addend; has_addend(depth)) {
      pack_b(Stored<T>{reinterpret_cast<const T*>(addend.b), addend.gemm->b_stride, addend.gemm->b_transposed}, columns,
             addend.depth(), added_b());
    }
    const bool widens = part_.gemm.b_stored.has_value();
    widens ? pack_stored_b<T>(part_.gemm, part_.b, columns, depth, space_.b) : pack_b(b_, columns, depth, space_.b);
    const bool is_last = depth.end == part_.depth.end;
    const Range next_depth = depth_from(is_last ? part_.depth.begin : depth.end);
    // After the last block comes the first of any next product.
    const bool goes_on = is_last && columns.end == part_.columns.end && part_.gemm.count > 1;
    const Range next_columns = goes_on   ? columns_from(part_.columns.begin)
                               : is_last ? columns_from(columns.end)
                                         : columns;
    next_b_ = widens ? stored_lines(part_.gemm, part_.b, next_columns, next_depth)
                     : b_.lines(next_columns, next_depth, goes_on ? part_.gemm.steps[1] : 0);
    if (streams_) next_b_ = next_b_.doubled();
    first_of_next_a_ = next_columns.empty()
                           ? Prefetcher()
                           : a_.lines(rows_from(part_.rows.begin), next_depth, goes_on ? part_.gemm.steps[0] : 0);
  }

  void run_block(Range some) {
    const auto [columns, depth] = block_;
    for (int64_t row = some.begin; row < some.end; row += height_) {
      const Range rows = rows_from(row);
      const Operand a = panels_of_a(a_, rows, depth, space_.a);
      Prefetcher next_a = rows.end < part_.rows.end ? a_.lines(rows_from(rows.end), depth) : first_of_next_a_;
      // Any sooner, and the next block would only crowd this one.
      const bool is_near_end = part_.rows.end - rows.end < 12 * kRows;
      for (int64_t top = rows.begin; top < rows.end; top += kRows) {
        run_rows({top, std::min(top + kRows, rows.end)}, columns, depth,
                 {a.data + (top - row) * a.stride, a.stride, a.depth_is_inner}, next_a, is_near_end ? next_b_ : next_a);
      }
    }
  }

  void run_rows(Range rows, Range columns, Range depth, Operand a, Prefetcher& sooner, Prefetcher& later) const {
    const int64_t stride = part_.gemm.c_stride;
    const int64_t steps = steps_in<T>(depth.size());
    Panels panels{a,      space_.b,    steps, nullptr,
                  stride, rows.size(), 0,     part_.gemm.accumulate || depth.begin > part_.depth.begin};
    std::optional<Panels> added;
    if (const GemmPart::Addend& addend = part_.addend; has_addend(depth)) {
      const Stored<T> factor{reinterpret_cast<const T*>(addend.a), addend.gemm->a_stride, true};
      added = {panels_of_a(factor, rows, addend.depth(), space_.a + kRows * kRowStep),
               added_b(),
               added_steps_,
               nullptr,
               stride,
               rows.size(),
               0,
               true};
    }
    const bool is_last = depth.end == part_.depth.end;
    const bool rounds = is_last && part_.rounded != nullptr;
    const bool finishes = is_last && !part_.chain.empty();
    for (int64_t column = columns.begin; column < columns.end; column += kColumns) {
      const int64_t at = rows.begin * stride + column;
      panels.columns = std::min(kColumns, columns.end - column);
      if (finishes)
        prefetch_operands<T>({part_.c, at, rows.size(), stride, column, panels.columns}, part_.chain, part_.operands);
      if (rounds) (added ? *added : panels).rounded = part_.rounded + at;
      if (!rounds || panels.adds || added) {
        panels.c = part_.c + at;
        panels.wanted = panels.c + (steps < 128 && rows.end < part_.rows.end ? kRows * stride : 0);
      }
      const PanelKernel kernel = a_.depth_is_inner ? kernel_for<false, T>(panels.rows, panels.columns)
                                                   : kernel_for<true, T>(panels.rows, panels.columns);
      kernel(panels, sooner.is_done() ? later : sooner);
      panels.b += padded_steps(steps) * kColumns;
      if (!added) continue;
      added->wanted = added->c = panels.c;
      added->columns = panels.columns;
      kernel_for<false, T>(panels.rows, panels.columns)(*added, sooner.is_done() ? later : sooner);
      added->b += padded_steps(added_steps_) * kColumns;
    }
    if (finishes) finish(rows, columns);
  }

  void finish(Range rows, Range columns) const {
    const int64_t stride = part_.gemm.c_stride;
    if constexpr (std::is_same_v<T, float>) {
      apply_chain_to({part_.c, rows.begin * stride + columns.begin, rows.size(), stride, columns.begin, columns.size()},
                     part_.chain, part_.operands);
    } else {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        apply_chain_on_cpu(part_.chain, part_.operands, part_.rounded, part_.gemm.type, {part_.gemm.m, stride},
                           {row, row + 1}, columns);
      }
    }
  }

  const GemmPart& part_;
  Stored<T> a_;
  Stored<T> b_;
  /// The rows of A that are packed at a time. A packed block of B is `depth_` by `width_`.
  int64_t height_;
  bool streams_;
  int64_t depth_;
  /// Those of any addend, which is done along with the first block of the sum, and packed behind it.
  int64_t added_steps_;
  int64_t width_;
  PackingSpace space_;
  /// The columns and depth of B that are packed.
  std::array<Range, 2> block_;
  Prefetcher next_b_;
  Prefetcher first_of_next_a_;
};

}  // namespace

void multiply_in_blocks(const GemmPart& part) {
#if HWY_TARGET <= HWY_AVX3
  if (part.gemm.type == ElementType::BFloat16) return BlockedProduct<BFloat16>(part).run();
#endif
  if (!swaps(part.gemm)) return BlockedProduct<float>(part).run();
  if (!part.helps) SwappedProduct(part).run();
}

int64_t own_target() { return HWY_TARGET; }

}  // namespace soybean::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace soybean {

HWY_EXPORT(multiply_in_blocks);
HWY_EXPORT(multiply_in_strips);
HWY_EXPORT(own_target);

std::string_view dispatched_target() { return hwy::TargetName(SOYBEAN_DISPATCH(own_target)()); }

void multiply_part(const GemmPart& part) { SOYBEAN_DISPATCH(multiply_in_blocks)(part); }

void multiply_part(const GemmPart& part, const StripReader& reader) {
  SOYBEAN_DISPATCH(multiply_in_strips)(part, reader);
}

}  // namespace soybean
#endif
