#pragma once

#include <optional>
#include <string_view>

#include "engine/core/fields.h"
#include "models/windows.h"

namespace soybean {

// The keys of a model file's layers that give sizes on an image. Each throws InputError with the file's line.

/// One number, or [h, w].
Pair read_pair(const Fields& fields, std::string_view key, std::optional<Pair> fallback = {});
Sides read_padding(const Fields& fields);
Windows read_windows(const Fields& fields, bool stride_is_kernel);

}  // namespace soybean
