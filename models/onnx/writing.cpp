#include "models/onnx/writing.h"

#include "engine/core/error.h"
#include "models/onnx/inspect.h"

namespace soybean {

OnnxNode constant_node(const std::string& name, OnnxTensor tensor) {
  return {"Constant", {}, {name}, {{"value", std::make_shared<const OnnxTensor>(std::move(tensor))}}, name};
}

Writing::Writing(const Network& network, OnnxFile& file, std::string samples) : network_(network), file_(file) {
  const int input = network.graph->tensors_of(TensorKind::Input).front();
  names_[input] = std::move(samples);
  varying_.insert(input);
  for (const int id : network.graph->tensors_of(TensorKind::Parameter))
    taken_.insert(names_[id] = network.graph->tensor(id).name);
  for (const Node& node : network.graph->nodes()) {
    for (const int read : node.inputs) {
      ++readers_[read];
      if (varying_.contains(read)) varying_.insert(node.outputs.begin(), node.outputs.end());
    }
  }
}

// A group's earlier nodes only prepare its last, as a norm's moments do.
void Writing::write(const Group& group) {
  const Node& last = network_.graph->nodes()[group.nodes.back()];
  layer_ = group.layer;
  output_ = {*network_.graph, last.outputs.front()};
  form_ = form_of(output_);
  try {
    const auto rule = writing_rules().find(last.op->name());
    if (rule == writing_rules().end()) throw InputError("");
    names_[output_.id()] = rule->second(*this);
  } catch (const InputError& error) {
    throw InputError("{}{} in layer '{}'", last.op->name(), error.what(), layer_);
  }
  // An op that needed no node goes by its input's name, which the input's other readers read too.
  const int read = last.inputs.front();
  if (names_[read] == names_[output_.id()]) readers_[output_.id()] += readers_[read] - 1;
}

std::string Writing::name_of(Tensor x) {
  const TensorInfo& info = x.graph().tensor(x.id());
  if (info.kind != TensorKind::Constant) return names_.at(x.id());
  return constant({info.shape, false, std::vector(volume(info.shape), info.value)});
}

Writing::Names Writing::input_names() {
  Names names;
  for (const int id : network_.graph->producer(output_.id()).inputs) names.push_back(name_of({*network_.graph, id}));
  return names;
}

const Parameter* Writing::parameter_of(Tensor x) const {
  const TensorInfo& info = x.graph().tensor(x.id());
  return info.kind == TensorKind::Parameter ? &network_.parameter(info.name) : nullptr;
}

OnnxNode* Writing::sole_writer_of(Tensor x) {
  const std::string name = name_of(x);
  return readers_.at(x.id()) == 1 && !file_.nodes.empty() && file_.nodes.back().outputs.front() == name
             ? &file_.nodes.back()
             : nullptr;
}

std::string Writing::fresh_name(const std::string& wanted) { return *taken_.insert(first_free(wanted, taken_)).first; }

std::string Writing::node(const std::string& op, Names inputs, Attributes attributes) {
  while (inputs.back().empty()) inputs.pop_back();
  std::string name = fresh_name(layer_);
  file_.nodes.push_back({op, std::move(inputs), {name}, std::move(attributes), name});
  return name;
}

std::string Writing::constant(OnnxTensor tensor) {
  std::string name = fresh_name(layer_ + "/constant");
  file_.nodes.push_back(constant_node(name, std::move(tensor)));
  return name;
}

}  // namespace soybean
