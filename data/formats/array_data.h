#pragma once

#include <memory>
#include <optional>

#include "data/formats/array.h"
#include "data/open_data.h"

namespace soybean {

/// Samples `x` with their labels or targets `y`, which a request for no answers does not read. Bytes are pixels, and go
/// through the model's preprocessing. Any other numbers are fed as they are. Throws InputError.
std::unique_ptr<Dataset> make_array_data(const StoredArray& x, const std::optional<StoredArray>& y,
                                         const DataRequest& request, const std::string& source);

/// The labels or targets `y` of the samples `x`.
Answers read_answers(const StoredArray& y, const StoredArray& x, const DataRequest& request);

}  // namespace soybean
