#include "models/onnx/translation.h"

#include <algorithm>
#include <numeric>

#include "engine/core/text.h"
#include "models/onnx/fold.h"

namespace soybean {
namespace {

Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

/// The layer's dimensions that are longer than 1, in the file's order.
std::vector<int> long_dims(const OnnxActivation& x) {
  std::vector<int> dims;
  for (size_t i = 0; i < x.shape.size(); ++i) {
    if (x.shape[i] > 1) dims.push_back(x.order[i]);
  }
  return dims;
}

template <typename Taken>
std::string first_free(const std::string& wanted, const Taken& taken) {
  std::string name = wanted;
  for (int number = 2; taken.contains(name); ++number) name = fmt::format("{}_{}", wanted, number);
  return name;
}

}  // namespace

Translation::Translation(std::string source, const OnnxFile& file, ImportedModel model)
    : source_(std::move(source)),
      file_(file),
      model_(std::move(model)),
      shapes_(model_.input),
      layer_names_{std::string(kInputName)} {
  for (const auto& [name, tensor] : file.initializers) constants[name] = {tensor, name, true};
}

const OnnxActivation& Translation::activation(size_t i, bool may_be_expanded) const {
  if (!node_->has_input(i) || !activations.contains(node_->inputs[i]))
    throw InputError("input {} missing or constant", i);
  const OnnxActivation& found = activations.at(node_->inputs[i]);
  if (!found.expanded.empty() && !may_be_expanded) throw InputError("input {} from an Expand", i);
  return found;
}

const NamedConstant& Translation::constant(size_t i, bool may_have_batch) const {
  if (!is_constant(i)) throw InputError("input {} missing or not constant", i);
  const NamedConstant& found = constants.at(node_->inputs[i]);
  if (!found.tensor) throw InputError("input {} of a type that is not supported", i);
  if (found.has_batch && !may_have_batch) throw InputError("input {} made from the batch size", i);
  return found;
}

Shape Translation::integers(const std::string& attribute, size_t i) const {
  FoldArgs args{*node_, std::vector<OnnxConstant>(i + 1)};
  if (node_->has_input(i)) args.inputs[i] = constant(i).tensor;
  return args.integers(attribute, i);
}

std::optional<double> Translation::number(const std::string& attribute, size_t i) const {
  if (!node_->has_input(i)) return node_->get<float>(attribute);
  if (constant(i).tensor->size() != 1) throw InputError("input {} not one number", i);
  return constant(i).tensor->at(0);
}

Shape Translation::whole_shape(size_t i) const {
  const OnnxTensor& tensor = *constant(i, true).tensor;
  if (!tensor.is_integer) throw InputError("input {} not whole numbers", i);
  Shape shape = tensor.integers;
  // A file with a fixed batch has that number in its shapes. One whose batch was made dynamic later still has 1.
  if (!shape.empty() && shape.front() == std::max<int64_t>(file_.inputs.front().shape.front(), 1))
    shape.front() = kSomeBatch;
  return shape;
}

std::string Translation::name_layer(const std::string& wanted) {
  return *layer_names_.insert(first_free(printable(wanted), layer_names_)).first;
}

// A vector that is not shared, but only stored once, gets a name for each reader.
std::string Translation::name_parameter(const NamedConstant& constant, const std::string& layer,
                                        const std::string& role) {
  std::string own = printable(constant.name);
  if (!own.empty() && !model_.weights.contains(own)) return own;

  if (!own.empty() && constant.is_initializer && constant.tensor->shape.size() > 1)
    throw InputError("the weight '{}', which another node reads in another form", own);
  return first_free(layer + "." + role, model_.weights);
}

OnnxActivation Translation::plain_view(int layer, bool is_learned) const {
  OnnxActivation view{layer, {}, {}, is_learned};
  view.shape = stored_shape(view);
  view.order.resize(view.shape.size());
  std::iota(view.order.begin(), view.order.end(), 0);
  return view;
}

bool Translation::is_taken(const NamedConstant& constant) const {
  // One that is transposed for only one of its readers is not the same matrix.
  const auto stored = model_.weights.find(printable(constant.name));
  return constant.is_initializer && stored != model_.weights.end() && stored->second.values == constant.tensor->reals &&
         without_ones(stored->second.shape) == without_ones(constant.tensor->shape);
}

// Exporters store equal tensors once, as they do a new model's zero biases. But a module that is applied twice shares
// its matrix too, and a batch norm in training mode comes from an export that merges nothing.
bool Translation::shares_vectors(const Layer& layer) const {
  const int before = layer.inputs.front();
  const bool follows_tie = !layer.op.with_outputs && before >= 0 && model_.layers[before].tie;
  return layer.tie || follows_tie || node_->outputs.size() > 1;
}

bool Translation::take_parameters(Layer& layer, const Roles& by_role) {
  bool any_trains = false;
  for (const auto& [role, constant] : by_role) {
    // Filters and matrices train wherever they came from, as in a file whose weights were all frozen into constants.
    const bool trains = constant.is_initializer || layer.op.with_outputs;
    any_trains = any_trains || trains;
    const bool is_matrix = role == "weight" && layer.op.with_outputs;
    if (is_taken(constant) && (is_matrix || shares_vectors(layer))) {
      const std::string& shared = layer.names[role] = printable(constant.name);
      const auto owner =
          std::ranges::find(model_.layers, shared, [](const Layer& other) { return other.name_of("weight"); });
      if (role == "weight" && owner != model_.layers.end()) layer.tie = static_cast<int>(owner - model_.layers.begin());
      continue;
    }

    const std::string& name = layer.names[role] = name_parameter(constant, layer.name, role);
    HostTensor& value = model_.weights[name];
    value.shape = constant.tensor->shape;
    value.values = constant.tensor->reals;
    if (constant.tensor->is_integer || !value.is_finite())
      throw InputError("a {} that is not finite floating-point numbers", role);
    if (!trains) layer.constants.insert(role);
    // A file with PyTorch's names came from a model that has this count too, though exporters drop it.
    if (trains && role == "running_mean" && name.ends_with(role)) {
      layer.names["num_batches_tracked"] = name.substr(0, name.size() - role.size()) + "num_batches_tracked";
    }
  }
  return any_trains;
}

void Translation::settle_shapes(size_t first) {
  const std::vector<Parameter>& parameters = shapes_.parameters();
  for (size_t i = first; i < parameters.size(); ++i) {
    Shape& shape = model_.weights.at(parameters[i].name).shape;
    const Shape& wanted = parameters[i].shape;
    // A vector may have extents of 1 around it, for broadcasting.
    if (wanted.size() == 1 ? volume(shape) != wanted[0] : shape != wanted) {
      throw InputError("'{}' of shape {}, where its input needs {}", parameters[i].name, to_string(shape),
                       to_string(wanted));
    }
    shape = wanted;
    const auto own = constants.find(parameters[i].name);
    if (wanted.size() == 1 && own != constants.end() && own->second.tensor &&
        without_ones(own->second.tensor->shape) == without_ones(wanted))
      model_.vector_shapes[own->first] = own->second.tensor->shape;
  }
}

OnnxActivation Translation::add(LayerOp op, const std::vector<OnnxActivation>& inputs, const Roles& by_role) {
  if (std::ssize(model_.layers) >= kMaxLayers) throw InputError("over {} layers before it", format_count(kMaxLayers));
  // PyTorch's name for a layer is in that of its weight.
  const std::string weight = by_role.empty() ? "" : by_role.front().second.name;
  const bool from_pytorch = weight.ends_with(".weight") && weight != ".weight";
  const std::string name = name_layer(from_pytorch          ? weight.substr(0, weight.rfind('.'))
                                      : node_->name.empty() ? op.type
                                                            : node_->name);

  Layer layer{name, source_, std::move(op)};
  bool is_learned = false;
  for (const OnnxActivation& input : inputs) {
    if (input.is_final) throw InputError("a softmax as its input");
    is_learned = is_learned || input.is_learned;
    layer.inputs.push_back(input.layer);
  }
  is_learned = take_parameters(layer, by_role) || is_learned;

  const size_t earlier = shapes_.parameters().size();
  shapes_.add(layer, model_.layers);
  model_.layers.push_back(std::move(layer));
  settle_shapes(earlier);
  return plain_view(static_cast<int>(model_.layers.size()) - 1, is_learned);
}

OnnxActivation Translation::add_alike(LayerOp op, const std::vector<OnnxActivation>& inputs, const Roles& by_role) {
  OnnxActivation y = add(std::move(op), inputs, by_role);
  y.order = inputs.front().order;
  y.shape.clear();
  for (const int dim : y.order) y.shape.push_back(dim < 0 ? 1 : stored_shape(y)[dim]);
  return y;
}

/// `order` has three entries, of which those of -1 are filled with the layer's other dimensions.
OnnxActivation Translation::transposed_to(const OnnxActivation& x, std::vector<int> order) {
  for (int dim = 0; dim < 3; ++dim) {
    if (std::ranges::count(order, dim) == 0) *std::ranges::find(order, -1) = dim;
  }
  if (std::ranges::is_sorted(order)) return plain_view(x.layer, x.is_learned);
  return add(transpose_layer({order[0], order[1], order[2]}), {x});
}

OnnxActivation Translation::as_vector(const OnnxActivation& x) {
  OnnxActivation stored = plain_view(x.layer, x.is_learned);
  if (std::vector<int> dims = long_dims(x); !std::ranges::is_sorted(dims)) {
    dims.resize(3, -1);
    stored = transposed_to(stored, dims);
  }
  if (stored.shape.size() > 1) stored = add(plain_layer("flatten", flatten), {stored});
  stored.is_final = x.is_final;
  return stored;
}

OnnxActivation Translation::as_image(const OnnxActivation& x) {
  if (x.shape.size() != 3)
    throw InputError("an input of shape {} for each sample, and not [c, h, w]", to_string(x.shape));
  if (x.is_final) throw InputError("a softmax as its input");
  if (stored_shape(x).size() == 1) return add(unflatten_layer(x.shape), {x});
  std::vector<int> order = x.order;
  for (size_t i = 0; i < 3; ++i) order[i] = x.shape[i] > 1 ? order[i] : -1;
  return transposed_to(x, order);
}

OnnxActivation Translation::as_stored(const OnnxActivation& x) {
  return x.shape.size() == 1 ? as_vector(x) : as_image(x);
}

OnnxActivation Translation::reshape(const OnnxActivation& x, const Shape& shape) {
  if (shape.empty() || shape.size() > 3) throw InputError("a result of {} dimensions", shape.size() + 1);
  const Shape extents = without_ones(shape);
  OnnxActivation y = x;
  if (extents != without_ones(x.shape)) {
    y = as_vector(x);
    Shape image = shape;
    image.insert(image.begin(), 3 - shape.size(), 1);
    if (extents.size() > 1) y = add(unflatten_layer(image), {y});
  }
  const std::vector<int> dims = long_dims(y);
  y.shape = shape;
  y.order.assign(shape.size(), -1);
  for (size_t i = 0, next = 0; i < shape.size(); ++i) {
    if (shape[i] > 1) y.order[i] = dims[next++];
  }
  return y;
}

}  // namespace soybean
