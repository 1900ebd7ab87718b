#include "train/model_graphs.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "engine/core/error.h"
#include "ops/kernels/form.h"
#include "ops/kernels/reduction.h"

namespace soybean {
namespace {

constexpr int64_t kMaxMicrobatches = 1 << 16;

bool is_as_training(Mode mode) { return mode == Mode::Training || mode == Mode::Preview; }

/// Whether a node is linear in the totals that it reads, as a loss's division by a count of tokens is. Its mean over
/// the micro-batches is then its value for the whole batch.
bool is_linear_in(const std::vector<bool>& is_total, const Node& node) {
  if (node.outputs.size() != 1) return false;
  if (node.signature.outputs().front().alias) return true;
  const auto* formed = dynamic_cast<const FormedOp*>(node.op.get());
  using enum Form::Kind;
  const Form::Kind kind = formed != nullptr ? formed->form().kind : Other;
  if (kind == Multiply) return is_total[node.inputs[0]] != is_total[node.inputs[1]];
  if (kind == Divide) return !is_total[node.inputs[1]];
  return std::set{Add, Subtract, Scale, Reshape, Sum, Stack, Concat, Slice}.contains(kind);
}

/// Whether each sample goes through the forward pass by itself, along the first dimension of every value, up to means
/// in which the loss and the results are linear.
bool keeps_samples_apart(const Network& network, int64_t samples) {
  if (network.needs_whole_batch) return false;
  const Graph& graph = *network.graph;
  const auto batches = [&](int id) { return std::ranges::count(graph.tensor(id).roles, IndexRole::Batch); };
  std::vector<bool> is_total(graph.tensors().size());
  for (const Node& node : graph.nodes()) {
    if (node.backward) break;
    if (node.parameter >= 0) return false;
    if (std::ranges::any_of(node.inputs, [&](int id) { return is_total[id]; })) {
      if (!is_linear_in(is_total, node) || std::ranges::any_of(node.inputs, batches)) return false;
      is_total[node.outputs.front()] = true;
    }
    if (std::ranges::none_of(node.inputs, batches)) continue;
    const IndexSpace& indices = graph.groups()[node.group].indices;
    std::set<int> of_samples;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const std::vector<IndexRole>& roles = graph.tensor(node.inputs[i]).roles;
      for (size_t dim = 0; dim < roles.size(); ++dim) {
        if (roles[dim] == IndexRole::Batch) of_samples.insert(node.binding.inputs[i].dims[dim].index);
      }
    }
    if (of_samples.size() > 1 || !indices[*of_samples.begin()].splittable()) return false;
    for (const int output : node.outputs) {
      const TensorInfo& info = graph.tensor(output);
      const bool is_mean = (network.loss && output == graph.results()[*network.loss]) ||
                           dynamic_cast<const TotalOp*>(node.op.get()) != nullptr;
      is_total[output] = info.shape.empty();
      if (is_total[output] ? !is_mean : batches(output) != 1 || !info.is_batched() || info.shape[0] != samples)
        return false;
    }
  }
  return true;
}

}  // namespace

ModelGraphs::ModelGraphs(ModelDefinition model, Recipe recipe, Mode mode, ElementType precision)
    : model_(std::move(model)),
      recipe_(std::move(recipe)),
      mode_(mode),
      precision_(precision),
      microbatches_(recipe_.microbatches) {
  if (recipe_.batch < 1) throw InputError("the batch must have at least 1 sample, not {}", recipe_.batch);
  if (recipe_.microbatches < 1 || recipe_.microbatches > std::min(recipe_.batch, kMaxMicrobatches)) {
    throw InputError("a batch of {} can run in 1 to {} micro-batches, not {}. Change train.microbatches or --batch.",
                     recipe_.batch, std::min(recipe_.batch, kMaxMicrobatches), recipe_.microbatches);
  }
  if (!std::isfinite(recipe_.clip_norm) || recipe_.clip_norm < 0)
    throw InputError("clip_norm must be a number of at least 0, not {}", recipe_.clip_norm);
  if (!std::isfinite(recipe_.ema) || recipe_.ema < 0 || recipe_.ema >= 1)
    throw InputError("ema must be at least 0 and below 1, not {}", recipe_.ema);
  planned_ = &planned_in(microbatches_);
}

