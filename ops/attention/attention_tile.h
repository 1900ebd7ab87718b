#pragma once

#include <memory>

#include "engine/graph/kernel.h"
#include "ops/attention/attention.h"
#include "ops/attention/attention_body.h"
#include "ops/kernels/loops.h"

namespace soybean {

/// What a kernel of attention, or of its gradient, computes from which operands:
///
///     q, k, v, [mask], [segments], [bias], [sinks] -> o, lse
///     q, k, v, o, do, lse, [mask], [segments], [bias] -> dq, dk, dv, [dbias]
///
/// lse[n, heads, t] is float32: for each query, the logarithm of the sum of its scores' exponentials, or 0 if it sees
/// no key.
struct AttentionKind {
  /// With every field filled in.
  ops::AttentionSettings settings;
  bool is_gradient = false;
  bool has_mask = false;
  bool has_segments = false;
  bool has_bias = false;
  bool has_sinks = false;
  bool trains_bias = false;
  /// Whether q, k and v are one operand [n, t, 3, c], as one product leaves them; and whether their gradients are.
  bool qkv_is_one = false;
  bool gradients_are_one = false;

  /// The first inputs and outputs have the tile's element type.
  int typed_inputs() const { return (qkv_is_one ? 1 : 3) + (is_gradient ? 2 : 0); }
  int typed_outputs() const { return is_gradient && !gradients_are_one ? 3 : 1; }
};

/// One device's part of attention, or of its gradient.
struct AttentionTile : AttentionKind {
  /// An operand [samples, positions, heads, width], whose positions lie `stride` elements apart.
  struct Tokens {
    ElementPointer first;
    int64_t positions = 0;
    int64_t stride = 0;

    ElementPointer at(int64_t sample, int64_t position = 0) const {
      return first + (sample * positions + position) * stride;
    }
  };

  /// Those that the kernel lacks are null.
  struct Named {
    Tokens q, k, v, o, dy, dq, dk, dv;
    float* lse = nullptr;
    const float* mask = nullptr;
    const float* segments = nullptr;
    const float* bias = nullptr;
    float* dbias = nullptr;
  };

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

  AttentionTile(const AttentionKind& kind, const Tile& tile);

  int64_t heads() const { return groups.size() * repeats; }
  /// The distance between positions in an operand like q, or like k, which may be a third of one.
  int64_t query_stride(bool is_one) const { return heads() * width * (is_one ? 3 : 1); }
  int64_t key_stride(bool is_one) const { return groups.size() * width * (is_one ? 3 : 1); }
  Named name(const Operands& operands, ElementType type) const;

  /// How many positions before and after its own a query may see.
  int64_t behind() const { return settings.window > 0 ? std::min(settings.window - 1, all_queries) : all_queries; }
  int64_t ahead() const {
    return settings.causal ? 0 : settings.window > 0 ? std::min(settings.window - 1, keys) : keys;
  }
  /// The keys within those distances of some positions; at least one.
  Range keys_near(Range positions) const;

  /// The rows of scores for some samples and heads of the tile, and some positions of the whole row.
  ScoreRows rows(int64_t first_sample, Range some_heads, Range positions, int64_t first_key) const;
  /// How such rows are read, given the distance between the samples' labels.
  ScoreBlock scores(const ScoreRows& rows, int64_t label_step) const;
  WeightDraws draws() const;

  /// The most workspace that our own kernels take on a GPU.
  int64_t workspace_on_gpu(ElementType type) const;
};

/// The op of a kernel of attention.
class AttentionOp : public Op {
 public:
  virtual const AttentionKind& kind() const = 0;
};

// Our own kernels: for each block of queries, products with a softmax between them.

/// In float32. It leaves out the keys that no query of a block sees.
std::unique_ptr<Kernel> attention_on_cpu(const AttentionTile& tile);
/// Each launch serves all heads of as many samples as the workspace holds, and the products have the tile's `type`.
/// Only in a build with CUDA.
std::unique_ptr<Kernel> attention_by_products(const AttentionTile& tile, ElementType type, CudaContext& context);

/// cuDNN's kernel where that suits, and proves right and faster on this GPU; otherwise our own. It logs which. Only in
/// a build with CUDA.
std::unique_ptr<Kernel> attention_on_gpu(const AttentionTile& shape, const Tile& tile, CudaContext& context);

/// How many queries our own kernel takes at once on a GPU.
inline constexpr int64_t kMostQueriesOnGpu = 256;

/// What attention's kernels on a GPU take for scores or masks, if the workspace has as much. More would gain nothing.
inline constexpr int64_t kAttentionWorkspaceBytes = int64_t{512} << 20U;

}  // namespace soybean
