#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "models/builder.h"
#include "ops/optimizer/optimizer.h"
#include "train/plan_summary.h"

namespace soybean {

// Everything here throws InputError for bad arguments, and RunError for a step or a write that failed.

/// A serial model: from samples[n, ...] to scores[n, classes]. It is called once for each graph that is needed.
using ModelFunction = std::function<Tensor(Tensor samples, Builder& builder)>;

struct Settings {
  /// Of one sample: [c, h, w] or [features].
  Shape input;
  /// Over all devices together.
  int64_t batch = 32;
  int cpu_workers = 1;
  /// Of each CPU worker; 0 shares the cores equally.
  int threads = 0;
  /// If there are any, these are used in place of CPU workers.
  std::vector<int> gpus = {};
  /// As the programs' --strategy and --topology.
  std::string strategy = "auto";
  std::string topology = {};
  std::variant<Sgd, AdamW> optimizer = {};
  uint64_t seed = 0;
};

/// The plan that a Trainer would run. It allocates no tensors, and the devices need not be present.
PlanSummary plan_model(const ModelFunction& forward, const Settings& settings);

struct StepSummary {
  /// Softmax cross-entropy: the mean over the batch, before the update.
  double loss = 0;
  int64_t bytes_sent = 0;
};

/// A classifier tiled over the devices of one process: a Session (soybean/session.h) with fewer choices.
/// One thread uses it at a time.
class Trainer {
 public:
  Trainer(const ModelFunction& forward, const Settings& settings);
  Trainer(Trainer&& other) noexcept;
  Trainer& operator=(Trainer&& other) noexcept;
  ~Trainer();

  const PlanSummary& plan() const;
  /// Trains on one whole batch: samples[batch, ...input], and a label from 0 for each.
  StepSummary step(const HostTensor& samples, const std::vector<int64_t>& labels, double lr);
  /// scores[n, classes] for any number of samples.
  HostTensor predict(const HostTensor& samples);

  /// A whole parameter, in PyTorch's layout.
  HostTensor get(const std::string& name);
  void set(const std::string& name, const HostTensor& value);
  /// All parameters, as safetensors.
  void save(const std::filesystem::path& path);
  void load(const std::filesystem::path& path);

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace soybean
