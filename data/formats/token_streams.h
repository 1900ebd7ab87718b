#pragma once

#include <filesystem>

#include "data/formats/array.h"

namespace soybean {

// Files that hold one long sequence. Each function throws InputError.

/// The vocabulary of a model that reads text as bytes.
inline constexpr int64_t kByteVocabulary = 256;

/// The tokens of a .bin file. With llm.c's header they have the width that it states. Without, they have 16 bits, or 32
/// if the vocabulary needs them.
StoredArray read_raw_tokens(const std::filesystem::path& path, int64_t vocabulary);

/// The bytes of UTF-8 text, which only a model of bytes can take.
StoredArray read_text_bytes(const std::filesystem::path& path, int64_t vocabulary);

}  // namespace soybean
