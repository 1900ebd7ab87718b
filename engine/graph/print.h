#pragma once

#include <string>

#include "engine/graph/graph.h"

namespace soybean {

/// A graph for people: its inputs and parameters, and then each node on a line, in the order in which they run.
std::string to_string(const Graph& graph);

}  // namespace soybean
