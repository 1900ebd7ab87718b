#include "engine/graph/graph.h"

#include "engine/core/error.h"

namespace soybean {

Shape Tensor::shape() const { return graph_->tensor(id_).shape; }

ElementType Tensor::type() const { return graph_->tensor(id_).element; }

Tensor GradientArgs::dy(size_t i) const {
  return has_dy(i) ? dys_[i] : output(i).graph().constant(output(i).shape(), 0);
}

Tensors Op::gradient(const GradientArgs& /*args*/) const { throw InputError("{} has no gradient", name()); }

std::unique_ptr<Kernel> Op::cuda_kernel(const Tile& /*tile*/, CudaContext& /*context*/) const {
  throw InputError("{} has no GPU kernel; use --devices cpu", name());
}

Work Op::work(const Tile& tile, double flops, DeviceKind /*kind*/) const {
  int64_t elements = 0;
  for (const Box& box : tile.inputs) elements += box.volume();
  for (const Box& box : tile.outputs) elements += box.volume();
  return {flops, static_cast<double>(elements * element_bytes(tile.type))};
}

double Node::points(std::span<const Range> ranges) const {
  double count = 1;
  for (const int index : binding.indices) count *= static_cast<double>(ranges[index].size());
  return count;
}

Tensor Graph::add_tensor(std::string name, TensorKind kind, TensorType type) {
  if (type.shape.size() > kMaxDims || std::ranges::any_of(type.shape, [](int64_t extent) { return extent < 1; })) {
    throw InputError("'{}' has shape {}; a tensor has up to {} dimensions, none of them empty", name,
                     to_string(type.shape), kMaxDims);
  }
  // Even with every element sent to and from thousands of devices, a step's bytes then fit in 63 bits.
  elements_ += volume(type.shape);
  if (elements_ > 8 * kMaxElements)
    throw InputError("the model is too large: its step has over {} elements", 8 * kMaxElements);
  tensors_.push_back({std::move(type), std::move(name), kind});
  return {*this, static_cast<int>(tensors_.size()) - 1};
}

Tensor Graph::input(std::string name, TensorType type) {
  SOYBEAN_ASSERT(type.roles.size() <= type.shape.size());
  return add_tensor(std::move(name), TensorKind::Input, std::move(type));
}

Tensor Graph::input(std::string name, Shape shape) {
  const StorageOrder order = unmarked_order(static_cast<int>(shape.size()));
  std::vector<IndexRole> roles(shape.empty() ? 0 : 1, IndexRole::Batch);
  return input(std::move(name), TensorType{std::move(shape), ElementType::Float32, order, std::move(roles)});
}

Tensor Graph::constant(Shape shape, float value) {
  const Tensor tensor = add_tensor(fmt::format("constant {}", value), TensorKind::Constant, {std::move(shape)});
  tensors_.back().value = value;
  return tensor;
}

Tensor Graph::parameter(std::string name, Shape shape, bool learned, ElementType stored) {
  TensorType type{std::move(shape), stored == ElementType::Int32 ? stored : ElementType::Float32};
  if (element_bytes(stored) == 2) type.stored = stored;
  const Tensor tensor = add_tensor(std::move(name), TensorKind::Parameter, std::move(type));
  tensors_.back().learned = learned;
  parameter_groups_.try_emplace(tensor.id());
  return tensor;
}

Tensor Graph::state(Tensor parameter, const std::string& name, TensorKind kind) {
  return add_tensor(tensor(parameter.id()).name + "." + name, kind, {parameter.shape()});
}

void Graph::limit_input(Tensor indices, int64_t limit, std::optional<int32_t> ignored) {
  TensorInfo& info = tensors_[indices.id()];
  if (info.kind != TensorKind::Input) return;
  info.ignored = info.limit == 0 || info.ignored == ignored ? ignored : std::nullopt;
  if (info.limit == 0 || limit < info.limit) info.limit = limit;
}

int Graph::add_group(std::string op) {
  groups_.push_back({layer_, std::move(op), {}, {}, {}});
  return static_cast<int>(groups_.size()) - 1;
}

ElementType Graph::common_type(const Node& node) const {
  if (!node.signature.takes_any_float()) return ElementType::Float32;
  if (node.parameter >= 0) return parameter_groups_.at(node.parameter).access.type;
  if (node.signature.is_product()) return precision_;
  for (size_t i = 0; i < std::min(node.inputs.size(), node.signature.inputs().size()); ++i) {
    if (!node.signature.inputs()[i].type && tensors_[node.inputs[i]].element == ElementType::BFloat16)
      return ElementType::BFloat16;
  }
  return ElementType::Float32;
}

Tensors Graph::add_node(Node node, const Tensors& inputs, IndexSpace& indices, const std::string& prefix) {
  node.backward = in_backward_;
  std::vector<TensorType> types;
  for (const Tensor& input : inputs) {
    if (!input || &input.graph() != this) throw InputError("{}: an input is no tensor of this graph", node.op->name());
    node.inputs.push_back(input.id());
    types.push_back(tensors_[input.id()]);
  }
  try {
    node.binding = indices.bind(node.signature, types, common_type(node));
  } catch (const InputError& error) {
    throw InputError("{}: {}", node.op->name(), error.what());
  }
  SOYBEAN_ASSERT(node.binding.inputs.size() <= kMaxOperands && node.binding.outputs.size() <= kMaxOperands);

  Tensors outputs;
  for (const Signature::Operand& operand : node.signature.outputs()) {
    if (operand.overwrites) {
      SOYBEAN_ASSERT(node.parameter >= 0);
      outputs.push_back(inputs[operand.in_place]);
    } else {
      outputs.push_back(add_tensor(prefix + "." + operand.name, TensorKind::Value,
                                   indices.type_of(node.binding.outputs[outputs.size()])));
      tensors_.back().producer = static_cast<int>(nodes_.size());
      tensors_.back().output = static_cast<int>(node.outputs.size());
    }
    node.outputs.push_back(outputs.back().id());
  }
  nodes_.push_back(std::move(node));
  return outputs;
}

void Graph::follow(int parameter, int group, const Access& access) {
  ParameterGroup& own = parameter_groups_.at(parameter);
  if (own.follows >= 0 || access.has_window()) return;
  own.follows = group;
  own.access = access;
  groups_[group].parameters.push_back(parameter);
}

Tensors Graph::apply(const std::shared_ptr<const Op>& op, const Tensors& inputs) {
  const int number = joined_ >= 0 ? joined_ : add_group(op->name());
  Group& group = groups_[number];
  Tensors outputs =
      add_node({op, op->signature(), number, {}, {}, {}}, inputs, group.indices, group.layer + ":" + group.op);
  group.nodes.push_back(static_cast<int>(nodes_.size()) - 1);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (parameter_groups_.contains(inputs[i].id())) follow(inputs[i].id(), number, nodes_.back().binding.inputs[i]);
  }
  return outputs;
}

