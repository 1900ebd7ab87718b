#include "models/builder.h"

#include <utility>

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "models/network.h"
#include "ops/broadcast/broadcast.h"
#include "ops/cast/cast.h"
#include "ops/reduce/reduce.h"
#include "ops/scale/scale.h"

namespace soybean {
namespace {

std::string name_in_layer(const Builder::State& state, const std::string& name) {
  return state.layer.empty() ? name : state.layer + "." + name;
}

void claim_name(Builder::State& state, const std::string& name, Tensor tensor) {
  if (!is_plain_text(name))
    throw InputError("the name '{}' must be UTF-8 text without control characters", printable(name));
  if (!state.named.try_emplace(name, tensor).second)
    throw InputError("there is a tensor '{}' already; call layer() with a new name first", name);
}

/// A pattern is for the parameters that it matches, and those of the layers that it matches.
void match_patterns(Builder::State& state, const std::string& name, Tensor parameter) {
  for (size_t group = 0; group < state.groups.size(); ++group) {
    for (const std::string& pattern : state.groups[group].match) {
      if (!matches_pattern(pattern, name) && !matches_pattern(pattern, state.layer)) continue;
      state.matched.insert(pattern);
      size_t& first = state.group_of.try_emplace(parameter.id(), group).first->second;
      first = std::min(first, group);
    }
  }
  for (const std::string& pattern : state.frozen) {
    if (!matches_pattern(pattern, name) && !matches_pattern(pattern, state.layer)) continue;
    state.matched.insert(pattern);
    state.frozen_ids.insert(parameter.id());
  }
}

/// Whether it may lie in a parameter's memory, which the step's update changes before the host reads it.
bool is_view_of_parameter(const Graph& graph, int tensor) {
  while (graph.tensor(tensor).kind == TensorKind::Value) {
    const Node& node = graph.producer(tensor);
    // Two permutations may cancel.
    if (node.op->name() != "permute" && !node.signature.outputs().front().alias) return false;
    tensor = node.inputs.front();
  }
  return graph.tensor(tensor).kind == TensorKind::Parameter;
}

/// Returns its place among the graph's results.
int add_result(Graph& graph, const std::string& what, Tensor value) {
  if (!value || &value.graph() != &graph || graph.tensor(value.id()).kind != TensorKind::Value) {
    throw InputError("the model computes nothing for {}: it must be the output of an op", what);
  }
  if (is_view_of_parameter(graph, value.id())) value = scale(value, 1);
  graph.add_result(is_floating(value.type()) ? value : cast(value, ElementType::Float32));
  return static_cast<int>(graph.results().size()) - 1;
}

}  // namespace

bool Builder::training() const { return state_.pass.mode == Mode::Training || state_.pass.mode == Mode::Preview; }
bool Builder::predicting() const { return state_.pass.mode == Mode::Prediction; }

Tensor Builder::input(const std::string& name, const Shape& sample, const InputOptions& options) {
  if (options.roles.size() > sample.size()) {
    throw InputError("the input '{}' has {} roles for samples of shape {}", name, options.roles.size(),
                     to_string(sample));
  }
  TensorType type{sample, options.type, options.order, options.roles};
  type.shape.insert(type.shape.begin(), state_.pass.samples);
  type.roles.insert(type.roles.begin(), IndexRole::Batch);
  const Tensor tensor = state_.network.graph->input(name, std::move(type));
  claim_name(state_, name, tensor);
  return tensor;
}

int Builder::variant() const { return state_.pass.variant; }

int64_t Builder::samples() const { return state_.pass.samples; }

Tensor Builder::whole_input(const std::string& name, const Shape& shape, ElementType type,
                            std::shared_ptr<const HostTensor> value) {
  const Tensor tensor = state_.network.graph->input(name, TensorType{shape, type, StorageOrder::RowMajor});
  claim_name(state_, name, tensor);
  if (value) state_.fixed_inputs[name] = std::move(value);
  return tensor;
}

bool Builder::adopt(State& draft) {
  if (!draft.network.graph || draft.pass.samples != samples() ||
      draft.network.graph->precision() != state_.network.graph->precision())
    return false;
  SOYBEAN_ASSERT(state_.named.empty() && state_.frozen.empty() && state_.groups.empty());
  draft.pass = state_.pass;
  state_ = std::move(draft);
  return true;
}

void Builder::split_step(Halves halves) { state_.network.halves = std::move(halves); }

void Builder::keep_batch_whole() { state_.network.needs_whole_batch = true; }

void Builder::layer(const std::string& name) { state_.network.graph->begin_layer(state_.layer = name); }

void Builder::pin(const std::vector<std::string>& words, const std::string& origin) {
  if (!words.empty())
    state_.network.pins.push_back({state_.layer, words, origin.empty() ? "layer '" + state_.layer + "'" : origin});
}

Tensor Builder::parameter(const std::string& name, const Shape& shape, double deviation, double mean) {
  return declare({name_in_layer(state_, name), shape, deviation, mean});
}

Tensor Builder::statistic(const std::string& name, const Shape& shape, double value) {
  return declare({name_in_layer(state_, name), shape, 0, value, false});
}

Tensor Builder::declare(Parameter parameter) {
  const std::vector<float>* elements = parameter.value ? &parameter.value->values : parameter.elements.get();
  if ((parameter.value && parameter.value->shape != parameter.shape) ||
      (elements != nullptr && std::ssize(*elements) != volume(parameter.shape))) {
    throw InputError("the value of '{}' must have shape {}", parameter.name, to_string(parameter.shape));
  }
  parameter.learned = parameter.learned && !parameter.is_constant;
  parameter.layer = state_.layer;
  const auto freezes = [&](const std::string& pattern) {
    return matches_pattern(pattern, parameter.name) || matches_pattern(pattern, state_.layer);
  };
  if (parameter.learned && std::ranges::any_of(state_.frozen, freezes)) parameter.stored = state_.frozen_type;
  const Tensor tensor =
      state_.network.graph->parameter(parameter.name, parameter.shape, parameter.learned, parameter.stored);
  claim_name(state_, parameter.name, tensor);
  match_patterns(state_, parameter.name, tensor);
  state_.network.parameters.push_back(std::move(parameter));
  return tensor;
}

Tensor Builder::constant(const Shape& shape, double value) {
  return state_.network.graph->constant(shape, static_cast<float>(value));
}

Tensor Builder::find(const std::string& name) const {
  const auto found = state_.named.find(name);
  const bool is_parameter =
      found != state_.named.end() && state_.network.graph->tensor(found->second.id()).kind == TensorKind::Parameter;
  return is_parameter ? found->second : Tensor();
}

Tensor Builder::tie(const std::string& name, const std::string& other) {
  const std::string alias = name_in_layer(state_, name);
  Network& network = state_.network;
  try {
    const auto place = &network.parameter(other) - network.parameters.data();
    claim_name(state_, alias, find(other));
    network.parameters[place].aliases.push_back(alias);
  } catch (const InputError& error) {
    throw InputError("cannot tie '{}': {}", alias, error.what());
  }
  match_patterns(state_, alias, find(other));
  return find(other);
}

void Builder::counter(const std::string& name) { state_.network.counters.push_back(name); }

bool Builder::is_frozen(Tensor parameter) const { return state_.frozen_ids.contains(parameter.id()); }

void Builder::loss(Tensor value) {
  if (state_.network.loss) throw InputError("the model has a loss already; add() the two, and give their sum");
  if (value && !value.shape().empty())
    throw InputError("the loss must be a scalar, but has shape {}; take its mean()", to_string(value.shape()));
  state_.network.loss = add_result(*state_.network.graph, "the loss", value);
}

void Builder::loss(Tensor losses, Tensor labels) {
  Graph& graph = *state_.network.graph;
  if (!losses || !labels || &labels.graph() != &graph || graph.tensor(labels.id()).kind != TensorKind::Input ||
      labels.type() != ElementType::Int32 || labels.shape() != losses.shape())
    throw InputError("a loss over labels needs an int32 input of them, in the shape of their losses");
  state_.network.counted_labels = {graph.tensor(labels.id()).name, labels.shape()};
  loss(mean(ops::times(losses, input(kLabelWeightsInput, Shape(labels.shape().size() - 1, 1)))));
}

void Builder::find_patterns() { state_.finds_patterns = true; }

void Builder::leave_unread(const std::vector<std::string>& patterns) {
  std::ranges::copy(patterns, std::back_inserter(state_.network.unread_weights));
}

void Builder::result(const std::string& name, Tensor value) {
  result(name, value, value && value.graph().tensor(value.id()).is_batched());
}

void Builder::result(const std::string& name, Tensor value, bool has_samples) {
  if (state_.network.results.contains(name)) throw InputError("the model has a result '{}' already", name);
  state_.network.results[name] = {add_result(*state_.network.graph, "its result '" + name + "'", value), has_samples};
}

}  // namespace soybean
