#pragma once

#include <memory>

#include "engine/graph/kernel.h"
#include "ops/attention/attention.h"
#include "ops/kernels/loops.h"

namespace soybean {

/// One device's part of attention, or of its gradient:
///
///     q, k, v, [mask] -> o, lse
///     q, k, v, o, do, lse, [mask] -> dq, dk, dv
///
/// lse[n, heads, t] is float32: for each query, the logarithm of the sum of its scores' exponentials.
struct AttentionTile {
  ops::AttentionSettings settings;
  bool is_gradient = false;
  bool has_mask = false;
  Range samples;
  Range queries;
  /// The heads of the keys.
  Range groups;
  int64_t all_queries = 0;
  int64_t keys = 0;
  /// The elements of one head.
  int64_t width = 0;
  /// The heads of the queries in each group.
  int64_t repeats = 0;

  /// `given` has every field filled in.
  AttentionTile(const ops::AttentionSettings& given, const Tile& tile, bool gradient)
      : settings(given),
        is_gradient(gradient),
        has_mask(tile.inputs.size() == (gradient ? 7 : 4)),
        samples(tile.inputs[0][0]),
        queries(tile.inputs[0][1]),
        all_queries(tile.input_shapes[0][1]),
        keys(tile.inputs[1].size(1)),
        width(tile.input_shapes[0][2] / given.heads),
        repeats(given.heads / given.kv_heads) {
    groups = {tile.inputs[1][2].begin / width, tile.inputs[1][2].end / width};
  }

  int64_t heads() const { return groups.size() * repeats; }
};

/// Our own kernel, in float32: for each block of queries, products with a softmax between them.
std::unique_ptr<Kernel> attention_by_blocks(const AttentionTile& tile, Loops loops);

}  // namespace soybean
