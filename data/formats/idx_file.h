#pragma once

#include <filesystem>
#include <optional>

#include "data/formats/array.h"

namespace soybean {

bool is_named_as_idx(const std::filesystem::path& path);

/// The rank of an IDX file, gzipped or not; nothing for any other file.
std::optional<int> idx_rank(const std::filesystem::path& path);

/// Throws InputError if the file is truncated, damaged or too large for memory.
StoredArray read_idx(const std::filesystem::path& path);

}  // namespace soybean
