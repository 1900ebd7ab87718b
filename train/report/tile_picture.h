#pragma once

#include <string>

#include "tiling/plan/plan.h"

namespace soybean {

/// An SVG picture of how one operand lies on the devices: a rectangle cut as the plan cuts it, with batch and height
/// running down and channels and width across. Each tile is striped in the colours of the devices that hold it. With
/// many devices it shows the first few cuts.
std::string tile_picture(const IndexSpace& space, const Access& access, const Split& split, const Plan& plan);

/// A CSS colour; neighbours get similar ones.
std::string device_colour(int device, int devices);

}  // namespace soybean
