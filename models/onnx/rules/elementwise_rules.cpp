#include <cmath>
#include <numeric>

#include "models/onnx/attributes.h"
#include "models/onnx/reading.h"
#include "ops/ops.h"

namespace soybean {

namespace {

using PairOp = Tensor (*)(Tensor, Tensor);

Term map_term(Reading& r, const std::function<Tensor(Tensor)>& op) {
  const Alignment aligned = r.align({r.input(0)});
  return r.leave(aligned, op(r.enter(aligned, 0)));
}

OnnxRule unary_rule(const char* attributes, std::function<Tensor(const Reading&, Tensor)> op) {
  return rule_of(attributes,
                 [op = std::move(op)](Reading& r) { return map_term(r, [&](Tensor x) { return op(r, x); }); });
}

OnnxRule function_rule(Tensor (*op)(Tensor)) {
  return unary_rule("", [op](const Reading& /*r*/, Tensor x) { return op(x); });
}

/// A single number keeps to the cheap ops of one input.
Tensor scaled_or_times(Tensor a, Tensor b) {
  for (const auto& [x, factor] : {std::pair(a, b), {b, a}}) {
    const TensorInfo& info = factor.graph().tensor(factor.id());
    if (info.kind == TensorKind::Constant && info.shape.empty()) return scale(x, info.value);
  }
  return ops::times(a, b);
}

/// Whether it is a parameter of shape [c, 1, 1] or [1, c, 1, 1].
bool is_channel_parameter(const Term& term) {
  return term.constant != nullptr && term.is_learned && term.shape.size() >= 3 &&
         term.shape.end()[-3] == volume(term.shape);
}

/// With `trains`, an initialiser of several numbers that meets something learned is a parameter.
Term combine_terms(Reading& r, PairOp op, bool trains) {
  std::vector<Term> operands;
  for (size_t i = 0; i < std::max<size_t>(r.node().inputs.size(), 1); ++i) operands.push_back(r.input(i));
  // In a plain file, a vector that a value is subtracted from is a bias too.
  const bool subtracts = r.context.is_plain && r.node().op == "Sub";
  const bool may_train =
      (trains || (subtracts && !operands[0].varies)) &&
      (std::ranges::any_of(operands, &Term::is_learned) || std::ranges::none_of(operands, &Term::varies));
  for (size_t i = 0; i < operands.size(); ++i) {
    if (may_train && (volume(operands[i].shape) > 1 || (!r.context.is_plain && r.context.head.contains(&r.node()))))
      operands[i] = r.parameter(i, r.node().op == "Mul" ? "weight" : "bias");
  }
  const Alignment aligned = r.align(operands);
  // A plain file's images take their parameters as a model file's bias and scale do.
  const auto is_per_channel = [&](size_t i) {
    return r.context.is_plain && aligned.varies && is_channel_parameter(operands[i]);
  };
  Tensor y;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!is_per_channel(i)) y = y ? op(y, r.enter_broadcast(aligned, i)) : r.enter_broadcast(aligned, i);
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!is_per_channel(i)) continue;
    const Tensor vector = r.as_vector(operands[i]);
    y = r.node().op == "Mul" ? ops::multiply_channels(y, vector) : add_bias(subtracts ? scale(y, -1) : y, vector);
  }
  return r.leave(aligned, y);
}

OnnxRule pair_rule(PairOp op, bool trains = false) {
  return rule_of("", [=](Reading& r) { return combine_terms(r, op, trains); });
}

OnnxRule comparison_rule(PairOp op) {
  return rule_of("", [=](Reading& r) {
    Term y = combine_terms(r, op, false);
    y.is_integer = true;
    return y;
  });
}

SampleDraw* draw_at(Reading& r, size_t i) {
  const auto found = r.node().has_input(i) ? r.draws.find(r.node().inputs[i]) : r.draws.end();
  return found != r.draws.end() ? &found->second : nullptr;
}

/// It gives no term, since only a stochastic depth may read it.
std::vector<Term> pass_draw(Reading& r, const SampleDraw& draw) {
  r.draws[r.node().outputs.front()] = draw;
  return {};
}

std::vector<Term> read_draw(Reading& r) {
  const Term like = r.input(0);
  if (like.shape.empty() || like.shape[0] != r.context.file_batch || volume(like.shape) != like.shape[0])
    throw InputError("random numbers that are not one for each sample");
  if (r.node().op != "Bernoulli") return pass_draw(r, {});
  if (like.constant == nullptr || !like.constant->is_uniform()) throw InputError("chances that are not one number");
  return pass_draw(r, {r.constant(0).at(0)});
}

