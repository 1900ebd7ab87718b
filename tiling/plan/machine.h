#pragma once

#include <string>
#include <vector>

#include "tiling/plan/cuts.h"
#include "tiling/plan/processor.h"

namespace soybean {

/// What crossing one cut costs.
struct Crossing {
  /// Bytes per second that each device can send while all do.
  double bandwidth = 1;
  double latency = 0;
  /// The devices that share the link.
  int sharers = 1;

  bool operator==(const Crossing&) const = default;
};

/// A device's place among machines that are not alike.
struct Socket {
  int host = 0;
  /// To the other devices of its machine, and to the rest.
  Crossing inside;
  Crossing outside;

  bool operator==(const Socket&) const = default;
};

/// A topology as a plan with certain cuts sees it.
struct Machine {
  /// The devices' processor, or the fastest where they differ.
  Processor processor;
  /// One crossing per cut: that of the slowest pair of devices which it parts.
  std::vector<Crossing> crossings;
  /// Whether transfers run beside kernels without taking time from them.
  bool overlap = true;
  /// One processor per device, or none if they are equal.
  std::vector<Processor> each = {};
  /// One per device, or none if each cut has one kind of link.
  std::vector<Socket> sockets = {};

  bool operator==(const Machine&) const = default;

  const Processor& of(int device) const { return each.empty() ? processor : each[device]; }
  const Crossing& between(const Cuts& cuts, int a, int b) const;
  /// The seconds of a transfer that would take `sending` at its link's full bandwidth.
  double transfer_seconds(double latency, double sending) const;
  /// The machine that the devices `device_ids` make for a plan that cuts them by `cuts`. `offered` are this machine's
  /// own cuts.
  Machine among(const Cuts& offered, const std::vector<int>& device_ids, const Cuts& cuts) const;
  /// As `among`, for all the devices.
  Machine recut(const Cuts& offered, const Cuts& cuts) const;

  Alike alike() const {
    Alike same(crossings.size());
    for (size_t cut = 1; cut < same.size(); ++cut) same[cut] = crossings[cut] == crossings[cut - 1];
    return same;
  }
};

const Processor& fastest_of(const std::vector<Processor>& processors);

/// Every figure that a time depends on, in full.
std::string to_string(const Machine& machine);

}  // namespace soybean
