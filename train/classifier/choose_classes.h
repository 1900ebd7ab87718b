#pragma once

#include "data/open_data.h"
#include "train/classifier/choose_data.h"

namespace soybean {

// Which output of the model stands for which class of the training data. Each throws InputError.

/// The count for --classes auto.
int64_t classes_of(const DataParts& data);

/// Training goes on under the names that the weights have, `stored`. If `strict`, the data may have no others.
void adopt_classes(DataParts& data, const std::vector<std::string>& stored, bool strict);

/// Checks every label against the model's `outputs`, once the names are settled, and adds to the data's warnings.
void check_classes(const DataChoice& choice, DataParts& data, int64_t outputs);

}  // namespace soybean
