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
  /// The cuts of any number of devices on this topology. Throws InputError if it cannot have so many.
  ///
  /// From the fastest link on, each takes the largest divisor of the remaining count that its `parts` allow. The
  /// slowest takes whatever is left, even if that stretches it. Each link's number is then factored into primes, the
  /// largest first. On two sockets of four, 6 devices are 2·3, 7 are one cut of 7, and 16 are 2·2·2·2.
  ///
  /// Shares belong to cuts, so a link between unequal parts stays one cut, and each part gets its own share. Some
  /// speeds fit no shares link by link, as with one slow device of four on two links of two. All the devices then
  /// become one cut, if the fastest link has at most twice the bandwidth of the slowest. Otherwise the slow device
  /// holds up its neighbours. Speed here is a device's `flops`.
  Cuts cuts(int count) const;
  /// What `cuts` cost here. From the last cut backwards, each crosses the fastest link that still has room for its
  /// sides. The devices in one part of a link share its bandwidth. Neighbouring cuts that cost the same form a tier.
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
