#pragma once

#include <memory>

#include "engine/core/function_ref.h"
#include "ops/attention/attention_tile.h"

namespace soybean {

// Attention by cudnn-frontend; only in a build with its headers.

/// Whether cuDNN's attention is for this tile: bfloat16 on Ampere or later, with heads of a multiple of 8 up to 128
/// elements. Its dropout would not have our masks, and its padding can only be on the right, so it takes neither.
bool suits_cudnn(const AttentionTile& tile, ElementType type, int compute_capability);

/// Throws RunError if cudnn-frontend refuses the description of such a tile. It needs no GPU.
void check_attention_graph(const AttentionTile& tile, int compute_capability);

/// cuDNN's kernel where that suits, and proves right and faster on this GPU; otherwise the plain one.
std::unique_ptr<Kernel> fastest_attention(const AttentionTile& shape, const Tile& tile,
                                          FunctionRef<std::unique_ptr<Kernel>()> plain, CudaContext& context);

}  // namespace soybean
