#pragma once

#include "tiling/plan/topology.h"
#include "train/devices.h"

namespace soybean {

/// What a run that is given no topology takes its devices to be.
struct FoundTopology {
  Topology topology;
  /// Whether all of it is of the catalogue or measured. Otherwise some is assumed.
  bool is_known = false;
};

/// Present GPUs are looked up by name. If it `measures`, so are any others and the network between machines, for a
/// moment. Where devices run, all ranks call it at once.
FoundTopology find_topology(const Devices& devices, bool measures);

}  // namespace soybean
