#pragma once

#include "data/open_data.h"
#include "train/run/choose_data.h"

namespace soybean {

// Which output of the model stands for which class of the training data. Each throws InputError.

/// The count for --classes auto.
int64_t classes_of(const DataParts& data, const Model& model);

/// The names of the `outputs` of weights that have none, where the data's classes are numbers that can be read as
/// those. Otherwise nothing, and outputs go by the order of the data's names. It adds a warning where that is a guess.
std::vector<std::string> numbered_classes(const DataChoice& choice, DataParts& data, int64_t outputs);

/// Training goes on under the names that the weights have, `stored`. If `strict`, the data may have no others.
void adopt_classes(DataParts& data, const std::vector<std::string>& stored, bool strict);

/// Checks every label or target against the model's outputs.
void check_answers(const Dataset& data, const Model& model);

/// Checks both parts of the data against the model's outputs, once the names are settled. It adds to the data's
/// warnings.
void check_classes(const DataChoice& choice, DataParts& data, const Model& model);

/// The model with each class weighed by samples / (classes * its samples), as scikit-learn has it.
Model with_balanced_weights(Model model, const Dataset& data);

}  // namespace soybean
