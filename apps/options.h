#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "train/run/choose_data.h"
#include "train/run/choose_model.h"
#include "train/run/run_folder.h"
#include "train/settings.h"

namespace soybean {

/// The flags of every command, as typed. A flag means the same in each command that takes it, and most are settings of
/// the library.
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): there is one, and it is ordered for reading
struct Options : ModelChoice, DataChoice, RunChoice, DeviceSettings, PlanSettings {
  /// The ranks that run the command together.
  std::shared_ptr<Job> job = std::make_shared<Job>();

  std::vector<std::string> strategies = {"auto", "data"};
  std::optional<std::string> loader;
  std::vector<std::string> images;

  std::optional<std::string> save;
  std::optional<int> program;
  std::optional<std::string> html;
  std::string onnx;
  std::optional<std::string> safetensors;
  std::string dtype = "fp32";
  std::optional<std::string> shard_size;
  std::optional<std::string> trace;
  bool layers = false;
  bool cards = false;
  bool resident = false;
  bool json = false;
  bool yaml = false;
  bool graph = false;
};

/// Throws InputError on every rank unless all have the same flags for which steps are run, and what those start from.
void agree_on_flags(const Options& options);

}  // namespace soybean
