#pragma once

#include "models/network.h"

namespace soybean {

/// Replaces the builder's graph, which has no gradients yet, by one with attention, norms and the other patterns in
/// place of the general ops that spell them, with pairs of views joined, and without the ops that no result needs.
void rewrite_graph(Builder::State& state);

}  // namespace soybean
