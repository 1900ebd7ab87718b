#include "models/rewrite/rewrite.h"

#include <algorithm>
#include <map>

#include "engine/core/error.h"
#include "models/rewrite/patterns.h"
#include "models/rewrite/views.h"

namespace soybean {

namespace {

/// Finds the patterns of a builder's graph.
class PatternFinder {
 public:
  explicit PatternFinder(const Builder::State& state) : state_(state), readers_(state.network.graph->tensors().size()) {
    Graph& graph = *state.network.graph;
    for (const Node& node : graph.nodes()) {
      for (const int input : node.inputs) readers_[input].emplace_back(graph, node.outputs.front());
    }
    for (const int result : graph.results()) readers_[result].emplace_back();
  }

  std::optional<Match> match_at(Tensor root) const {
    const FixedValues fixed = [this](Tensor x) { return fixed_value(x); };
    const auto may_reshape = [this](Tensor x) { return parameter_of(x) != nullptr && parameter_of(x)->may_reshape; };
    if (std::optional<Match> parts = match_parts(root, readers_, may_reshape)) return parts;
    const Form form = form_of(root);
    if (form.kind == Form::Kind::Reshape)
      return Match{{input_of(root)},
                   [shape = root.shape()](const Tensors& in) { return folded_reshape(in[0], shape); }};
    if (form.kind == Form::Kind::Permute)
      return Match{{input_of(root)}, [order = form.dims](const Tensors& in) { return folded_permute(in[0], order); }};
    if (std::optional<Match> norm = match_norm(root)) return norm;
    if (std::optional<Match> activation = match_activation(root)) return activation;
    if (std::optional<Match> rotary = match_rotary(root, fixed)) return rotary;
    if (std::optional<Match> head = match_head(root, readers_)) return head;
    if (std::optional<Match> scaled = match_scaled_linear(root, readers_)) return scaled;
    return match_attention(root, fixed);
  }

 private:
  const Parameter* parameter_of(Tensor x) const {
    const TensorInfo& info = x.graph().tensor(x.id());
    return info.kind == TensorKind::Parameter ? &state_.network.parameter(info.name) : nullptr;
  }

  const HostTensor* fixed_value(Tensor x) const {
    if (const Parameter* parameter = parameter_of(x)) return parameter->is_constant ? parameter->value.get() : nullptr;
    const auto input = state_.fixed_inputs.find(x.graph().tensor(x.id()).name);
    return input != state_.fixed_inputs.end() ? input->second.get() : nullptr;
  }

  const Builder::State& state_;
  TensorReaders readers_;
};

/// Copies the nodes that a graph's results need to a new one.
class GraphReplay {
 public:
  /// With a `finder`, it looks for patterns.
  GraphReplay(Graph& from, const PatternFinder* finder)
      : from_(from), copies_(from.tensors().size()), is_live_(from.nodes().size()) {
    std::vector<bool> needed(from.tensors().size());
    for (const int result : from.results()) needed[result] = true;
    for (auto id = static_cast<int>(from.nodes().size()); id-- > 0;) {
      const Node& node = from.nodes()[id];
      is_live_[id] =
          node.parameter >= 0 || std::ranges::any_of(node.outputs, [&](int output) { return needed[output]; });
      if (!is_live_[id]) continue;
      std::optional<Match> match = finder != nullptr && node.parameter < 0 && node.outputs.size() == 1
                                       ? finder->match_at({from, node.outputs[0]})
                                       : std::nullopt;
      for (const int input : match ? std::vector<int>() : node.inputs) needed[input] = true;
      if (!match) continue;
      for (const Tensor& leaf : match->leaves) {
        if (leaf) needed[leaf.id()] = true;
      }
      for (const auto& [leaf, shape] : match->reshaped) new_shapes_[match->leaves[leaf].id()] = shape;
      matches_.emplace(id, std::move(*match));
    }
  }

  /// Moves all that the state says of tensors over to the new graph.
  void run(Builder::State& state) {
    for (int id = 0; id < std::ssize(copies_); ++id) {
      if (from_.tensor(id).kind != TensorKind::Value && from_.tensor(id).kind != TensorKind::Constant) copy_of(id);
    }
    for (int id = 0; id < std::ssize(is_live_); ++id) {
      if (is_live_[id]) replay(id);
    }
    for (const int result : from_.results()) {
      // Views that cancel may leave an input.
      const Tensor copy = copy_of(result);
      to_->add_result(to_->tensor(copy.id()).kind == TensorKind::Value ? copy : ops::own_copy(copy));
    }
    for (Parameter& parameter : state.network.parameters)
      parameter.shape = copy_of(state.named.at(parameter.name).id()).shape();
    for (auto& [name, tensor] : state.named) tensor = copy_of(tensor.id());
    for (const int id : std::exchange(state.frozen_ids, {})) state.frozen_ids.insert(copy_of(id).id());
    for (const auto& [id, group] : std::exchange(state.group_of, {})) state.group_of[copy_of(id).id()] = group;
    state.network.graph = std::move(to_);
  }

 private:
  Tensor copy_of(int id) {
    Tensor& copy = copies_[id];
    if (copy) return copy;
    const TensorInfo& info = from_.tensor(id);
    if (info.kind == TensorKind::Constant) return copy = to_->constant(info.shape, info.value);
    if (info.kind == TensorKind::Parameter)
      return copy = to_->parameter(info.name, new_shapes_.contains(id) ? new_shapes_[id] : info.shape, info.learned,
                                   info.stored.value_or(info.element));
    SOYBEAN_ASSERT(info.kind == TensorKind::Input);
    copy = to_->input(info.name, TensorType{info.shape, info.element, info.order, info.roles});
    if (info.limit > 0) to_->limit_input(copy, info.limit, info.ignored);
    return copy;
  }

  void replay(int id) {
    const Node& node = from_.nodes()[id];
    const Group& group = from_.groups()[node.group];
    to_->begin_layer(group.layer);
    Tensors inputs;
    if (const auto match = matches_.find(id); match != matches_.end()) {
      for (const Tensor& leaf : match->second.leaves) inputs.push_back(leaf ? copy_of(leaf.id()) : leaf);
      copies_[node.outputs[0]] = match->second.build(inputs);
      return;
    }
    for (const int input : node.inputs) inputs.push_back(copy_of(input));
    Tensors outputs;
    if (node.parameter >= 0) {
      outputs = to_->apply_to(copy_of(node.parameter), node.op, inputs);
    } else {
      if (!groups_.contains(node.group)) groups_[node.group] = to_->add_group(group.op);
      const Graph::Joining joining(*to_, groups_[node.group]);
      outputs = to_->apply(node.op, inputs);
    }
    for (size_t i = 0; i < outputs.size(); ++i) copies_[node.outputs[i]] = outputs[i];
  }

  Graph& from_;
  std::unique_ptr<Graph> to_ = std::make_unique<Graph>(from_.precision());
  /// These two are by tensor.
  Tensors copies_;
  std::map<int, Shape> new_shapes_;
  /// These two are by node.
  std::vector<bool> is_live_;
  std::map<int, Match> matches_;
  std::map<int, int> groups_;
};

}  // namespace

void rewrite_graph(Builder::State& state) {
  const PatternFinder finder(state);
  GraphReplay(*state.network.graph, &finder).run(state);
  // The views that were joined are still there, unread.
  GraphReplay(*state.network.graph, nullptr).run(state);
}

}  // namespace soybean
