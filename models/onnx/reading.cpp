#include "models/onnx/reading.h"

#include <algorithm>
#include <cmath>

#include "engine/core/text.h"
#include "models/onnx/inspect.h"
#include "models/onnx/shapes.h"
#include "ops/ops.h"

namespace soybean {

namespace {

Shape padded_to(Shape shape, size_t rank) {
  shape.insert(shape.begin(), rank - shape.size(), 1);
  return shape;
}

InputError mixes_samples() { return InputError("operands or axes that mix the samples of a batch"); }

}  // namespace

void Reading::begin(const OnnxNode& node) {
  node_ = &node;
  is_tied_ = false;
  builder.layer(layer_ = name_layer());
}

std::string Reading::name_layer() {
  const auto term = node_->has_input(1) ? terms.find(node_->inputs[1]) : terms.end();
  const Folded* weight = term != terms.end()   ? term->second.constant
                         : node_->has_input(1) ? constants.find(node_->inputs[1])
                                               : nullptr;
  std::string name = printable(node_->name.empty() ? node_->outputs.front() : node_->name);
  // In a plain file, a node without a name goes by its layer's type, and no two layers have one name.
  static const std::map<std::string, std::string> types = {
      {"Conv", "conv"}, {"Gemm", "linear"}, {"MatMul", "linear"},  {"BatchNormalization", "batch_norm"},
      {"Add", "bias"},  {"Mul", "scale"},   {"Dropout", "dropout"}};
  const bool has_vector = weight != nullptr && weight->tensor->size() > 1;
  if (context.is_plain && node_->name.empty() && types.contains(node_->op) && (has_vector || node_->op == "Dropout"))
    name = types.at(node_->op);
  if (weight != nullptr && weight->name.ends_with(".weight") && weight->name != ".weight")
    name = weight->name.substr(0, weight->name.rfind('.'));
  return context.is_plain ? *layers_.insert(first_free(name, layers_)).first : name;
}

Term Reading::input(size_t i) const {
  if (!node_->has_input(i)) throw InputError("input {} missing", i);
  if (const auto found = terms.find(node_->inputs[i]); found != terms.end()) return found->second;
  const Folded* folded = constants.find(node_->inputs[i]);
  if (folded == nullptr) throw InputError("random numbers that are not a stochastic depth's");
  if (folded->tensor->size() == 0) throw InputError("input {} empty", i);
  if (folded->transposes != nullptr)
    return {.shape = folded->tensor->shape, .constant = folded->transposes, .is_transposed = true};
  return {.shape = folded->tensor->shape, .constant = folded, .is_integer = folded->tensor->is_integer};
}

Term Reading::weight(size_t i, int classes_dim) const {
  Term term = input(i);
  if (term.constant == nullptr) return term;
  term.is_learned = true;
  term.role = i == 1 ? "weight" : "bias";
  term.is_of_head = context.head.contains(node_) && classes_dim < std::ssize(term.shape);
  if (term.is_of_head && context.classes) term.shape[classes_dim] = *context.classes;
  return term;
}

Term Reading::parameter(size_t i, std::string_view role) const {
  Term term = input(i);
  if (term.constant == nullptr || !constants.may_train(*term.constant)) return term;
  // A vector for images has extents of 1 after its own.
  int dim = std::max(static_cast<int>(term.shape.size()) - 1, 0);
  while (dim > 0 && term.shape[dim] == 1 && volume(term.shape) > 1) --dim;
  term = weight(i, dim);
  term.role = role;
  return term;
}

Tensor Reading::statistic(size_t i, std::string_view role, double momentum) {
  Term term = weight(i);
  term.role = role;
  return term.constant != nullptr ? declare(term, {volume(term.shape)}, momentum) : as_vector(term);
}

const OnnxTensor& Reading::constant(size_t i) const {
  const Folded* folded = node_->has_input(i) ? constants.find(node_->inputs[i]) : nullptr;
  if (folded == nullptr) throw InputError("input {} missing or not constant", i);
  return *folded->tensor;
}

Shape Reading::integers(const std::string& attribute, size_t i) const {
  if (!node_->has_input(i)) return node_->integers(attribute);
  if (!constant(i).is_integer) throw InputError("input {} not whole numbers", i);
  return constant(i).integers;
}

std::optional<double> Reading::number(const std::string& attribute, size_t i) const {
  if (!node_->has_input(i)) return node_->get<float>(attribute);
  if (constant(i).size() != 1 || input(i).constant->from_batch)
    throw InputError("input {} not one number, or made from the batch size", i);
  return constant(i).at(0);
}

int Reading::axis_of(const Term& term, int64_t axis) {
  return static_cast<int>(plain_axis(axis, std::ssize(term.shape)) - std::ssize(term.shape));
}

Shape Reading::target_shape(const Term& x, size_t i) const {
  Shape target = integers("", i);
  if (!x.varies || target.empty()) return target;
  // A file whose batch was made free after its export still has a 1 for it.
  if (context.has_plain_operators && context.is_batch_free && target.front() == 1) target.front() = context.file_batch;
  if (const auto classes = std::find(target.begin() + 1, target.end(), own_classes_);
      own_classes_ > 0 && classes != target.end() && volume(x.shape) == x.shape.front() * context.classes.value_or(0))
    *classes = context.classes.value_or(0);
  return target;
}

Shape Reading::sample_shape(const Term& term) const {
  Shape shape = term.shape;
  if (term.batch.dim >= 0) shape[term.batch.dim] /= context.file_batch;
  return shape;
}

// Exporters store equal tensors once, as they do a new model's zero biases. But a module that is applied twice shares
// its matrix too, and a batch norm in training mode comes from an export that merges nothing.
std::string Reading::name_parameter(const Term& term, bool is_resized) {
  const Folded& folded = *term.constant;
  if (!parameters_.contains(folded.name)) return folded.name;
  if (!context.is_plain) return constants.is_merged(folded) || is_resized ? layer_ + "." + folded.name : folded.name;
  const bool is_product = is_operator_in(node_->op, "Conv Gemm MatMul");
  const auto follows_tie = [&](const std::string& name) { return terms.contains(name) && terms.at(name).follows_tie; };
  const bool is_shared = folded.is_initializer && !is_resized &&
                         (is_product ? term.role == "weight" || is_tied_
                                     : node_->outputs.size() > 1 || std::ranges::any_of(node_->inputs, follows_tie));
  is_tied_ = is_tied_ || (is_shared && term.role == "weight");
  return is_shared ? folded.name : first_free(fmt::format("{}.{}", layer_, term.role), parameters_);
}

Tensor Reading::declare(const Term& term, const Shape& shape, std::optional<double> momentum) {
  const Folded& folded = *term.constant;
  if (folded.from_batch) throw InputError("an input that is made from the batch size");
  const bool is_weight = term.is_learned;
  const bool is_resized = volume(shape) != folded.tensor->size();
  if (!is_weight && folded.is_uniform()) return builder.constant(shape, folded.tensor->at(0));
  const std::string name =
      is_weight ? name_parameter(term, is_resized) : fmt::format("{} {}", folded.name, to_string(shape));
  if (const Tensor shared = builder.find(name)) return ops::reshape(shared, shape);
  parameters_.insert(name);
  Builder::Parameter parameter{.name = name,
                               .shape = shape,
                               .learned = !momentum,
                               .is_constant = !is_weight || (momentum && context.is_plain && !folded.is_initializer),
                               .follows_classes = term.is_of_head,
                               .momentum = momentum.value_or(0)};
  if (is_resized) {
    own_classes_ = folded.tensor->size() * context.classes.value_or(0) / volume(shape);
    parameter.deviation = shape.size() > 1 ? 0.01 : 0;
    parameter.mean = shape.size() == 1 && (term.role == "weight" || term.role == "running_var") ? 1 : 0;
    return builder.declare(parameter);
  }
  if (is_weight) {
    parameter.elements = {folded.tensor, &folded.tensor->reals};
  } else {
    parameter.value = constants.values(folded, shape);
  }
  const auto is_finite = [](float value) { return std::isfinite(value); };
  if (is_weight && (folded.tensor->is_integer || !std::ranges::all_of(folded.tensor->reals, is_finite)))
    throw InputError("'{}', which is not finite floating-point numbers", name);
  // A plain file's filters and matrices are saved as they are used.
  if (folded.is_initializer && (!context.is_plain || (shape.size() == 1 && name == folded.name)))
    parameter.stored_shape = folded.stored_shape;
  return builder.declare(parameter);
}

Tensor Reading::shaped(const Term& term, const Shape& shape) {
  if (term.constant != nullptr && !term.is_transposed) return declare(term, shape);
  if (term.constant != nullptr)
    return ops::reshape(ops::permute(declare(term, term.constant->tensor->shape), {1, 0}), shape);
  Tensor& view = views_[{term.tensor.id(), shape}];
  if (view) return view;
  // A plain file's layers start with their own op, and so a report lists them by that.
  builder.layer(context.is_plain ? term.layer : layer_);
  view = ops::reshape(is_floating(term.tensor.type()) ? term.tensor : cast(term.tensor, ElementType::Float32), shape);
  builder.layer(layer_);
  return view;
}

Term Reading::for_one_sample(Term term, int from_end, int64_t before) {
  const int64_t dim = std::ssize(term.shape) + from_end;
  if (dim < 0 || term.shape[dim] == 1) return term;
  const Shape whole = term.shape;
  if (whole[dim] % (before * context.file_batch) != 0) throw mixes_samples();
  term.shape[dim] /= context.file_batch;
  if (term.constant != nullptr && !term.is_transposed) {
    term.constant = &constants.for_one_sample(*term.constant, volume({whole.begin(), whole.begin() + dim}) * before,
                                              context.file_batch, term.shape);
    return term;
  }
  if (!term.repeated.contains(from_end)) throw mixes_samples();
  term.tensor = ops::slice(shaped(term, whole), from_end, 0, term.shape[dim]);
  return term;
}

Alignment Reading::align(std::vector<Term> operands, const std::vector<int>& axes) {
  Alignment aligned{std::move(operands)};
  for (const Term& term : aligned.terms) aligned.rank = std::max(aligned.rank, term.shape.size());
  const auto rank = static_cast<int>(aligned.rank);
  for (const Term& term : aligned.terms) {
    if (!term.varies) continue;
    const BatchAxis own{term.batch.dim < 0 ? -1 : term.batch.dim + rank - static_cast<int>(term.shape.size()),
                        term.batch.before};
    if ((aligned.varies && own != aligned.batch) || (own.dim >= 0 && std::ranges::count(axes, own.dim - rank) > 0))
      throw mixes_samples();
    aligned.varies = true;
    aligned.batch = own;
  }
  aligned.replaces_first = rank > 0 && std::ranges::count(axes, -rank) == 0;
  for (Term& term : aligned.terms) {
    if (!term.varies && aligned.batch.dim >= 0)
      term = for_one_sample(term, aligned.batch.dim - rank, aligned.batch.before);
    aligned.replaces_first = aligned.replaces_first && padded_to(sample_shape(term), aligned.rank).front() == 1;
  }
  return aligned;
}

Tensor Reading::enter(const Alignment& aligned, size_t i) {
  const Term& term = aligned.terms[i];
  Shape shape = padded_to(sample_shape(term), aligned.rank + (aligned.replaces_first ? 0 : 1));
  if (term.varies) shape[0] = context.samples;
  // A parameter keeps its own shape where it can.
  if (!aligned.varies && !aligned.replaces_first && aligned.terms.size() == 1) shape.erase(shape.begin());
  return shaped(term, shape);
}

Tensor Reading::enter_broadcast(const Alignment& aligned, size_t i) {
  const Term& term = aligned.terms[i];
  if (term.varies) return enter(aligned, i);
  return shaped(term, {std::ranges::find_if(term.shape, [](int64_t extent) { return extent > 1; }), term.shape.end()});
}

Term Reading::leave(const Alignment& aligned, Tensor tensor) const {
  Term term{padded_to(tensor.shape(), std::max(aligned.rank, tensor.shape().size())), tensor, nullptr, aligned.varies,
            aligned.batch};
  if (term.shape.size() > aligned.rank) term.shape.erase(term.shape.begin());
  if (aligned.replaces_first) term.shape[0] = 1;
  if (term.batch.dim >= 0) term.shape[term.batch.dim] *= context.file_batch;
  term.is_learned = std::ranges::any_of(aligned.terms, &Term::is_learned);
  term.is_integer = std::ranges::all_of(aligned.terms, &Term::is_integer);
  term.layer = layer_;
  return term;
}

Term Reading::reshaped(Term term, const Shape& shape) const {
  const Shape old = std::exchange(term.shape, shape);
  term.repeated.clear();
  if (term.batch.dim < 0) return term;
  const int64_t before = volume({old.begin(), old.begin() + term.batch.dim}) * term.batch.before;
  int64_t earlier = 1;
  for (int dim = 0; dim < std::ssize(shape); earlier *= shape[dim++]) {
    if (before % earlier != 0 || earlier * shape[dim] % (before * context.file_batch) != 0) continue;
    term.batch = {dim, before / earlier};
    return term;
  }
  throw mixes_samples();
}

}  // namespace soybean
