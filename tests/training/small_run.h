#pragma once

#include <string>
#include <vector>

#include "data/dataset.h"
#include "tiling/search/planner.h"
#include "train/run/choose_model.h"
#include "train/run/evaluation.h"
#include "train/run/loop.h"

namespace soybean {

/// Some steps of training, and what they changed.
struct SmallRun {
  std::vector<double> losses;
  /// Empty without a norm limit.
  std::vector<double> grad_norms;
  NamedTensors updates;
  Evaluation evaluation;
};

/// `auto` and, on more than one worker, every baseline and `randoms` random plans.
std::vector<Strategy> strategies_to_try(int workers, int randoms);

/// With any micro-batches that the strategy adds.
Plan plan_freely(const ModelGraphs& graphs, int workers, Strategy strategy);

/// For a runner that needs just one.
BackendFactory only(std::unique_ptr<Backend> backend);

/// As `soybean verify` does.
Verification verify_model(const Model& model, const Plan& plan, std::unique_ptr<Backend> backend,
                          StartingWeights weights, uint64_t seed, ElementType precision = ElementType::Float32);

/// Runs on poisoned memory. It checks that each step sends exactly the bytes that the plan predicts for its batch,
/// and that all copies of each parameter end with the same bits.
SmallRun train_five_steps(const Model& model, const Plan& plan, std::unique_ptr<Backend> backend, const Dataset& data,
                          const StartingWeights& weights, bool shuffle, ElementType precision = ElementType::Float32);

/// What a script in tests/fixtures recorded of PyTorch.
SmallRun recorded_run(const std::filesystem::path& folder, const char* first_weights = "initial.safetensors");

/// Losses within 1e-4, those of any evaluation too, and every norm and update within 1e-3.
void check_same_run(const SmallRun& tested, const SmallRun& reference);

/// Small models that between them use every op, with dropout on.
struct SmallModel {
  Model model;
  Network network;
  std::unique_ptr<Dataset> data;
  StartingWeights weights;

  SmallModel(const std::string& yaml, int64_t samples);
  SmallRun run(const Plan& plan, std::unique_ptr<Backend> backend) const;
  /// On one CPU worker.
  SmallRun reference() const;
};

std::vector<SmallModel> small_models();

}  // namespace soybean
