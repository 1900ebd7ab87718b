#pragma once

#include <map>
#include <string>
#include <vector>

#include "tiling/plan/machine.h"

namespace soybean {

inline constexpr int kTopologyFormatVersion = 1;

/// One level of a machine: `parts` equal parts, each made of the levels after it.
struct Link {
  std::string name;
  int parts = 2;
  /// Bytes per second that one part can send to the others.
  double bandwidth = 1;
  double latency = 0;
};

/// Devices, joined by a tree of links.
struct Topology {
  std::string name;
  /// The devices' processor, or the fastest where they differ.
  Processor processor;
  /// The levels of the tree, the slowest first.
  std::vector<Link> links;
  bool overlap = true;
  /// One processor per device, or none if they are equal.
  std::vector<Processor> each = {};

  int devices() const;
  /// How any number of devices are cut here. They fill the fastest links as far as they divide evenly, and the
  /// slowest link takes as many parts as that leaves. A link between unequal parts is one cut, so that each can have
  /// its own share. Throws InputError if the topology cannot have so many.
  Cuts cuts(int count) const;
  Machine machine(const Cuts& cuts) const;
  /// `outer.parts` sets of `count` of these devices, which are equal, joined by `outer`.
  Topology behind(const Link& outer, int count) const;
};

/// The text of each file in configs/topologies, by name.
const std::map<std::string, std::string>& built_in_topologies();

/// A built-in topology or a YAML file. Throws InputError.
Topology read_topology(const std::string& name_or_path);
std::string format_topology(const Topology& topology);

}  // namespace soybean
