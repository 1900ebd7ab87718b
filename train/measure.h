#pragma once

#include <vector>

#include "tiling/plan/topology.h"
#include "train/devices.h"

namespace soybean {

// Each times the product's own kernels and transfers, with every worker busy at once as in training. A timing goes on
// for about `seconds`. All ranks call them at once, and get the same result.

/// With a product's rate in float32 and in each of `precisions`. Workers get the same figures unless one is slower by a
/// quarter in each of three rounds, or in five of six, since a busy machine drifts by that much.
std::vector<Processor> measure_processors(const Devices& devices, const std::vector<Precision>& precisions,
                                          double seconds);
/// The mean of each of their figures.
Processor mean_of(const std::vector<Processor>& processors);
/// That of one of the devices' cuts.
Link measure_link(const Devices& devices, int cut, double seconds);

}  // namespace soybean
