#pragma once

#include <string>
#include <vector>

#include "models/model.h"

namespace soybean {

// Warnings about models that run, and that their users are unlikely to have meant.

/// For a model that is given images: pixels that are scaled twice, or by numbers in the wrong units.
std::vector<std::string> advice_on_pixels(const Model& model);

std::vector<std::string> advice_on_training(const Model& model);

/// For a model that goes on training weights that it has read.
std::vector<std::string> advice_on_fine_tuning(const Model& model);

}  // namespace soybean
