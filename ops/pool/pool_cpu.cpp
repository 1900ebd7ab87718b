#include "engine/core/parallel.h"
#include "engine/core/simd.h"
#include "engine/graph/op.h"
#include "ops/kernels/arrays.h"
#include "ops/pool/pool_tile.h"

namespace soybean {
namespace {

void max_of_window(const PoolTile& tile, const KernelArgs& args, int64_t n, int64_t p, int64_t q) {
  const Range rows = intersect({0, tile.rows.size}, {-tile.rows.input(p, 0), tile.rows.inputs - tile.rows.input(p, 0)});
  const Range columns =
      intersect({0, tile.columns.size}, {-tile.columns.input(q, 0), tile.columns.inputs - tile.columns.input(q, 0)});
  const float* corner =
      args.inputs[0] + tile.x_at(n, tile.rows.input(p, rows.begin), tile.columns.input(q, columns.begin));
  const auto first = static_cast<float>(rows.begin * tile.columns.size + columns.begin);
  const auto width = static_cast<float>(tile.columns.size);
  for_each_lanes(tile.channels,
                 [=, row_step = tile.x_at(0, 1, 0), step = tile.channels, y = args.outputs[0] + tile.y_at(n, p, q),
                  choices = args.outputs[1] + tile.y_at(n, p, q)]<typename T>(int64_t c) {
                   T best;
                   load(best, corner + c);
                   T chosen = T{} + first;
                   T row_choice = chosen;
                   // Stays zero unless there is a NaN, which comparisons would drop.
                   T poison{};
                   for (int64_t r = 0; r < rows.size(); ++r, row_choice += width) {
                     T choice = row_choice;
                     for (int64_t s = 0; s < columns.size(); ++s, choice += 1) {
                       T value;
                       load(value, corner + r * row_step + s * step + c);
                       chosen = value > best ? choice : chosen;
                       best = value > best ? value : best;
                       poison = value != value ? value : poison;  // NOLINT(misc-redundant-expression)
                     }
                   }
                   store(y + c, best + poison);
                   store(choices + c, chosen);
                 });
}

void mean_of_window(const PoolTile& tile, const KernelArgs& args, int64_t n, int64_t p, int64_t q) {
  auto y = array(args.outputs[0] + tile.y_at(n, p, q), tile.channels);
  y.setZero();
  tile.for_each_in_window(n, p, q,
                          [&](float /*choice*/, int64_t at) { y += array(args.inputs[0] + at, tile.channels); });
  y *= tile.mean_weight(p, q);
}

/// Adds what one row of windows gives to the rows `rows` of dx.
void spread_row(PoolKind kind, const PoolTile tile, const KernelArgs& args, int64_t n, int64_t p, Range rows) {
  const Range own = {tile.x_at(n, rows.begin, 0), tile.x_at(n, rows.end, 0)};
  for (int64_t q = 0; q < tile.columns.outputs; ++q) {
    const float* dy = args.inputs[0] + tile.y_at(n, p, q);
    tile.for_each_in_window(n, p, q, [&](float choice, int64_t at) {
      if (at < own.begin || at >= own.end) return;
      float* dx = args.outputs[0] + at;
      if (kind == PoolKind::Average) {
        array(dx, tile.channels) += tile.mean_weight(p, q) * array(dy, tile.channels);
        return;
      }
      const float* chosen = args.inputs[1] + tile.y_at(n, p, q);
      for_each_lanes(tile.channels, [=]<typename T>(int64_t c) {
        T value;
        T pick;
        T sum;
        load(value, dy + c);
        load(pick, chosen + c);
        load(sum, dx + c);
        store(dx + c, sum + (pick == choice ? value : T{}));
      });
    });
  }
}

}  // namespace

std::unique_ptr<Kernel> cpu_pool(PoolKind kind, const PoolTile& tile) {
  return make_kernel([=](const KernelArgs& args) {
    parallel_for_balanced(tile.batch * tile.rows.outputs, tile.x_at(0, tile.rows.size, 0), [&](Range part) {
      with_best_instructions([&, local = tile] {
        for (int64_t row = part.begin; row < part.end; ++row) {
          const int64_t n = row / local.rows.outputs;
          const int64_t p = row % local.rows.outputs;
          for (int64_t q = 0; q < local.columns.outputs; ++q) {
            kind == PoolKind::Max ? max_of_window(local, args, n, p, q) : mean_of_window(local, args, n, p, q);
          }
        }
      });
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
          array(args.outputs[0], Range{tile.x_at(n, cleared, 0), tile.x_at(n, end, 0)}).setZero();
          cleared = end;
        };
        for (int64_t p = 0; p < tile.rows.outputs; ++p) {
          const Range reached = intersect(rows, {tile.rows.input(p, 0), tile.rows.input(p, tile.rows.size)});
          if (reached.empty()) continue;
          clear_to(reached.end);
          with_best_instructions([&] { spread_row(kind, tile, args, n, p, rows); });
        }
        clear_to(rows.end);
      }
    });
  });
}

}  // namespace soybean
