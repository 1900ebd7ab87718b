#pragma once

#include <filesystem>
#include <limits>

#include "models/weights.h"

namespace soybean {

/// The tensors of a file of a network's weights: PyTorch's names and layouts, with a tied one under each of its names.
std::map<std::string, Shape> stored_shapes(const Network& network);

/// Writes weights into a folder as model.safetensors, or as shards of up to `shard_bytes` with their index, as hubs
/// name them. A larger tensor has a shard to itself. It holds one tensor at a time, and returns the number of shards.
int64_t export_weights(const std::filesystem::path& folder, const Network& network, const StartingWeights& weights,
                       ElementType type, int64_t shard_bytes = std::numeric_limits<int64_t>::max());

}  // namespace soybean