/// `rule`, unless the first input is a draw, which `change` then makes another of.
OnnxRule or_on_draw(const OnnxRule& rule, const std::function<bool(SampleDraw&, const Reading&)>& change) {
  const auto read = [own = rule.read, change](Reading& r) {
    if (draw_at(r, 0) == nullptr) return own(r);
    SampleDraw draw = *draw_at(r, 0);
    if (!change(draw, r)) throw InputError("random numbers that are not a stochastic depth's");
    return pass_draw(r, draw);
  };
  return {rule.attributes, read};
}

Term read_multiply(Reading& r) {
  const size_t side = draw_at(r, 0) != nullptr ? 0 : 1;
  const SampleDraw* draw = draw_at(r, side);
  if (draw == nullptr || !draw->keep) return combine_terms(r, scaled_or_times, true);
  const Alignment aligned = r.align({r.input(1 - side)});
  if (!aligned.varies || !aligned.replaces_first || aligned.batch.dim > 0)
    throw InputError("a stochastic depth on what is not a batch of samples");
  Tensor y = r.enter(aligned, 0);
  if (r.builder.training() && *draw->keep < 1) y = ops::stochastic_depth(y, 1 - *draw->keep, r.node().outputs.front());
  const double left = *draw->keep * draw->scale;
  return r.leave(aligned, std::abs(left - 1) < 1e-6 ? y : scale(y, left));
}

Tensor whole_part(Tensor x) { return cast(cast(x, ElementType::Int32), ElementType::Float32); }

Term read_divide(Reading& r) {
  Term y = combine_terms(r, ops::divide, false);
  if (y.is_integer) throw InputError("whole numbers");
  return y;
}

Term read_cast(Reading& r) {
  const int64_t type = r.node().integer("to", 0);
  Term x = r.input(0);
  if (type == kOnnxBool) {
    x = map_term(r, [](Tensor value) { return ops::less(ops::number_like(value, 0), ops::abs(value)); });
  } else if (type != kOnnxInt32 && type != kOnnxInt64 && !is_onnx_real(type)) {
    throw InputError("to={}", type);
  } else if (!is_onnx_real(type) && !x.is_integer) {
    x = map_term(r, whole_part);
  }
  x.is_integer = !is_onnx_real(type);
  return x;
}

Term read_is_nan(Reading& r) {
  Term y = map_term(r, [](Tensor x) { return ops::equal(ops::equal(x, x), ops::number_like(x, 0)); });
  y.is_integer = true;
  y.is_of_softmax = r.input(0).is_of_softmax;
  return y;
}

Term read_where(Reading& r) {
  // PyTorch turns the NaN of a masked row's softmax into the zeros that ours gives by itself.
  const Term condition = r.input(0);
  const Folded* instead = r.input(1).constant;
  if (condition.is_of_softmax && condition.is_integer && instead != nullptr && instead->tensor->size() == 1 &&
      instead->tensor->at(0) == 0 && r.input(2).shape == condition.shape)
    return r.input(2);
  const Alignment aligned = r.align({r.input(0), r.input(1), r.input(2)});
  const Tensors in = {r.enter_broadcast(aligned, 0), r.enter_broadcast(aligned, 1), r.enter_broadcast(aligned, 2)};
  return r.leave(aligned, ops::where(in[0], in[1], in[2]));
}

Term read_prelu(Reading& r) {
  const Alignment aligned = r.align({r.input(0), r.parameter(1)});
  const Tensor x = r.enter(aligned, 0);
  return r.leave(aligned, ops::prelu(x, r.enter_broadcast(aligned, 1)));
}

Tensor read_dropout_node(const Reading& r, Tensor x) {
  const double p = as_typed(r.number("ratio", 1).value_or(0.5));
  if (!(p >= 0 && p <= 1)) throw InputError("ratio={}", p);
  return r.builder.training() && p > 0 ? dropout(x, p, r.context.is_plain ? r.layer() : r.node().outputs.front()) : x;
}

/// max(x, 0) + log(1 + exp(-|x|)), spelt so that the slope at 0 is a half.
Tensor softplus(Tensor x) {
  const Tensor size = ops::abs(x);
  return ops::plus(scale(ops::plus(x, size), 0.5),
                   ops::log(ops::plus(ops::exp(scale(size, -1)), ops::number_like(x, 1))));
}

double real_of(const Reading& r, const char* key, float fallback) {
  return r.node().get<float>(key).value_or(fallback);
}

Tensor hard_sigmoid(const Reading& r, Tensor x, double slope, double middle) {
  // A plain file's images take one pass for both numbers.
  const bool is_one_pass = r.context.is_plain && x.graph().tensor(x.id()).order == StorageOrder::ChannelsLast;
  return clip(is_one_pass ? affine(x, {slope}, {middle}) : ops::plus(scale(x, slope), ops::number_like(x, middle)), 0,
              1);
}

