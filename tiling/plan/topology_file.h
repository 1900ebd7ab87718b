#pragma once

#include <map>
#include <string>

#include "tiling/plan/topology.h"

namespace soybean {

/// Version 2 added cards by name, a rate for each precision, and `machines`.
inline constexpr int kTopologyFormatVersion = 2;

/// The text of each file in configs/topologies, by name.
const std::map<std::string, std::string>& built_in_topologies();

/// A built-in topology, a card's name or a YAML file. Throws InputError.
Topology read_topology(const std::string& name_or_path);
/// For one whose links are a tree.
std::string format_topology(const Topology& topology);

}  // namespace soybean
