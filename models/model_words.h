#pragma once

#include <string>
#include <vector>

#include "models/model.h"

namespace soybean {

/// A line for the input and for each layer, which says what it computes, however the file spells that. Checkpoints
/// store these, so they must not change.
std::vector<std::string> model_in_words(const Model& model);

}  // namespace soybean
