// What the CPU's kernels for bodies (engine/device/body.h) share.

#pragma once

#include <memory>
#include <utility>

#include "engine/core/alignment.h"
#include "engine/core/parallel.h"
#include "engine/core/simd.h"
#include "engine/device/body.h"

namespace soybean {

/// Shares a grid among the calling thread's threads, in blocks that stay in the fastest cache: some whole rows, or a
/// part of one.
void for_each_block(Grid grid, FunctionRef<void(Range rows, Range columns)> visit);

/// A kernel that runs `kernel`, which takes only float32, on a tile of any type. The first `inputs` and `outputs` of
/// its operands have the tile's type, and are converted through the workspace.
std::unique_ptr<Kernel> through_float32(std::unique_ptr<Kernel> kernel, const Tile& tile, size_t inputs,
                                        size_t outputs = 1);

/// Calls `visit(T())` with the type of a body's tile.
template <typename Body, typename Visit>
void with_type_for(ElementType type, Visit visit) {
  if constexpr (requires { Body::kFloat32; }) {
    visit(float());
  } else {
    with_floating_type(type, visit);
  }
}

template <typename Body>
int64_t coefficient_bytes(Grid grid) {
  return round_up(coefficient_count<Body>() * grid.columns * kElementBytes, kAlignment);
}

/// Fills `table`, which is [coefficients, columns].
template <typename T, typename Body>
void tabulate_coefficients(const Body& body, const Operands& operands, Grid grid, float* table) {
  for (int64_t column = 0; column < grid.columns && coefficient_count<Body>() > 0; ++column) {
    Spot<T, 1, coefficient_count<Body>()> at{operands, 0, column};
    set_coefficients(body, at);
    for (int i = 0; i < coefficient_count<Body>(); ++i) table[i * grid.columns + column] = at.coefficients[i][0];
  }
}

/// Calls `visit(spot)` for some columns of a row, in a loop that the compiler vectorises.
template <typename T, typename Body, typename Visit>
void for_each_spot(const Operands& operands, Grid grid, const float* table, int64_t row, Range columns, Visit visit) {
  const auto visit_column = [&]<size_t... I>(int64_t column, std::index_sequence<I...>) {
    visit(Spot<T, 1, sizeof...(I)>{operands,
                                   static_cast<uint32_t>(row),
                                   column,
                                   row * grid.columns + column,
                                   {Pack<1>{table[I * grid.columns + column]}...}});
  };
  vectorised(columns,
             [&](int64_t column) { visit_column(column, std::make_index_sequence<coefficient_count<Body>()>()); });
}

}  // namespace soybean
