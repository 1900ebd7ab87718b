#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "models/recipe.h"

namespace soybean {

// Each field means what the programs' flag of its name does, and messages name it as that flag.

struct DeviceSettings {
  /// Those of each rank: "cpu:N", "cuda" or "cuda:0,1,2". By default, all GPUs, or else the CPU.
  std::optional<std::string> devices = {};
  /// Of each CPU worker; 0 shares the cores equally.
  int threads = 0;
  /// "fp32", "tf32" or "bf16".
  std::optional<std::string> precision = {};
  bool deterministic = false;
  /// Seconds that a GPU or a rank may wait for its peers.
  int64_t timeout = 300;
  bool no_fast_paths = false;
  /// By GPU, the bytes that the process will yet want there for other work, as PyTorch does. It has no flag.
  std::map<int, int64_t> reserved_bytes = {};
};

struct PlanSettings {
  std::string strategy = "auto";
  std::optional<std::string> topology = {};
  std::string objective = "time";
  std::string search = "auto";
  /// As in "512MiB".
  std::optional<std::string> memory_limit = {};
  /// A saved plan's file.
  std::optional<std::string> plan = {};
};

struct SessionSettings {
  Recipe recipe = {};
  DeviceSettings devices = {};
  PlanSettings planning = {};
  /// For initial weights and dropout.
  uint64_t seed = 0;
};

}  // namespace soybean
