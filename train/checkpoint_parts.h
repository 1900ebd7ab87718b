#pragma once

#include <filesystem>
#include <string>

#include "engine/comm/job.h"

namespace soybean {

// A checkpoint's files (docs/checkpoints.md). Rank 0 writes the main one, which names the other ranks' parts. Those lie
// beside it, under names that no other checkpoint has, so renaming the main file replaces a whole checkpoint at once.

/// The format's version for a checkpoint that is one file of whole tensors, and for one that may have parts.
inline constexpr int kOneFileVersion = 1;
inline constexpr int kPartsVersion = 2;
/// The key in the main file's metadata for the names of the parts.
inline constexpr const char* kPartsKey = "parts";

/// Makes the folder of `main`, and returns an id for a new checkpoint there. Every rank calls it. Throws InputError on
/// all, unless all can write in one and the same folder, and any file at `main` is such a checkpoint.
std::string begin_parts(const std::filesystem::path& main, Job& job);

/// The file of a rank other than 0, such as checkpoint-0123456789abcdef-rank1.safetensors.
std::filesystem::path part_path(const std::filesystem::path& main, const std::string& id, int rank);
bool is_part_of(const std::filesystem::path& main, const std::string& name);

/// Removes what earlier or broken-off checkpoints have left beside `main`, but for the files that it names and those of
/// `kept_id`. It leaves all other files, and any that it cannot remove.
void remove_unused_parts(const std::filesystem::path& main, const std::string& kept_id = "");

}  // namespace soybean
