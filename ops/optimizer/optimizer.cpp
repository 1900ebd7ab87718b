#include "ops/optimizer/optimizer.h"

#include <memory>
#include <string>

#include <fmt/format.h>

#include "engine/graph/graph.h"
#include "ops/kernels/parameter_op.h"
#include "ops/optimizer/optimizer_body.h"
#include "ops/optimizer/update_op.h"

namespace soybean {
namespace {

template <typename Body>
void add_node(const char* name, const Signature& signature, const Body& body, const Tensors& inputs) {
  const Tensor parameter = inputs.front();
  if (body.scaled) {
    parameter.graph().apply_to(parameter, std::make_shared<ParameterOp<Body>>(name, signature, body), inputs);
  } else {
    parameter.graph().apply_to(parameter, std::make_shared<ParameterOp<Body, UpdateOp>>(name, signature, body), inputs);
  }
}

template <typename Rule>
void add_update(const char* name, const UpdateSettings& numbers, double flops, Tensor parameter, Tensor gradient,
                const UpdateOptions& options) {
  std::vector<const char*> states(Rule::kStates.begin(), Rule::kStates.end());
  if (options.ema > 0) states.push_back(kAverageState);
  Tensors inputs = {parameter, gradient};
  std::string operands;
  for (const char* state : states) {
    inputs.push_back(parameter.graph().state(parameter, state));
    operands += fmt::format(", {}[...]", state);
  }
  const auto scaled = static_cast<bool>(options.factor);
  Signature signature(fmt::format("w[...], g[...]{0}{1} -> w[...]{0}", operands, scaled ? ", factor[]" : ""));
  signature.overwrites("w").type("w", ElementType::Float32).any_float().flops(flops);
  for (const char* state : states) signature.overwrites(state).type(state, ElementType::Float32);
  const bool is_collected = parameter.graph().tensor(gradient.id()).kind == TensorKind::State;
  if (is_collected) signature.type("g", ElementType::Float32);
  if (scaled) {
    inputs.push_back(options.factor);
    signature.type("factor", ElementType::Float32);
  }
  if (options.ema == 0)
    return add_node(name, signature,
                    UpdateBody<Rule, false>{numbers, options.lr_scale, scaled, options.settings, 0, is_collected},
                    inputs);
  add_node(name, signature,
           UpdateBody<Rule, true>{numbers, options.lr_scale, scaled, options.settings,
                                  static_cast<float>(1 - options.ema), is_collected},
           inputs);
}

template <typename AnyAdam>
UpdateSettings settings_of(const AnyAdam& adam, float UpdateSettings::*decay) {
  UpdateSettings numbers{.gradient_weight = static_cast<float>(1 - adam.beta1),
                         .square_weight = static_cast<float>(1 - adam.beta2),
                         .eps = static_cast<float>(adam.eps)};
  numbers.*decay = static_cast<float>(adam.weight_decay);
  return numbers;
}

}  // namespace

void update(const Sgd& sgd, Tensor parameter, Tensor gradient, const UpdateOptions& options) {
  const UpdateSettings numbers{.l2 = static_cast<float>(sgd.weight_decay),
                               .gradient_weight = static_cast<float>(1 - sgd.dampening),
                               .momentum = static_cast<float>(sgd.momentum),
                               .nesterov = sgd.nesterov ? 1.0F : 0.0F};
  if (sgd.momentum == 0) return add_update<PlainSgdRule>("sgd", numbers, 4, parameter, gradient, options);
  add_update<MomentumRule>("sgd", numbers, 8, parameter, gradient, options);
}

void update(const AdamW& adamw, Tensor parameter, Tensor gradient, const UpdateOptions& options) {
  add_update<AdamRule>("adamw", settings_of(adamw, &UpdateSettings::weight_decay), 14, parameter, gradient, options);
}

void update(const Adam& adam, Tensor parameter, Tensor gradient, const UpdateOptions& options) {
  add_update<AdamRule>("adam", settings_of(adam, &UpdateSettings::l2), 14, parameter, gradient, options);
}

}  // namespace soybean
