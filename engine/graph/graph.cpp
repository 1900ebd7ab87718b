#include "engine/graph/graph.h"

#include "engine/core/error.h"

namespace soybean {

Shape Tensor::shape() const { return graph_->tensor(id_).shape; }

Tensors Op::gradient(const GradientArgs& /*args*/) const { throw InputError("{} has no gradient", name()); }

std::unique_ptr<Kernel> Op::cuda_kernel(const Tile& /*tile*/, CudaContext& /*context*/) const {
  throw InputError("{} has no GPU kernel; use --devices cpu", name());
}

Work Op::work(const Tile& tile, double flops, DeviceKind /*kind*/) const {
  int64_t elements = 0;
  for (const Box& box : tile.inputs) elements += box.volume();
  for (const Box& box : tile.outputs) elements += box.volume();
  return {flops, static_cast<double>(elements * kElementBytes)};
}

double Node::points(std::span<const Range> ranges) const {
  double count = 1;
  for (const int index : binding.indices) count *= static_cast<double>(ranges[index].size());
  return count;
}

Tensor Graph::add_tensor(TensorInfo info) {
  if (info.shape.size() > kMaxRank || volume(info.shape) <= 0) {
    throw InputError("'{}' has shape {}; a tensor has up to {} dimensions, none of them empty", info.name,
                     to_string(info.shape), kMaxRank);
  }
  // Even with every element sent to and from thousands of devices, a step's bytes then fit in 63 bits.
  elements_ += volume(info.shape);
  if (elements_ > 8 * kMaxElements)
    throw InputError("the model is too large: its step has over {} elements", 8 * kMaxElements);
  tensors_.push_back(std::move(info));
  return {*this, static_cast<int>(tensors_.size()) - 1};
}

Tensor Graph::input(std::string name, Shape shape) {
  return add_tensor({std::move(name), TensorKind::Input, std::move(shape)});
}

Tensor Graph::parameter(std::string name, Shape shape, bool learned) {
  return add_tensor({std::move(name), TensorKind::Parameter, std::move(shape), -1, -1, learned});
}

int Graph::add_group(std::string op) {
  groups_.push_back({layer_, std::move(op), {}, {}, {}});
  return static_cast<int>(groups_.size()) - 1;
}

Tensors Graph::apply(const std::shared_ptr<const Op>& op, const Tensors& inputs) {
  const int id = static_cast<int>(nodes_.size());
  Node node{op, op->signature(), joined_ >= 0 ? joined_ : add_group(op->name()), {}, {}, {}};
  Group& group = groups_[node.group];
  std::vector<Shape> shapes;
  for (const Tensor& input : inputs) {
    SOYBEAN_ASSERT(&input.graph() == this);
    node.inputs.push_back(input.id());
    shapes.push_back(input.shape());
  }
  try {
    node.binding = group.indices.bind(node.signature, shapes);
  } catch (const InputError& error) {
    throw InputError("{}: {}", op->name(), error.what());
  }
  SOYBEAN_ASSERT(node.binding.inputs.size() <= kMaxOperands && node.binding.outputs.size() <= kMaxOperands);

  Tensors outputs;
  for (size_t i = 0; i < node.binding.outputs.size(); ++i) {
    std::string name = fmt::format("{}:{}.{}", group.layer, group.op, node.signature.outputs()[i].name);
    outputs.push_back(
        add_tensor({std::move(name), TensorKind::Value, node.binding.outputs[i].shape(), id, static_cast<int>(i)}));
    node.outputs.push_back(outputs.back().id());
  }
  group.nodes.push_back(id);
  nodes_.push_back(std::move(node));
  return outputs;
}

void Graph::update(std::shared_ptr<const Op> op, Tensor parameter, Tensor gradient,
                   const std::vector<std::string>& states) {
  SOYBEAN_ASSERT(tensor(parameter.id()).kind == TensorKind::Parameter && parameter.shape() == gradient.shape());
  SOYBEAN_ASSERT(states.size() + 2 <= kMaxOperands);
  Update update{std::move(op), parameter.id(), gradient.id(), {}, static_cast<int>(nodes_.size())};
  for (const std::string& state : states) {
    update.states.push_back(
        add_tensor({tensor(parameter.id()).name + "." + state, TensorKind::State, parameter.shape()}).id());
  }
  groups_[nodes_[tensor(gradient.id()).producer].group].updates.push_back(static_cast<int>(updates_.size()));
  updates_.push_back(std::move(update));
}

void Graph::replace_op(int node, std::shared_ptr<const Op> op) {
  nodes_[node].signature = op->signature();
  nodes_[node].op = std::move(op);
}

std::vector<int> Graph::tensors_of(TensorKind kind) const {
  std::vector<int> ids;
  for (size_t id = 0; id < tensors_.size(); ++id) {
    if (tensors_[id].kind == kind) ids.push_back(static_cast<int>(id));
  }
  return ids;
}

int64_t Graph::parameter_count() const {
  int64_t count = 0;
  for (const int id : tensors_of(TensorKind::Parameter)) count += tensors_[id].learned ? volume(tensors_[id].shape) : 0;
  return count;
}

const Access& Graph::written_access(int value) const {
  return nodes_[tensors_[value].producer].binding.outputs[tensors_[value].output];
}

Tile Graph::tile(const Node& node, std::span<const Range> ranges) const {
  Tile result;
  for (const Access& access : node.binding.inputs) result.inputs.push_back(access.box(ranges));
  for (const Access& access : node.binding.outputs) result.outputs.push_back(access.box(ranges));
  for (const int input : node.inputs) result.input_shapes.push_back(tensors_[input].shape);
  return result;
}

Tile Graph::tile(const Update& update, const Box& slice) const {
  const size_t inputs = update.states.size() + 2;
  return {std::vector(inputs, slice), std::vector(inputs - 1, slice),
          std::vector(inputs, tensors_[update.parameter].shape)};
}

Reduction Graph::reduction(int value) const {
  return nodes_[tensors_[value].producer].signature.outputs()[tensors_[value].output].reduction;
}

}  // namespace soybean
