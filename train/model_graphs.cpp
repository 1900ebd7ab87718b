#include "train/model_graphs.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/core/error.h"

namespace soybean {
namespace {

constexpr int64_t kMaxMicrobatches = 1 << 16;

}  // namespace

ModelGraphs::ModelGraphs(ModelDefinition model, Recipe recipe, Mode mode, ElementType precision)
    : model_(std::move(model)), recipe_(std::move(recipe)), mode_(mode), precision_(precision) {
  if (recipe_.batch < 1) throw InputError("the batch must have at least 1 sample, not {}", recipe_.batch);
  if (recipe_.microbatches < 1 || recipe_.microbatches > std::min(recipe_.batch, kMaxMicrobatches)) {
    throw InputError("a batch of {} can run in 1 to {} micro-batches, not {}. Change train.microbatches or --batch.",
                     recipe_.batch, std::min(recipe_.batch, kMaxMicrobatches), recipe_.microbatches);
  }
  if (!std::isfinite(recipe_.clip_norm) || recipe_.clip_norm < 0)
    throw InputError("clip_norm must be a number of at least 0, not {}", recipe_.clip_norm);
  if (!std::isfinite(recipe_.ema) || recipe_.ema < 0 || recipe_.ema >= 1)
    throw InputError("ema must be at least 0 and below 1, not {}", recipe_.ema);
  planned_ = &network({mode, most_samples(), mode == Mode::Training ? recipe_.batch : most_samples()});
}

std::vector<Microbatch> ModelGraphs::passes(Mode mode, int64_t samples) const {
  std::vector<Microbatch> all;
  if (mode != Mode::Training) {
    for (int64_t left = samples; left > 0; left -= most_samples())
      all.push_back({mode, std::min(left, most_samples())});
    return all;
  }
  const int64_t parts = std::min(recipe_.microbatches, samples);
  for (int64_t i = 0; i < parts; ++i)
    all.push_back({mode, Range{0, samples}.part(i, parts).size(), samples, i + 1 == parts});
  return all;
}

const Network& ModelGraphs::network(const Microbatch& pass) const {
  const auto found = networks_.find(pass);
  return found != networks_.end() ? found->second : networks_.emplace(pass, build(pass)).first->second;
}

Workload ModelGraphs::workload(int64_t samples) const {
  std::vector<Workload::Pass> all;
  for (const Microbatch& pass : passes(mode_, samples)) {
    const Graph* graph = network(pass).graph.get();
    if (all.empty() || all.back().graph != graph) all.push_back({graph, 0});
    ++all.back().count;
  }
  return {*planned_->graph, std::move(all)};
}

}  // namespace soybean
