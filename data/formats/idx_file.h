#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "engine/core/shape.h"

namespace soybean {

/// An IDX file of unsigned bytes.
struct IdxFile {
  std::filesystem::path path;
  Shape shape;
  std::vector<uint8_t> bytes;
};

/// The rank of an IDX file of bytes, gzipped or not; nothing for any other file.
std::optional<int> idx_rank(const std::filesystem::path& path);

/// Throws InputError if the file is truncated, damaged or too large for memory.
IdxFile read_idx(const std::filesystem::path& path);

}  // namespace soybean