OnnxRules activation_rules() {
  using R = const Reading&;
  return {
      {"Relu", function_rule(relu)},
      {"Sigmoid", function_rule(sigmoid)},
      {"Tanh", function_rule(tanh)},
      {"Exp", function_rule(ops::exp)},
      {"Log", function_rule(ops::log)},
      {"Sqrt", function_rule(ops::sqrt)},
      {"Erf", function_rule(ops::erf)},
      {"Abs", function_rule(ops::abs)},
      {"HardSwish", unary_rule("", [](R r, Tensor x) { return ops::times(x, hard_sigmoid(r, x, 1.0 / 6, 0.5)); })},
      {"Softplus", function_rule(softplus)},
      {"Mish", function_rule([](Tensor x) { return ops::times(x, tanh(softplus(x))); })},
      {"Neg", function_rule([](Tensor x) { return scale(x, -1); })},
      {"Reciprocal", function_rule([](Tensor x) { return ops::divide(ops::number_like(x, 1), x); })},
      {"Not", function_rule([](Tensor x) { return ops::equal(x, ops::number_like(x, 0)); })},
      {"Swish", unary_rule("alpha=1", [](R /*r*/, Tensor x) { return ops::silu(x); })},
      {"Gelu", unary_rule("approximate=none approximate=tanh",
                          [](R r, Tensor x) {
                            return r.node().get<std::string>("approximate") == "tanh" ? ops::gelu_tanh(x)
                                                                                      : ops::gelu(x);
                          })},
      {"Elu", unary_rule("alpha", [](R r, Tensor x) { return ops::elu(x, real_of(r, "alpha", 1)); })},
      {"LeakyRelu", unary_rule("alpha", [](R r, Tensor x) { return leaky_relu(x, real_of(r, "alpha", 0.01F)); })},
      {"Clip", unary_rule("min max",
                          [](R r, Tensor x) {
                            return clip(x, r.number("min", 1).value_or(-INFINITY),
                                        r.number("max", 2).value_or(INFINITY));
                          })},
      {"HardSigmoid", unary_rule("alpha beta",
                                 [](R r, Tensor x) {
                                   return hard_sigmoid(r, x, real_of(r, "alpha", 0.2F), real_of(r, "beta", 0.5F));
                                 })},
      {"Dropout", unary_rule("ratio seed", read_dropout_node)},
      {"PRelu", rule_of("", read_prelu)},
  };
}

}  // namespace

OnnxRules elementwise_rules() {
  const auto less_than_chance = [](SampleDraw& draw, const Reading& r) {
    return !std::exchange(draw.keep, std::clamp(r.number("", 1).value_or(0), 0.0, 1.0));
  };
  const auto divided = [](SampleDraw& draw, const Reading& r) {
    draw.scale /= r.number("", 1).value_or(1);
    return draw.keep.has_value();
  };
  OnnxRules rules = {
      {"Add", pair_rule(ops::plus, true)},
      {"Sum", pair_rule(ops::plus, true)},
      {"Sub", pair_rule(ops::minus)},
      {"Mul", rule_of("", read_multiply)},
      {"Div", or_on_draw(rule_of("", read_divide), divided)},
      {"Pow", rule_of("",
                      [](Reading& r) {
                        if (r.input(0).is_integer) throw InputError("whole numbers");
                        return combine_terms(r, ops::power, false);
                      })},
      {"Min", pair_rule(ops::minimum)},
      {"Max", pair_rule(ops::maximum)},
      {"And", pair_rule(ops::minimum)},
      {"Or", pair_rule(ops::maximum)},
      {"Equal", comparison_rule(ops::equal)},
      {"Less", or_on_draw(comparison_rule(ops::less), less_than_chance)},
      {"LessOrEqual", comparison_rule(ops::less_equal)},
      {"Greater", comparison_rule([](Tensor a, Tensor b) { return ops::less(b, a); })},
      {"GreaterOrEqual", comparison_rule([](Tensor a, Tensor b) { return ops::less_equal(b, a); })},
      {"IsNaN", rule_of("", read_is_nan)},
      {"Where", rule_of("", read_where)},
      {"Cast", or_on_draw(rule_of("to saturate round_mode", read_cast),
                          [](const SampleDraw& draw, const Reading& /*r*/) { return draw.keep.has_value(); })},
      {"Identity", rule_of("", [](Reading& r) { return r.input(0); })},
      {"RandomUniformLike", {"dtype seed low=0 high=1", read_draw}},
      {"Bernoulli", {"dtype seed", read_draw}},
  };
  rules.merge(activation_rules());
  return rules;
}

}  // namespace soybean
