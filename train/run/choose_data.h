#pragma once

#include <string_view>

#include "data/open_data.h"
#include "models/model.h"
#include "train/devices.h"

namespace soybean {

inline constexpr std::string_view kSynthetic = "synthetic";

/// A run's data, under the names of the programs' flags.
struct DataChoice {
  std::string data;
  std::optional<std::string> val;
  std::optional<double> val_fraction;
  bool skip_bad_images = false;
  /// The loader's threads; 0 for one on each core.
  int loader_threads = 0;
  /// Whether numbered classes stand in the order of their text, as torchvision has them, for weights without names.
  bool text_order = false;
};

DataRequest choose_data_request(const DataChoice& choice, const Devices& devices, const Model& model);

/// The data in --data, --val and --val-fraction, the same on every rank. The training part is null for synthetic data,
/// which can only be made once the classes are known. Throws InputError.
DataParts choose_data(const DataChoice& choice, const DataRequest& request);

/// Logs what was skipped or looked wrong.
void report_data(const DataParts& data);

/// Endless random samples, or fields, that suit the model.
std::unique_ptr<Dataset> synthetic_data_for(const Model& model, uint64_t seed);

/// A language model for rows as long as the data's, with a mask if they need one. Any other stays as it is.
Model fitted_to_rows(const Model& model, const DataParts& data);

}  // namespace soybean
