#pragma once

#include "tiling/plan/topology.h"
#include "train/devices.h"

namespace soybean {

// Each times the product's own kernels and transfers, with every worker busy at once as in training.

std::vector<Processor> measure_processors(const Devices& devices);

/// The worst of each of their figures.
Processor slowest_of(const std::vector<Processor>& processors);

/// One link for each cut.
std::vector<Link> measure_links(const Devices& devices);

}  // namespace soybean
