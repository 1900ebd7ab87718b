#pragma once

#include <string_view>

#include "apps/device_choice.h"
#include "data/open_data.h"
#include "models/model.h"

namespace soybean {

inline constexpr std::string_view kSynthetic = "synthetic";

DataRequest choose_data_request(const Options& options, const DeviceChoice& devices, const Model& model);

/// The data in --data, --val and --val-fraction, the same on every rank. The training part is null for synthetic data,
/// which can only be made once the classes are known. Throws InputError.
DataParts choose_data(const Options& options, const DataRequest& request);

/// Logs what was skipped or looked wrong.
void report_data(const DataParts& data);

}  // namespace soybean
