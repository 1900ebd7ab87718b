#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/comm/job.h"

namespace soybean {

/// The flags of every command, as typed. A flag means the same in each command that takes it.
struct Options {  // NOLINT(clang-analyzer-optin.performance.Padding): there is one, and it is ordered for reading
  /// The ranks that run the command together.
  std::shared_ptr<Job> job = std::make_shared<Job>();

  std::string model;
  std::optional<int64_t> batch;
  std::optional<int64_t> epochs;
  std::optional<std::string> lr;
  std::vector<std::string> overrides;
  std::vector<std::string> freeze;
  std::optional<std::string> classes;
  std::optional<std::string> weights;

  std::optional<std::string> devices;
  int threads = 0;
  std::optional<std::string> precision;
  bool deterministic = false;
  int64_t timeout = 300;

  std::string strategy = "auto";
  std::vector<std::string> strategies = {"auto", "data"};
  std::string objective = "time";
  std::optional<std::string> topology;
  std::optional<std::string> memory_limit;
  std::string search = "auto";
  std::optional<std::string> plan;
  std::optional<std::string> save;
  std::optional<int> program;
  std::optional<std::string> html;
  std::string onnx;
  std::optional<std::string> trace;
  bool layers = false;

  std::string data;
  std::optional<std::string> val;
  std::optional<double> val_fraction;
  bool skip_bad_images = false;
  int loader_threads = 0;
  std::optional<std::string> loader;
  std::vector<std::string> images;
  std::optional<int64_t> steps;
  uint64_t seed = 0;
  bool seed_given = false;
  bool no_shuffle = false;

  std::optional<std::string> out;
  bool overwrite = false;
  bool resume = false;
  int64_t checkpoint_every = 0;
  bool json = false;
  bool yaml = false;
};

}  // namespace soybean
