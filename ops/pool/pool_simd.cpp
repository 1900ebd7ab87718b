#include "engine/core/parallel.h"
#include "engine/graph/op.h"
#include "ops/pool/pool_tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/pool/pool_simd.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include "ops/kernels/vectors.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace soybean::HWY_NAMESPACE {
namespace {

/// The taps of a window that are not padding.
struct Taps {
  Range rows;
  Range columns;
  /// The offset of the first tap in x.
  int64_t corner;
  int64_t row_step;
  int64_t step;

  /// Takes only the taps that lie in the rows `within` of x.
  HWY_INLINE Taps(const PoolTile& tile, int64_t n, int64_t p, int64_t q, Range within)
      : rows(inside(tile.rows, p, within)),
        columns(inside(tile.columns, q, {0, tile.columns.inputs})),
        corner(tile.x_at(n, tile.rows.input(p, rows.begin), tile.columns.input(q, columns.begin))),
        row_step(tile.x_at(0, 1, 0)),
        step(tile.channels) {}

  static Range inside(const Sliding& axis, int64_t output, Range inputs) {
    return intersect({0, axis.size}, {inputs.begin - axis.input(output, 0), inputs.end - axis.input(output, 0)});
  }

  /// Calls `visit(choice, where in x)` for each tap, in a window that is `width` wide.
  template <typename Visit>
  HWY_INLINE void for_each(int64_t width, const Visit& visit) const {
    for (int64_t r = 0; r < rows.size(); ++r) {
      Vector choice = hn::Set(kFloats, static_cast<float>((rows.begin + r) * width + columns.begin));
      for (int64_t s = 0; s < columns.size(); ++s, choice = hn::Add(choice, hn::Set(kFloats, 1)))
        visit(choice, corner + r * row_step + s * step);
    }
  }
};

HWY_INLINE void max_of_window(const Taps& taps, int64_t width, const float* x, float* y, float* choices) {
  for_each_vector(taps.step, [&](int64_t c, auto count) HWY_ATTR {
    Vector best = hn::Set(kFloats, -INFINITY);
    Vector chosen = hn::Set(kFloats, static_cast<float>(taps.rows.begin * width + taps.columns.begin));
    // Stays zero unless there is a NaN, which comparisons would drop.
    Vector poison = hn::Zero(kFloats);
    taps.for_each(width, [&](Vector choice, int64_t at) HWY_ATTR {
      const Vector value = load_some(x + at + c, count);
      const auto is_better = hn::Gt(value, best);
      chosen = hn::IfThenElse(is_better, choice, chosen);
      best = hn::IfThenElse(is_better, value, best);
      poison = hn::IfThenElse(hn::IsNaN(value), value, poison);
    });
    store_some(hn::Add(best, poison), y + c, count);
    store_some(chosen, choices + c, count);
  });
}

HWY_INLINE void mean_of_window(const Taps& taps, float weight, const float* x, float* y) {
  for_each_vector(taps.step, [&](int64_t c, auto count) HWY_ATTR {
    Vector sum = hn::Zero(kFloats);
    taps.for_each(0, [&](Vector /*choice*/, int64_t at) HWY_ATTR { sum = hn::Add(sum, load_some(x + at + c, count)); });
    store_some(hn::Mul(sum, hn::Set(kFloats, weight)), y + c, count);
  });
}

}  // namespace

void pool_row(PoolKind kind, const PoolTile tile, const Operands& operands, int64_t n, int64_t p) {
  for (int64_t q = 0; q < tile.columns.outputs; ++q) {
    const Taps taps(tile, n, p, q, {0, tile.rows.inputs});
    const int64_t at = tile.y_at(n, p, q);
    if (kind == PoolKind::Max) {
      max_of_window(taps, tile.columns.size, operands.inputs[0], operands.outputs[0] + at, operands.outputs[1] + at);
    } else {
      mean_of_window(taps, tile.mean_weight(p, q), operands.inputs[0], operands.outputs[0] + at);
    }
  }
}

/// Adds what one row of windows gives to the rows `rows` of dx.
void spread_row(PoolKind kind, const PoolTile tile, const Operands& operands, int64_t n, int64_t p, Range rows) {
  for (int64_t q = 0; q < tile.columns.outputs; ++q) {
    const int64_t window = tile.y_at(n, p, q);
    const float* dy = operands.inputs[0] + window;
    Taps(tile, n, p, q, rows).for_each(tile.columns.size, [&](Vector choice, int64_t at) HWY_ATTR {
      const auto add = [&, dx = operands.outputs[0] + at](const auto& term) HWY_ATTR {
        for_each_vector(tile.channels, [&](int64_t c, auto count) HWY_ATTR {
          store_some(hn::Add(load_some(dx + c, count), term(load_some(dy + c, count), c, count)), dx + c, count);
        });
      };
      if (kind == PoolKind::Max) {
        add([&, chosen = operands.inputs[1] + window](Vector value, int64_t c, auto count)
                HWY_ATTR { return hn::IfThenElseZero(hn::Eq(load_some(chosen + c, count), choice), value); });
      } else {
        add([weight = tile.mean_weight(p, q)](Vector value, int64_t /*c*/, auto /*count*/)
                HWY_ATTR { return hn::Mul(value, hn::Set(kFloats, weight)); });
      }
    });
  }
}

}  // namespace soybean::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace soybean {

HWY_EXPORT(pool_row);
HWY_EXPORT(spread_row);

std::unique_ptr<Kernel> cpu_pool(PoolKind kind, const PoolTile& tile) {
  return make_kernel([=](const KernelArgs& args) {
    parallel_for_balanced(tile.batch * tile.rows.outputs, tile.x_at(0, tile.rows.size, 0), [&](Range part) {
      for (int64_t row = part.begin; row < part.end; ++row)
        SOYBEAN_DISPATCH(pool_row)(kind, tile, args, row / tile.rows.outputs, row % tile.rows.outputs);
    });
  });
}

// Windows overlap, so threads share out the rows of dx, and each visits the windows that reach its own.
std::unique_ptr<Kernel> cpu_pool_gradient(PoolKind kind, const PoolTile& tile) {
  return make_kernel([=](const KernelArgs& args) {
    const int64_t height = tile.rows.inputs;
    parallel_for_balanced(tile.batch * height, tile.x_at(0, 1, 0), [&](Range part) {
      for (int64_t n = part.begin / height; n * height < part.end; ++n) {
        const Range rows = intersect({0, height}, {part.begin - n * height, part.end - n * height});
        // Rows are cleared just ahead of the windows, while they are in the cache.
        int64_t cleared = rows.begin;
        const auto clear_to = [&](int64_t end) {
          std::fill(args.outputs[0] + tile.x_at(n, cleared, 0), args.outputs[0] + tile.x_at(n, end, 0), 0.0F);
          cleared = end;
        };
        for (int64_t p = 0; p < tile.rows.outputs; ++p) {
          const Range reached = intersect(rows, {tile.rows.input(p, 0), tile.rows.input(p, tile.rows.size)});
          if (reached.empty()) continue;
          clear_to(reached.end);
          SOYBEAN_DISPATCH(spread_row)(kind, tile, args, n, p, rows);
        }
        clear_to(rows.end);
      }
    });
  });
}

}  // namespace soybean
#endif
