#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tiling/plan/machine.h"

namespace soybean {

/// One level of a machine: `parts` equal parts, each made of the levels after it.
struct Link {
  std::string name;
  int parts = 2;
  /// Bytes per second that one part can send to the others.
  double bandwidth = 1;
  double latency = 0;

  bool operator==(const Link&) const = default;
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
  /// Where machines differ in their size or their link, and so make no tree: each one's link, whose `parts` are its
  /// devices. `links` then has only the network.
  std::vector<Link> hosts = {};

  int devices() const;
  void set_precision(Precision precision);
  /// Null if there is none.
  const Processor* card_without_bf16() const;
  /// The cuts of any number of devices on this topology. Throws InputError if it cannot have so many.
  ///
  /// From the fastest link on, each takes the largest divisor of the remaining count that its `parts` allow. The
  /// slowest takes whatever is left, even if that stretches it. Each link's number is then factored into primes, the
  /// largest first. On two sockets of four, 6 devices are 2·3, 7 are one cut of 7, and 16 are 2·2·2·2.
  ///
  /// Shares belong to cuts, so a link between unequal parts stays one cut, and each part gets its own share. Some
  /// speeds fit no shares link by link, as with one slow device of four on two links of two. All the devices then
  /// become one cut, if the fastest link has at most twice the bandwidth of the slowest. Otherwise the slow device
  /// holds up its neighbours. Speed here is that of a device's products.
  ///
  /// Machines of different sizes are taken as groups of their sizes' common divisor, and the first cuts part those.
  Cuts cuts(int count) const;
  /// What `cuts` cost here. From the last cut backwards, each crosses the fastest link that still has room for its
  /// sides. The devices in one part of a link share its bandwidth. Neighbouring cuts that cost the same form a tier.
  Machine machine(const Cuts& cuts) const;
  /// `outer.parts` sets of `count` of these devices, which are equal, joined by `outer`.
  Topology behind(const Link& outer, int count) const;
};

/// The slowest that any of a machine's devices usually has.
Link usual_link(std::span<const Processor> devices);

/// `hosts` has each machine's link, whose `parts` are its share of `devices`. Only one machine needs no `network`.
Topology join_machines(const std::vector<Processor>& devices, const std::vector<Link>& hosts,
                       const std::optional<Link>& network);

}  // namespace soybean
