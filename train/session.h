#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "models/builder.h"
#include "train/plan_summary.h"
#include "train/results.h"
#include "train/settings.h"

namespace soybean {

class Checkpoint;
class Devices;
class Feed;
class ModelGraphs;
class Runner;
class StartingWeights;
class StateStore;
struct Planning;
struct Rehearsal;
struct RunIdentity;
struct StepKind;
struct WeightsOptions;

/// A step's inputs by name, each with its samples as its first dimension.
using Inputs = std::map<std::string, TensorView>;

/// A model tiled over devices: its topology, plan, programs, parameters and optimizer state.
///
/// Under mpirun or srun, every rank makes a session and the same calls to it, with the same arguments, and each gets
/// the same answers. Only rank 0 writes files and reads checkpoints. One thread uses a session at a time.
///
/// Calls throw InputError for bad arguments and RunError for a write that failed, and the session then goes on working.
/// After a RunError from a step, it can only be destroyed.
class Session {
 public:
  /// Plans the model. The devices' memory is taken by the first call that needs it.
  Session(const ModelDefinition& model, const SessionSettings& settings);
  Session(Session&& other) noexcept;
  Session& operator=(Session&& other) noexcept;
  ~Session();

  int rank() const;
  int ranks() const;
  PlanSummary plan() const;
  /// The training graph, with a line for each op.
  std::string graph() const;
  /// How many steps have been trained, counting those of a checkpoint.
  int64_t steps() const;

  /// Trains on up to one batch. The first step of each size, here and below, prepares programs for it, and moves no
  /// state.
  StepOutput step(const Inputs& inputs, double lr);
  /// The loss and the results for any number of samples, with no update.
  StepOutput evaluate(const Inputs& inputs);
  /// The results alone.
  NamedTensors predict(const Inputs& inputs);
  /// Holds a first step from the present weights against one CPU worker's. It changes nothing.
  Verification verify(const Inputs& inputs, double lr);

  /// A whole parameter, by any of its names, in PyTorch's layout.
  HostTensor get(const std::string& name);
  void set(const std::string& name, const HostTensor& value);
  /// All parameters as safetensors, in float32 or bfloat16, with the names of any classes.
  void save(const std::filesystem::path& path, ElementType type = ElementType::Float32,
            const std::vector<std::string>& classes = {});
  void load(const std::filesystem::path& path);

  /// The same for the average that the recipe's `ema` keeps. Statistics and frozen parameters are as they stand.
  void save_average(const std::filesystem::path& path);
  /// The parameters, the optimizer's state, the step and the seed. The file appears whole or not at all.
  void save_checkpoint(const std::filesystem::path& path);
  /// Goes on from such a file, whatever devices and plan wrote it.
  void resume(const std::filesystem::path& path);

  // The rest is for SoyBean's own fronts. It is not public, and may change.

  /// With `timed`, each instruction is timed.
  Session(ModelGraphs graphs, const Devices& devices, const PlanSettings& settings, uint64_t seed, bool timed = false);
  const Devices& devices() const;
  const ModelGraphs& graphs() const;
  const Planning& planning() const;
  /// The first call checks that all ranks have the same model and plan. The parameters are zero until they are loaded.
  Runner& runner();
  /// Frees the graphs and programs of one of the model's variants, other than 0.
  void forget(int variant);
  /// Plans again, for graphs that share their parameters with the present ones by name. The state, the devices and
  /// their connections stay. After an InputError, nothing has changed.
  void replan(ModelGraphs graphs);
  /// The parameters and optimizer state. It keeps what it is given, and initial weights never replace that.
  StateStore& state();
  void set_steps(int64_t steps);
  void set_seed(uint64_t seed);
  /// Runs a step that the runner has prepared. One that trains is counted, and a preview has the masks of the next.
  StepOutput run(const StepKind& kind, const Feed& feed);
  /// What the next step would do if it were this one. It changes nothing.
  Rehearsal rehearse(const StepKind& kind, const Feed& feed, const std::set<std::string>& checked);

  void load(const StartingWeights& weights);
  void save(const std::filesystem::path& path, const WeightsOptions& options);
  void save_checkpoint(const std::filesystem::path& path, const RunIdentity& run);
  /// Only the leading rank has the checkpoint.
  void restore(const Checkpoint* checkpoint);
  /// Only the leading rank gets a result.
  Verification verify(const StartingWeights& weights, const Feed& feed, int64_t samples, double lr);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace soybean
