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
  ModelGraphs in_precision(ElementType precision) const { return {model_, recipe_, mode_, precision}; }

  ElementType precision() const { return precision_; }
  const Recipe& recipe() const { return recipe_; }
  Mode planned_mode() const { return mode_; }
  /// The samples of the largest micro-batch.
  int64_t most_samples() const { return divide_up(recipe_.batch, recipe_.microbatches); }
  /// That of the largest micro-batch, as the last of its step. It has every parameter.
  const Network& planned() const { return *planned_; }

  /// The passes of a step, in order. Outside training it may have any number of samples.
  std::vector<Microbatch> passes(Mode mode, int64_t samples) const;
  /// It lasts as long as this does.
  const Network& network(const Microbatch& pass) const;
  /// One that the caller may change.
  Network build(const Microbatch& pass) const { return build_network(model_, recipe_, pass, precision_); }

  /// That of the step that plans are made for, or of a shorter one.
  Workload workload() const { return workload(recipe_.batch); }
  Workload workload(int64_t samples) const;

 private:
  ModelDefinition model_;
  Recipe recipe_;
  Mode mode_;
  ElementType precision_;
  mutable std::map<Microbatch, Network> networks_;
  const Network* planned_ = nullptr;
};

}  // namespace soybean
