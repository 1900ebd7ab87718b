#include "models/network.h"

#include <algorithm>
#include <utility>

#include "engine/core/error.h"
#include "engine/core/random.h"
#include "engine/graph/autograd.h"
#include "models/rewrite/rewrite.h"
#include "ops/broadcast/broadcast.h"
#include "ops/optimizer/gradients.h"

namespace soybean {
namespace {

void require_matches(const Builder::State& state, const char* key, const std::vector<std::string>& patterns) {
  for (const std::string& pattern : patterns) {
    if (state.matched.contains(pattern)) continue;
    std::vector<std::string> names;
    for (const Parameter& parameter : state.network.parameters) names.push_back(parameter.name);
    throw InputError("{}: '{}' matches no parameter; {}", key, pattern, suggest(pattern, names));
  }
}

/// Those that are learned and not frozen.
Tensors trained_parameters(const Builder::State& state) {
  const Network& network = state.network;
  require_matches(state, "--freeze or train.freeze", state.frozen);
  for (const OptimizerGroup& group : state.groups) require_matches(state, "train.optimizer.groups", group.match);
  Tensors trained;
  for (const int id : network.graph->tensors_of(TensorKind::Parameter)) {
    if (network.graph->tensor(id).learned && !state.frozen_ids.contains(id)) trained.emplace_back(*network.graph, id);
  }
  if (!trained.empty()) return trained;
  throw InputError("the model has nothing to train: {}",
                   network.parameters.empty() ? "add a conv or linear layer" : "every parameter is frozen");
}

void update_collected(const Builder::Halves& halves, Tensor parameter, Tensor sum, int settings) {
  if (!halves.updated.contains(parameter.graph().tensor(parameter.id()).name)) return;
  if (halves.moments == 2) return update(AdamW(), parameter, sum, {.settings = settings});
  update(Sgd{.momentum = static_cast<double>(halves.moments)}, parameter, sum, {.settings = settings});
}

void add_training(Builder::State& state, const Recipe& recipe) {
  Network& network = state.network;
  Graph& graph = *network.graph;
  const Microbatch& pass = state.pass;
  if (!network.loss) throw InputError("the model has no loss; give one to the builder's loss()");
  std::map<int, int> settings;
  for (const Parameter& parameter : network.parameters)
    settings[state.named.at(parameter.name).id()] = parameter.settings;
  const auto apply_update = [&](Tensor parameter, Tensor gradient, Tensor factor) {
    const auto found = state.group_of.find(parameter.id());
    const OptimizerGroup group = found != state.group_of.end() ? recipe.groups[found->second] : OptimizerGroup();
    const auto add = [&](auto optimizer) {
      optimizer.weight_decay = group.weight_decay.value_or(optimizer.weight_decay);
      update(optimizer, parameter, gradient, {factor, group.lr_scale, recipe.ema, settings.at(parameter.id())});
    };
    std::visit(add, recipe.optimizer);
  };

  std::set<int> reached;
  std::vector<std::pair<Tensor, Tensor>> waiting;
  Tensors squares;
  const auto on_gradient = [&](Tensor parameter, Tensor gradient) {
    reached.insert(parameter.id());
    if (pass.samples < pass.batch) gradient = accumulate(parameter, gradient);
    if (!pass.is_last) return;
    if (network.halves) {
      const int place = settings.at(parameter.id());
      const Tensor sum = collect(parameter, gradient, place);
      squares.push_back(squared_norm(parameter, sum));
      return update_collected(*network.halves, parameter, sum, place);
    }
    // With no norm to wait for, the update comes at once, and may be fused with the op that makes the gradient.
    if (recipe.clip_norm == 0) return apply_update(parameter, gradient, {});
    waiting.emplace_back(parameter, gradient);
    squares.push_back(squared_norm(parameter, gradient));
  };
  // The step's loss is the mean over all its samples, so each micro-batch's own counts by its share of them.
  const auto share = static_cast<float>(static_cast<double>(pass.samples) / static_cast<double>(pass.batch));
  backward({graph, graph.results()[*network.loss]}, trained_parameters(state), on_gradient, graph.constant({}, share));
  for (const Parameter& parameter : network.parameters) {
    const Tensor tensor = state.named.at(parameter.name);
    if (!parameter.always_updated || reached.contains(tensor.id())) continue;
    graph.begin_layer(parameter.layer);
    // Nothing is less than itself, not even a NaN.
    on_gradient(tensor, ops::less(tensor, tensor));
  }
  if (reached.empty()) throw InputError("the model has nothing to train: its loss depends on no trained parameter");
  if (squares.empty()) return;

  graph.begin_layer("gradients");
  const Clipping clipping = clip_by_norm(squares, recipe.clip_norm);
  network.grad_norm = static_cast<int>(graph.results().size());
  graph.add_result(clipping.norm);
  for (const auto& [parameter, gradient] : waiting) apply_update(parameter, gradient, clipping.factor);
}

}  // namespace

const Parameter& Network::parameter(const std::string& name) const {
  std::vector<std::string> names;
  for (const Parameter& each : parameters) {
    if (each.name == name || std::ranges::count(each.aliases, name) > 0) return each;
    names.push_back(each.name);
  }
  throw InputError("the model has no parameter '{}'{}", name, names.empty() ? "" : "; " + suggest(name, names));
}

Network build_network(const ModelDefinition& model, const Recipe& recipe, const Microbatch& pass,
                      ElementType precision) {
  Builder::State state{pass, recipe.frozen, {std::make_unique<Graph>(precision)}};
  state.groups = recipe.groups;
  state.frozen_type = recipe.frozen_type;
  Builder builder(state);
  model(builder);
  if (state.finds_patterns) rewrite_graph(state);
  if (pass.mode == Mode::Training) add_training(state, recipe);
  if (state.network.graph->results().empty()) throw InputError("the model gives nothing; call the builder's result()");
  return std::move(state.network);
}

HostTensor initial_value(const Parameter& parameter, uint64_t seed) {
  HostTensor value(parameter.shape);
  if (parameter.deviation > 0) {
    Random(seed)
        .fork("weights")
        .fork(parameter.name)
        .fill_normal(value.values, static_cast<float>(parameter.deviation));
  }
  if (parameter.mean != 0) {
    for (float& element : value.values) element += static_cast<float>(parameter.mean);
  }
  return value;
}

}  // namespace soybean
