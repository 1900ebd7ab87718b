#pragma once

#include <map>
#include <vector>

#include "models/network.h"
#include "tiling/plan/workload.h"

namespace soybean {

/// The graphs of one model and recipe, each built when it is first needed.
class ModelGraphs {
 public:
  /// Plans are made for a step of the recipe's batch in `mode`. Throws InputError for a recipe or a model that cannot
  /// run.
  ModelGraphs(ModelDefinition model, Recipe recipe, Mode mode = Mode::Training,
              ElementType precision = ElementType::Float32);

  ModelGraphs(ModelGraphs&&) = default;
  ModelGraphs& operator=(ModelGraphs&&) = default;
  ~ModelGraphs() = default;

  /// The same model, with its products in `precision`.
  ModelGraphs in_precision(ElementType precision) const;

  ElementType precision() const { return precision_; }
  const Recipe& recipe() const { return recipe_; }
  Mode planned_mode() const { return mode_; }
  /// The recipe's, or those of the plan that it follows.
  int64_t microbatches() const { return microbatches_; }
  void follow(const Plan& plan);
  /// The samples of the largest micro-batch.
  int64_t most_samples() const { return divide_up(recipe_.batch, microbatches_); }
  /// That of the largest micro-batch, as the last of its step. It has every parameter.
  const Network& planned() const { return *planned_; }

  /// The passes of a step, in order. Outside training it may have any number of samples. Throws InputError for a
  /// variant whose result the plan's micro-batches would change.
  std::vector<Microbatch> passes(Mode mode, int64_t samples, int variant = 0) const;
  /// Whether a pass of several samples that does not train would give the same, if it took them one at a time.
  bool can_take_singly(const Microbatch& pass) const;
  /// It lasts as long as this does, or until its variant is forgotten.
  const Network& network(const Microbatch& pass) const;
  void forget(int variant);
  /// One that the caller may change.
  Network build(const Microbatch& pass) const { return build_network(model_, recipe_, pass, precision_); }

  /// That of the step that plans are made for, or of a shorter one.
  Workload workload() const { return workload(recipe_.batch); }
  Workload workload(int64_t samples) const { return workload_in(samples, microbatches_); }
  /// That step in the recipe's own micro-batches.
  Workload unplanned_workload() const { return workload_in(recipe_.batch, recipe_.microbatches); }
  /// Empty if more micro-batches would change the run, because samples meet before the loss, as in a batch norm that is
  /// training. This must outlive it, and not move.
  StepInParts in_parts() const;
  /// Says that epochs have so many samples, so that a plan leaves room for their last step, which `last_step` then
  /// gives.
  void expect_epochs_of(int64_t samples) { last_batch_ = samples % recipe_.batch; }
  StepInParts last_step() const;

 private:
  const Network& planned_in(int64_t microbatches) const;
  std::vector<Microbatch> passes_in(Mode mode, int64_t samples, int64_t microbatches) const;
  Workload workload_in(int64_t samples, int64_t microbatches) const;

  ModelDefinition model_;
  Recipe recipe_;
  Mode mode_;
  ElementType precision_;
  int64_t microbatches_;
  int64_t last_batch_ = 0;
  mutable std::map<Microbatch, Network> networks_;
  const Network* planned_ = nullptr;
};

}  // namespace soybean
