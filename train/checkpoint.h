#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "data/safetensors.h"
#include "engine/graph/graph.h"
#include "engine/runtime/executor.h"
#include "models/network.h"
#include "train/checkpoint_tensors.h"
#include "train/state_writer.h"

namespace soybean {

/// What makes a run the same run, beside the values of its tensors. Every random number, the learning rate and the
/// place in the data follow from the seed and the step.
struct RunIdentity {
  /// A line for the input and for each layer.
  std::vector<std::string> model;
  int64_t batch = 0;
  /// Of the training part, as `data_in_words` gives it.
  std::string data;
  std::vector<std::string> classes;
  uint64_t seed = 0;
  bool shuffle = true;
  /// The shape of every parameter and optimizer state, by name.
  std::map<std::string, Shape> shapes = {};
  /// More metadata, which need not be the same.
  Metadata notes = {};
};

/// Those shapes, for a graph that updates its parameters.
std::map<std::string, Shape> persistent_shapes(const Graph& graph);

/// Writes all parameters and optimizer state, whole, after `step` steps in all of `microbatches` passes.
/// Every rank calls it, and the leader writes. Throws RunError on each, and
/// leaves any file at `path` as it was, if the system refuses or a value is not finite. The model's `constants` may be
/// infinite, as a mask is.
void save_checkpoint(const std::filesystem::path& path, const RunIdentity& run, int64_t step, int64_t microbatches,
                     Executor& executor, const std::set<std::string>& constants = {});

/// A checkpoint on disk.
class Checkpoint {
 public:
  class Damaged : public InputError {
   public:
    using InputError::InputError;
  };

  /// Opens the file and any parts, and reads all for their checksums. Several `readers` of one checkpoint share that
  /// work. Throws Damaged, or InputError for a later format.
  explicit Checkpoint(const std::filesystem::path& path, int reader = 0, int readers = 1);

  int64_t step() const { return step_; }
  int64_t microbatches() const { return microbatches_; }
  /// Without its shapes.
  const RunIdentity& run() const { return run_; }
  /// Throws InputError, naming the difference, unless `run` continues this one. `model` stands for the stored lines.
  void require_same_run(const RunIdentity& run, const std::vector<std::string>& model) const;
  /// Throws InputError unless it has the graph's parameters and optimizer state. The model's constants need not be
  /// there.
  void require_tensors(const Network& network) const;
  bool has(const std::string& name, const Shape& shape) const;
  const CheckpointTensors& tensors() const { return tensors_; }

 private:
  SafetensorsFile file_;
  CheckpointTensors tensors_;
  RunIdentity run_;
  int64_t step_ = 0;
  int64_t microbatches_ = 0;
};

}  // namespace soybean
