#pragma once

#include "apps/device_choice.h"
#include "tiling/plan/topology.h"

namespace soybean {

// Each times the product's own kernels and transfers, with every worker busy at once as in training.

Processor measure_processor(const DeviceChoice& devices);

/// One link for each cut.
std::vector<Link> measure_links(const DeviceChoice& devices);

}  // namespace soybean