ModelGraphs ModelGraphs::in_precision(ElementType precision) const {
  ModelGraphs other(model_, recipe_, mode_, precision);
  other.last_batch_ = last_batch_;
  other.planned_ = &other.planned_in(other.microbatches_ = microbatches_);
  return other;
}

void ModelGraphs::follow(const Plan& plan) {
  microbatches_ = plan.microbatches > 0 ? plan.microbatches : recipe_.microbatches;
  planned_ = &planned_in(microbatches_);
}

const Network& ModelGraphs::planned_in(int64_t microbatches) const {
  const int64_t samples = divide_up(recipe_.batch, microbatches);
  return network({mode_, samples, mode_ == Mode::Training ? recipe_.batch : samples});
}

StepInParts ModelGraphs::in_parts() const {
  if (mode_ != Mode::Training || !keeps_samples_apart(*planned_, most_samples())) return {};
  try {
    // A model may be written for one size of batch, or have other ops for another.
    const Graph& smallest = *planned_in(std::min(recipe_.batch, kMaxMicrobatches)).graph;
    const auto is_same = [](const Group& a, const Group& b) { return a.op == b.op && a.layer == b.layer; };
    if (!std::ranges::equal(smallest.groups(), planned_->graph->groups(), is_same)) return {};
  } catch (const InputError&) {
    return {};
  }
  return [this](int64_t microbatches) { return workload_in(recipe_.batch, std::min(microbatches, kMaxMicrobatches)); };
}

StepInParts ModelGraphs::last_step() const {
  if (last_batch_ == 0) return {};
  return [this](int64_t microbatches) { return workload_in(last_batch_, microbatches); };
}

std::vector<Microbatch> ModelGraphs::passes_in(Mode mode, int64_t samples, int64_t microbatches) const {
  std::vector<Microbatch> all;
  if (!is_as_training(mode)) {
    const int64_t most = divide_up(recipe_.batch, microbatches);
    for (int64_t left = samples; left > 0; left -= most) all.push_back({mode, std::min(left, most)});
    return all;
  }
  const int64_t parts = std::min(microbatches, samples);
  for (int64_t i = 0; i < parts; ++i)
    all.push_back({mode, Range{0, samples}.part(i, parts).size(), samples, i + 1 == parts});
  return all;
}

std::vector<Microbatch> ModelGraphs::passes(Mode mode, int64_t samples, int variant) const {
  std::vector<Microbatch> all = passes_in(mode, samples, microbatches_);
  for (Microbatch& pass : all) pass.variant = variant;
  const bool is_as_asked = is_as_training(mode) && microbatches_ == recipe_.microbatches;
  if (variant == 0 || all.size() == 1 || is_as_asked) return all;
  const Microbatch whole{mode, samples, samples, true, variant};
  if (keeps_samples_apart(network(whole), samples)) return all;
  if (mode == Mode::Training)
    throw InputError("the samples of this step meet, so it cannot have the plan's micro-batches");
  return {whole};
}

bool ModelGraphs::can_take_singly(const Microbatch& pass) const {
  if (is_as_training(pass.mode) || pass.samples == 1 || !keeps_samples_apart(network(pass), pass.samples)) return false;
  try {
    // A model may be written for one size of batch.
    network({.mode = pass.mode, .samples = 1, .variant = pass.variant});
  } catch (const InputError&) {
    return false;
  }
  return true;
}

void ModelGraphs::forget(int variant) {
  std::erase_if(networks_, [&](const auto& entry) { return entry.first.variant == variant; });
}

const Network& ModelGraphs::network(const Microbatch& pass) const {
  const auto found = networks_.find(pass);
  return found != networks_.end() ? found->second : networks_.emplace(pass, build(pass)).first->second;
}

Workload ModelGraphs::workload_in(int64_t samples, int64_t microbatches) const {
  std::vector<Workload::Pass> all;
  for (const Microbatch& pass : passes_in(mode_, samples, microbatches)) {
    const Graph* graph = network(pass).graph.get();
    if (all.empty() || all.back().graph != graph) all.push_back({graph, 0});
    ++all.back().count;
  }
  return {*planned_in(microbatches).graph, std::move(all)};
}

}  // namespace soybean
