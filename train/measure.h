#pragma once

#include "tiling/plan/topology.h"
#include "train/devices.h"

namespace soybean {

// Each times the product's own kernels and transfers, with every worker busy at once as in training.

Processor measure_processor(const Devices& devices);

/// One link for each cut.
std::vector<Link> measure_links(const Devices& devices);

}  // namespace soybean
