#pragma once

#include <memory>
#include <optional>
#include <string>

#include "ops/attention/attention_tile.h"
#include "ops/kernels/cudnn_graph.h"

namespace soybean {

/// How a tile is put to cuDNN's attention. cuDNN itself does only the causal mask and a window. Padding and segments
/// are a bias that we write, and dropout a mask that we write, so that it is the same under every plan. Those take
/// memory, so cuDNN may be called for a few samples at a time.
struct CudnnAttention {
  AttentionTile tile;
  /// The samples of each call, which divide the tile's.
  int64_t samples = 1;
  /// The tile's query number i sees the keys after i - left_bound, up to and with i + right_bound.
  std::optional<int64_t> left_bound;
  std::optional<int64_t> right_bound;
  /// The bias has no rows, one for all the queries of a sample, or one for each.
  int64_t bias_rows = 0;
  /// Why cuDNN cannot be used for the tile; empty if it may be tried.
  std::string obstacle;

  CudnnAttention(const AttentionTile& shape, ElementType type, const CudnnTarget& target);

  /// The distance between the rows of the bias and of dropout's mask, which keeps each one aligned.
  int64_t row_stride() const { return round_up(tile.keys, 8); }
  int64_t bias_elements() const { return samples * bias_rows * row_stride(); }
  int64_t dropout_elements() const {
    return tile.settings.dropout > 0 ? samples * tile.heads() * tile.queries.size() * row_stride() : 0;
  }

  /// Makes a kernel for the tile of `call`, which runs one call's graph:
  ///
  ///     q, k, v, [bias], [dropout's mask] -> o, lse
  ///     q, k, v, o, do, lse, [bias], [dropout's mask] -> dq, dk, dv
  std::unique_ptr<Kernel> around(std::shared_ptr<Kernel> call) const;
};

/// The operands on which cuDNN's kernel is held against our own.
TrialTile attention_trial(const AttentionTile& shape, const Tile& tile);

/// The graph of one call; only in a build with cudnn-frontend.
std::unique_ptr<CudnnGraph> attention_graph(const CudnnAttention& attention, const CudnnTarget& target);

}  // namespace soybean
