#include "models/onnx/general/reading.h"

#include <algorithm>
#include <cmath>

#include "engine/core/text.h"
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
  layer_ = printable(node.name.empty() ? node.outputs.front() : node.name);
  const auto term = node.has_input(1) ? terms.find(node.inputs[1]) : terms.end();
  const Folded* weight = term != terms.end() ? term->second.constant
                         : node.has_input(1) ? constants.find(node.inputs[1])
                                             : nullptr;
  if (weight != nullptr && weight->name.ends_with(".weight") && weight->name != ".weight")
    layer_ = weight->name.substr(0, weight->name.rfind('.'));
  builder.layer(layer_);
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
  term.is_of_head = context.head.contains(node_) && classes_dim < std::ssize(term.shape);
  if (term.is_of_head && context.classes) term.shape[classes_dim] = *context.classes;
  return term;
}

Term Reading::parameter(size_t i) const {
  const Term term = input(i);
  return term.constant != nullptr && constants.may_train(*term.constant)
             ? weight(i, std::max(static_cast<int>(term.shape.size()) - 1, 0))
             : term;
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

Shape Reading::sample_shape(const Term& term) const {
  Shape shape = term.shape;
  if (term.batch.dim >= 0) shape[term.batch.dim] /= context.file_batch;
  return shape;
}

Tensor Reading::declare(const Term& term, const Shape& shape, bool is_statistic) {
  const Folded& folded = *term.constant;
  if (folded.from_batch) throw InputError("an input that is made from the batch size");
  const bool is_weight = term.is_learned || is_statistic;
  const bool is_resized = volume(shape) != folded.tensor->size();
  if (!is_weight && folded.is_uniform()) return builder.constant(shape, folded.tensor->at(0));
  std::string name = is_weight ? folded.name : fmt::format("{} {}", folded.name, to_string(shape));
  if (is_weight && builder.find(name) && (constants.is_merged(folded) || is_resized)) name = layer_ + "." + name;
  if (const Tensor shared = builder.find(name)) return ops::reshape(shared, shape);
  Builder::Parameter parameter{.name = name,
                               .shape = shape,
                               .learned = !is_statistic,
                               .is_constant = !is_weight,
                               .follows_classes = term.is_of_head};
  if (is_resized) {
    parameter.deviation = shape.size() > 1 ? 0.01 : 0;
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
  if (folded.is_initializer) parameter.stored_shape = folded.stored_shape;
  return builder.declare(parameter);
}

Tensor Reading::shaped(const Term& term, const Shape& shape, bool is_statistic) {
  if (term.constant != nullptr && !term.is_transposed) return declare(term, shape, is_statistic);
  if (term.constant != nullptr)
    return ops::reshape(ops::permute(declare(term, term.constant->tensor->shape, false), {1, 0}), shape);
  Tensor& view = views_[{term.tensor.id(), shape}];
  if (!view)
    view = ops::reshape(is_floating(term.tensor.type()) ? term.tensor : cast(term.tensor, ElementType::Float32), shape);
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

Alignment Reading::frame(std::vector<Term> operands, const std::vector<int>& axes) {
  Alignment frame{std::move(operands)};
  for (const Term& term : frame.terms) frame.rank = std::max(frame.rank, term.shape.size());
  const auto rank = static_cast<int>(frame.rank);
  for (const Term& term : frame.terms) {
    if (!term.varies) continue;
    const BatchPlace own{term.batch.dim < 0 ? -1 : term.batch.dim + rank - static_cast<int>(term.shape.size()),
                         term.batch.before};
    if ((frame.varies && own != frame.batch) || (own.dim >= 0 && std::ranges::count(axes, own.dim - rank) > 0))
      throw mixes_samples();
    frame.varies = true;
    frame.batch = own;
  }
  frame.replaces_first = rank > 0 && std::ranges::count(axes, -rank) == 0;
  for (Term& term : frame.terms) {
    if (!term.varies && frame.batch.dim >= 0) term = for_one_sample(term, frame.batch.dim - rank, frame.batch.before);
    frame.replaces_first = frame.replaces_first && padded_to(sample_shape(term), frame.rank).front() == 1;
  }
  return frame;
}

Tensor Reading::enter(const Alignment& frame, size_t i) {
  const Term& term = frame.terms[i];
  Shape shape = padded_to(sample_shape(term), frame.rank + (frame.replaces_first ? 0 : 1));
  if (term.varies) shape[0] = context.samples;
  // A parameter keeps its own shape where it can.
  if (!frame.varies && !frame.replaces_first && frame.terms.size() == 1) shape.erase(shape.begin());
  return shaped(term, shape);
}

Tensor Reading::enter_broadcast(const Alignment& frame, size_t i) {
  const Term& term = frame.terms[i];
  if (term.varies) return enter(frame, i);
  return shaped(term, {std::ranges::find_if(term.shape, [](int64_t extent) { return extent > 1; }), term.shape.end()});
}

Term Reading::leave(const Alignment& frame, Tensor tensor) const {
  Term term{padded_to(tensor.shape(), std::max(frame.rank, tensor.shape().size())), tensor, nullptr, frame.varies,
            frame.batch};
  if (term.shape.size() > frame.rank) term.shape.erase(term.shape.begin());
  if (frame.replaces_first) term.shape[0] = 1;
  if (term.batch.dim >= 0) term.shape[term.batch.dim] *= context.file_batch;
  term.is_learned = std::ranges::any_of(frame.terms, &Term::is_learned);
  term.is_integer = std::ranges::all_of(frame.terms, &Term::is_integer);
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