Tensors Graph::apply_to(Tensor parameter, const std::shared_ptr<const Op>& op, const Tensors& inputs) {
  const std::string name = tensor(parameter.id()).name;
  if (!parameter_groups_.contains(parameter.id())) throw InputError("{}: '{}' is not a parameter", op->name(), name);
  IndexSpace indices;
  Tensors outputs =
      add_node({op, op->signature(), 0, {}, {}, {}, parameter.id()}, inputs, indices, name + ":" + op->name());
  Node& node = nodes_.back();
  ParameterGroup& own = parameter_groups_.at(parameter.id());
  for (size_t i = 0; i < inputs.size(); ++i) {
    // A running statistic has no reader, and lies where its new values do.
    if (enters_parameter_group(node, i))
      follow(parameter.id(), producer(node.inputs[i]).group, written_access(node.inputs[i]));
    const TensorKind kind = tensor(node.inputs[i]).kind;
    if (kind == TensorKind::Input || kind == TensorKind::Constant)
      throw InputError("{}: what '{}' is given must be computed by an op", op->name(), name);
  }
  if (own.follows < 0)
    throw InputError(
        "parameter '{}' is read only through windows, as by concat, pad or a pool; pass it through another op first",
        name);
  node.group = own.follows;
  own.nodes.push_back(static_cast<int>(nodes_.size()) - 1);
  return outputs;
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

const Access& Graph::written_access(int value) const { return producer(value).binding.outputs[tensors_[value].output]; }

Tile Graph::tile(const Node& node, std::span<const Range> ranges) const {
  Tile result{{}, {}, {}, node.binding.type, node.binding.stored};
  for (const Access& access : node.binding.inputs) result.inputs.push_back(access.box(ranges));
  for (const Access& access : node.binding.outputs) result.outputs.push_back(access.box(ranges));
  for (const int input : node.inputs) result.input_shapes.push_back(tensors_[input].shape);
  return result;
}

Tile Graph::tile(const Node& node, const Box& elements) const {
  Tile result{{}, {}, {}, node.binding.type};
  for (const Signature::Operand& operand : node.signature.inputs())
    result.inputs.push_back(operand.open ? elements : Box());
  for (const Signature::Operand& operand : node.signature.outputs())
    result.outputs.push_back(operand.open ? elements : Box());
  for (const int input : node.inputs) result.input_shapes.push_back(tensors_[input].shape);
  return result;
}

Reduction Graph::reduction(int value) const {
  return producer(value).signature.outputs()[tensors_[value].output].reduction;
}

bool Graph::is_replicated(int value) const {
  const Node& node = producer(value);
  return node.parameter < 0 && !node.signature.runs_on_partials() && groups_[node.group].indices.is_replicated();
}

bool Graph::enters_parameter_group(const Node& node, size_t i) const {
  return node.signature.inputs()[i].open && tensors_[node.inputs[i]].kind == TensorKind::Value &&
         producer(node.inputs[i]).parameter < 0;
}

}  // namespace soybean
