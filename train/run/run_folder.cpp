#include "train/run/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cctype>
#include <cerrno>
#include <fstream>

#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/random.h"
#include "engine/core/text.h"
#include "models/hugging_face/folder.h"
#include "models/hugging_face/run_output.h"
#include "models/model_words.h"
#include "models/yaml/model_file.h"
#include "tiling/report/plan_file.h"
#include "train/run/run_files.h"

namespace soybean {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfigMark = "# Trained with";
constexpr const char* kHashMark = "# The model, batch and data have the ";

/// It tells a finished run from another, once the checkpoint has been deleted.
std::string hash_comment(const RunIdentity& run) {
  const uint64_t hash = Random::hash(fmt::format("{};{};{}", fmt::join(run.model, ";"), run.batch, run.data));
  return kHashMark + short_hash(hash) + ".";
}

/// Whether the folder is new.
bool make_folder(const fs::path& path) {
  std::error_code error;
  const bool made = fs::create_directories(path, error);
  if (error) throw InputError("cannot make the folder {}: {}. Give another --out.", path.string(), error.message());
  return made;
}

fs::path make_numbered_folder(std::string name) {
  name.resize(std::min<size_t>(name.size(), 64));
  std::replace_if(
      name.begin(), name.end(), [](unsigned char c) { return std::isalnum(c) == 0 && c != '-'; }, '_');
  for (int number = 1;; ++number) {
    fs::path path = fs::path("runs") / fmt::format("{}-{}", name, number);
    if (make_folder(path)) return path;
  }
}

/// The system lifts the lock when its process dies. A missing file, or a file system without locks, gives none.
std::shared_ptr<void> lock(const fs::path& path, int mode) {
  const int descriptor = open(path.c_str(), mode | O_CLOEXEC, 0666);
  if (descriptor < 0) return nullptr;
  std::shared_ptr<void> held(nullptr, [descriptor](void*) { close(descriptor); });
  if (flock(descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return held;
  throw InputError("another run is writing in {}. Give another --out.",
                   (is_directory(path) ? path : path.parent_path()).string());
}

/// The device and inode, or zeros. While a folder is held open, no other gets its own.
std::pair<uint64_t, uint64_t> identity_of(const fs::path& path) {
  struct stat status = {};
  stat(path.c_str(), &status);
  return {status.st_dev, status.st_ino};
}

/// Not even --overwrite replaces a model that no run made.
void refuse_models_folder(const fs::path& folder) {
  if (!exists(folder / kHuggingFaceConfig) || exists(folder / kPlanFile) || exists(folder / kMetricsFile)) return;
  throw InputError("{} has a {} of its own, and is no run's folder. Give another --out.", folder.string(),
                   kHuggingFaceConfig);
}

/// Those that a killed run was writing.
void remove_partial_files(const fs::path& folder) {
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    for (const char* file :
         {kWeightsFile, kAverageFile, kBestFile, kCheckpointFile, kPreviousCheckpointFile, kConfigFile, kPlanFile}) {
      if (name.starts_with(file) && name.ends_with(".partial")) fs::remove(entry.path());
    }
  }
}

/// The model's file, for a run that no longer depends on an ONNX file or a Hugging Face folder outside its own.
YamlNode with_own_sources(const Model& model, const RunIdentity& run, const fs::path& folder) {
  YamlNode file = model.file;
  if (model.hugging_face() != nullptr) write_hugging_face_files(model, run.classes, folder);
  if (YamlNode* source = file.find("hugging_face"); source != nullptr && model.hugging_face() != nullptr)
    source->text = ".";
  if (!model.imported) return file;
  const fs::path source = file.find("onnx")->text;
  std::vector<std::string> names = model.imported->data_files;
  names.push_back(source.filename());
  for (const std::string& name : names) {
    if (fs::path(name).is_absolute() || fs::path(name).lexically_normal().string().starts_with("..")) return file;
    copy_whole_file(source.parent_path() / name, folder / kOnnxFolder / name);
  }
  file.find("onnx")->text = kOnnxFolder / source.filename();
  return file;
}

}  // namespace

RunFolder::RunFolder(RunChoice choice, std::string model_file, bool leads)
    : choice_(std::move(choice)), model_file_(std::move(model_file)), leads_(leads), path_(choice_.out.value_or("")) {
  std::error_code ignored;
  if (!choice_.out || !leads_ || !fs::exists(path_, ignored)) return;
  if (!fs::is_directory(path_, ignored)) throw InputError("--out {} is a file; give a folder", *choice_.out);
  lock_and_check();
  if (choice_.resume) open_checkpoint();
}

fs::path RunFolder::weights_path() const { return path_ / kWeightsFile; }

void RunFolder::lock_and_check() {
  // A folder's lock holds on this machine only, where the folder is on NFS. A file's holds on all.
  locks_ = {lock(path_, O_RDONLY), lock(path_ / kMetricsFile, O_RDWR)};
  identity_ = identity_of(path_);
  std::error_code ignored;
  const auto has = [&](const char* file) { return fs::exists(path_ / file, ignored); };
  const bool resumable = has(kCheckpointFile) || has(kPreviousCheckpointFile);
  if (choice_.overwrite || (choice_.resume && resumable)) return;
  if (has(kWeightsFile)) refuse_models_folder(path_);
  if (choice_.resume && has(kWeightsFile)) {
    // A finished run whose checkpoint is gone needs nothing more, if its metrics say that it went far enough.
    logged_ = read_metrics(path_ / kMetricsFile, read_metrics(path_ / kMetricsFile, int64_t{1} << 53).step);
    if (logged_.step > 0) return;
  }
  for (const char* weights : {kWeightsFile, kPreviousWeightsFile, kBestFile}) {
    // Previous weights alone are left by a run that replaced another and has no checkpoint yet.
    if (!has(weights) || (choice_.resume && !has(kWeightsFile))) continue;
    throw InputError("{} holds a finished run's {}. Give another --out, or pass {}--overwrite to replace it.",
                     path_.string(), weights, resumable ? "--resume to train it further or " : "");
  }
  if (resumable)
    throw InputError(
        "{} holds a run's checkpoint. Pass --resume to go on from it or --overwrite to replace it, or give another "
        "--out.",
        path_.string());
  if (!choice_.resume && fs::equivalent(model_file_, path_ / kConfigFile, ignored)) {
    throw InputError("the run would write over its model file, {}. Give another --out, or pass --overwrite.",
                     model_file_);
  }
  if (has(kConfigFile)) check_can_replace(path_ / kConfigFile, kConfigMark, "run's configuration");
  if (has(kPlanFile)) check_can_save_plan(path_ / kPlanFile);
}

void RunFolder::open_checkpoint() {
  const bool has_latest = fs::exists(path_ / kCheckpointFile);
  const bool has_previous = fs::exists(path_ / kPreviousCheckpointFile);
  if (!has_latest && !has_previous) return;
  try {
    checkpoint_.emplace(path_ / (has_latest ? kCheckpointFile : kPreviousCheckpointFile));
  } catch (const Checkpoint::Damaged& error) {
    throw InputError("{}{} {}", error.what(), std::string_view(error.what()).ends_with('.') ? "" : ".",
                     has_latest && has_previous
                         ? fmt::format("Remove it to resume from {}.", kPreviousCheckpointFile)
                         : "Restore it from a copy, or start afresh with --overwrite and without --resume.");
  }
  logged_ = read_metrics(path_ / kMetricsFile, checkpoint_->step());
}

// A checkpoint may describe an ONNX file layer by layer. It is migrated by describing the file that its run was of. If
// that is gone, only the names and shapes of its tensors tell its model from another.
std::vector<std::string> RunFolder::stored_model(const RunIdentity& run) const {
  std::vector<std::string> stored = checkpoint_.value().run().model;
  if (run.model.size() != 2 || !matches_pattern("* ONNX node*", run.model.back()) || stored.size() < 2 ||
      !matches_pattern("* from=input*", stored[1]))
    return stored;
  if (!fs::exists(path_ / kConfigFile)) return {stored.front(), run.model.back()};
  const YamlNode config = open_model_file(path_ / kConfigFile);
  const YamlNode* onnx = config.find("onnx");
  if (onnx == nullptr) return stored;
  return {stored.front(), fs::exists(onnx->text) ? model_in_words(read_model(config)).back() : run.model.back()};
}

void RunFolder::require_same_run(const RunIdentity& run, const Network& network) const {
  if (checkpoint_) {
    checkpoint_->require_same_run(run, stored_model(run));
    return checkpoint_->require_tensors(network);
  }
  if (logged_.step == 0) return;
  std::ifstream config(path_ / kConfigFile);
  for (std::string line; std::getline(config, line) && line.starts_with('#');) {
    if (!line.starts_with(kHashMark) || line == hash_comment(run)) continue;
    throw InputError(
        "{} holds a finished run of another model, batch or data set. Use that run's flags, or give another --out.",
        path_.string());
  }
}

void RunFolder::begin(const Model& model, const RunIdentity& run, const std::string& plan) {
  if (!leads_) return;
  if (locks_.empty()) {
    if (!choice_.out) path_ = make_numbered_folder(model.name);
    make_folder(path_);
    lock_and_check();
    if (choice_.resume && (fs::exists(path_ / kCheckpointFile) || logged_.step > 0))
      throw InputError("another run has just written in {}. Run this again to resume it.", path_.string());
  }
  if (model.hugging_face() != nullptr) refuse_models_folder(path_);
  if (locks_.back().use_count() == 0) locks_.back() = lock(path_ / kMetricsFile, O_RDWR | O_CREAT);
  if (choice_.overwrite && !checkpoint_ && fs::exists(path_ / kPlanFile)) remove_hugging_face_files(model, path_);
  if (fs::exists(path_ / kWeightsFile)) fs::rename(path_ / kWeightsFile, path_ / kPreviousWeightsFile);
  if (!checkpoint_) {
    for (const char* file : {kPreviousCheckpointFile, kCheckpointFile, kAverageFile, kBestFile, kEpochBestFile})
      fs::remove(path_ / file);
  }
  // Its mapping would keep the file's space in use after it is replaced.
  checkpoint_.reset();
  metrics_.emplace(path_ / kMetricsFile, logged_);
  remove_partial_files(path_);
  write_text_file(path_ / kConfigFile, fmt::format("{} --seed {}.\n{}\n{}", kConfigMark, run.seed, hash_comment(run),
                                                   format_yaml(with_own_sources(model, run, path_))));
  write_text_file(path_ / kPlanFile, plan);
}

void RunFolder::require_own_folder() const {
  if (!leads_ || identity_of(path_) == identity_) return;
  throw RunError("cannot write in {}: the run's folder has been removed, moved or replaced, so this run has stopped",
                 path_.string());
}

std::optional<YamlNode> RunFolder::earlier_config() const {
  if (!checkpoint_ || !fs::exists(path_ / kConfigFile)) return std::nullopt;
  return open_yaml(path_ / kConfigFile, {}, "model");
}

void RunFolder::save_best(Session& session, const WeightsOptions& options, bool ends_epoch) {
  require_own_folder();
  if (leads_ && !ends_epoch && fs::exists(path_ / kBestFile) && !fs::exists(path_ / kEpochBestFile))
    fs::rename(path_ / kBestFile, path_ / kEpochBestFile);
  session.save(path_ / kBestFile, options);
}

void RunFolder::restore_epoch_best() {
  if (leads_ && fs::exists(path_ / kEpochBestFile)) fs::rename(path_ / kEpochBestFile, path_ / kBestFile);
}

void RunFolder::save(const RunIdentity& run, Session& session) {
  require_own_folder();
  if (leads_) sync_to_disk(path_ / kMetricsFile);
  if (leads_ && fs::exists(path_ / kCheckpointFile)) {
    // With a second name, the latest is there at every moment. So is the previous one, which a rename replaces at once.
    // A file system without links keeps no previous one.
    const fs::path link = path_ / (std::string(kPreviousCheckpointFile) + ".partial");
    std::error_code failure;
    fs::remove(link);
    fs::create_hard_link(path_ / kCheckpointFile, link, failure);
    if (!failure) fs::rename(link, path_ / kPreviousCheckpointFile);
    // A rename leaves both names if they were already of one file.
    fs::remove(failure ? path_ / kPreviousCheckpointFile : link);
  }
  session.save_checkpoint(path_ / kCheckpointFile, run);
}

std::string RunFolder::way_back(int64_t saved, bool is_proven) const {
  const fs::path latest = path_ / kCheckpointFile;
  const fs::path previous = path_ / kPreviousCheckpointFile;
  if (std::error_code ignored; !leads_ || saved == 0 || !fs::exists(latest, ignored)) return "";
  if (is_proven)
    return fmt::format(" The last sound checkpoint is {}, of step {}; add --resume to go on from it.", latest.string(),
                       saved);
  const std::string doubt = fmt::format(" The checkpoint of step {} has the weights that diverged", saved);
  if (std::error_code ignored; !fs::exists(previous, ignored))
    return doubt + ", and there is no earlier one. Start again with --overwrite.";
  return fmt::format("{}. The last sound one is {}: remove {}, and add --resume.", doubt, previous.string(),
                     latest.string());
}

void RunFolder::finish(Session& session, WeightsOptions options) {
  require_own_folder();
  if (leads_ && fs::exists(path_ / kCheckpointFile)) fs::remove(path_ / kPreviousCheckpointFile);
  // The weights come last, since they say that the run has finished.
  options.averaged = session.graphs().recipe().ema > 0;
  if (options.averaged) session.save(path_ / kAverageFile, options);
  options.averaged = false;
  session.save(weights_path(), options);
  if (leads_) fs::remove(path_ / kPreviousWeightsFile);
}

}  // namespace soybean
