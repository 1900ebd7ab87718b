#include "train/checkpoint_parts.h"

#include <fstream>
#include <optional>
#include <random>

#include "engine/core/file.h"
#include "engine/core/text.h"
#include "train/ranks.h"

namespace soybean {
namespace {

constexpr size_t kIdDigits = 16;

/// The text of a safetensors file's header, which takes far less time to search than to parse.
std::string header_text(const std::filesystem::path& path) {
  const MappedFile file = map_file(path, "a checkpoint");
  uint64_t length = 0;
  if (file.bytes < sizeof length) return "";
  file.text().copy(reinterpret_cast<char*>(&length), sizeof length);
  return length > file.bytes ? "" : std::string(file.text().substr(sizeof length, length));
}

void require_replaceable(const std::filesystem::path& main) {
  if (std::error_code ignored; !exists(main, ignored)) return;
  if (header_text(main).find(fmt::format(R"("format_version":"{}")", kPartsVersion)) != std::string::npos) return;
  throw InputError("{} exists and is no checkpoint that step.save wrote, so it was left alone; give another folder",
                   main.string());
}

bool is_number(std::string_view text) { return !text.empty() && text.find_first_not_of("0123456789") == text.npos; }

/// The id in a part's name, or nothing for any other name.
std::optional<std::string> id_in(const std::filesystem::path& main, std::string_view name) {
  const auto take = [&](std::string_view start) {
    return name.starts_with(start) && (name.remove_prefix(start.size()), true);
  };
  if (!take(main.stem().string() + "-")) return std::nullopt;
  const std::string id(name.substr(0, name.find_first_not_of("0123456789abcdef")));
  const std::string extension = main.extension();
  if (id.size() != kIdDigits || !take(id + "-rank") || !name.ends_with(extension)) return std::nullopt;
  return is_number(name.substr(0, name.size() - extension.size())) ? std::optional(id) : std::nullopt;
}

}  // namespace

std::filesystem::path part_path(const std::filesystem::path& main, const std::string& id, int rank) {
  return main.parent_path() / fmt::format("{}-{}-rank{}{}", main.stem().string(), id, rank, main.extension().string());
}

bool is_part_of(const std::filesystem::path& main, const std::string& name) { return id_in(main, name).has_value(); }

std::string begin_parts(const std::filesystem::path& main, Job& job) {
  constexpr std::string_view kActivity = "beginning a checkpoint";
  const std::filesystem::path folder = main.parent_path();
  std::random_device noise;
  std::string id = job.all_gather(fmt::format("{:08x}{:08x}", noise(), noise()), kActivity).front();
  // Each rank makes the folder, since NFS may remember that it was missing.
  on_every_rank(
      job,
      [&] {
        std::error_code error;
        create_directories(folder, error);
        if (error) throw InputError("cannot make the folder {}: {}", folder.string(), error.message());
        check_can_write(main);
        if (job.leads()) require_replaceable(main);
      },
      kActivity);
  if (job.size() == 1) return id;

  const std::filesystem::path probe = part_path(main, id, 0);
  on_leader(
      job,
      [&] {
        if (!std::ofstream(probe)) throw InputError("cannot write in {}: {}", folder.string(), last_system_error());
      },
      kActivity);
  std::error_code ignored;
  const std::vector<std::string> missed = job.all_gather(exists(probe, ignored) ? "" : folder.string(), kActivity);
  if (job.leads()) remove(probe, ignored);
  for (int rank = 1; rank < job.size(); ++rank) {
    if (missed[rank].empty()) continue;
    throw InputError(
        "the ranks share no folder: {} does not see in {} the file that {} has just made. Each rank writes its own "
        "part of a checkpoint, so give a folder that all can reach, as on NFS. Or call step.sync() on every rank, and "
        "save the state_dict()s on one.",
        job.name(rank), missed[rank], job.name(0));
  }
  return id;
}

void remove_unused_parts(const std::filesystem::path& main, const std::string& kept_id) {
  std::string header;
  try {
    if (exists(main)) header = header_text(main);
    for (const auto& entry : std::filesystem::directory_iterator(main.parent_path())) {
      // An AtomicFile is written as NAME.PID.partial.
      const std::filesystem::path name = entry.path().filename();
      const bool is_partial = name.extension() == ".partial" && name.stem().has_extension() &&
                              is_number(name.stem().extension().string().substr(1));
      const std::string meant = is_partial ? name.stem().stem() : name;
      const std::optional<std::string> id = id_in(main, meant);
      const bool is_unused =
          id ? *id != kept_id && header.find(*id) == std::string::npos : is_partial && meant == main.filename();
      if (std::error_code ignored; is_unused) remove(entry.path(), ignored);
    }
  } catch (const std::runtime_error&) {
    // Without the main file's header, no part is known to be unused.
    return;
  }
}

}  // namespace soybean
