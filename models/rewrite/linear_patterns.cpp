#include "models/rewrite/patterns.h"
#include "ops/kernels/form.h"
#include "ops/ops.h"

namespace soybean {

std::optional<Match> match_head(Tensor root, const TensorReaders& readers) {
  const Node& node = root.graph().producer(root.id());
  if (node.inputs.size() != 3 || form_of(input_of(root, 1)).kind != Form::Kind::LabelScores) return std::nullopt;
  const Tensor scores = input_of(input_of(root, 1));
  const Form form = form_of(scores);
  if (form.kind != Form::Kind::Linear || form.dims[0] != 1 || scores.shape().size() < 3 ||
      readers[scores.id()].size() > 1)
    return std::nullopt;
  return Match{{input_of(scores), input_of(scores, 1), input_of(root)},
               [](const Tensors& in) { return ops::head_losses(in[0], in[1], in[2]); }};
}

std::optional<Match> match_scaled_linear(Tensor root, const TensorReaders& readers) {
  const Form scaling = form_of(root);
  if (scaling.kind != Form::Kind::Scale) return std::nullopt;
  const Tensor product = input_of(root);
  const Form form = form_of(product);
  if (form.kind != Form::Kind::Linear || form.dims[0] != 1 || input_of(product, 1).shape().size() != 2 ||
      readers[product.id()].size() > 1 || input_of(product).shape().back() >= product.shape().back())
    return std::nullopt;
  return Match{{input_of(product), input_of(product, 1)},
               [factor = scaling.value(1, 0)](const Tensors& in) { return linear(scale(in[0], factor), in[1]); }};
}

std::optional<Match> match_parts(Tensor root, const TensorReaders& readers, FunctionRef<bool(Tensor)> may_reshape) {
  const Shape shape = root.shape();
  const auto is_read_once = [&](Tensor x) { return readers[x.id()].size() == 1; };
  if (form_of(root).kind != Form::Kind::Reshape || !is_read_once(root) || !readers[root.id()][0]) return std::nullopt;
  const Form cut = form_of(readers[root.id()][0]);
  if (cut.kind != Form::Kind::Unbind || cut.dims[0] + 2 != std::ssize(shape)) return std::nullopt;
  const int64_t parts = shape[shape.size() - 2];
  const int64_t width = shape.back();

  const Tensor whole = input_of(root);
  const bool has_bias = form_of(whole).kind == Form::Kind::Add;
  const Tensor product = has_bias ? input_of(whole) : whole;
  const Form form = form_of(product);
  if (form.kind != Form::Kind::Linear || !is_read_once(whole) || !is_read_once(product)) return std::nullopt;
  const Tensor weight = input_of(product, 1);
  const Tensor bias = has_bias ? input_of(whole, 1) : Tensor();
  Shape joined = input_of(product).shape();
  const int64_t features = std::exchange(joined.back(), width);
  joined.insert(joined.end() - 1, parts);
  const auto is_free = [&](Tensor x) { return may_reshape(x) && is_read_once(x); };
  if (joined != shape || !is_free(weight) || (has_bias && (!is_free(bias) || bias.shape() != Shape{parts * width})))
    return std::nullopt;

  const bool inputs_first = form.dims[0] == 0;
  const auto build = [=](const Tensors& in) {
    const Tensor y = inputs_first ? ops::project(in[0], in[1]) : ops::linear_in_parts(in[0], in[1]);
    return in[2] ? ops::plus(y, in[2]) : y;
  };
  Match match{{input_of(product), weight, bias}, build};
  match.reshaped[1] = inputs_first ? Shape{features, parts, width} : Shape{parts, width, features};
  if (has_bias) match.reshaped[2] = {parts, width};
  return match;
}

}  // namespace soybean
