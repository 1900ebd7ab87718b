#include "ops/broadcast/broadcast.h"

#include <algorithm>

#include "engine/core/error.h"
#include "engine/program/repeat.h"
#include "ops/activation/self_gate.h"
#include "ops/bias/bias.h"
#include "ops/kernels/chain.h"
#include "ops/kernels/mapping.h"

namespace soybean::ops {

namespace {

/// The sum or the product of two tensors of one shape, which the kernel that computes either can take over.
class PairOfLike final : public SingleStep, public FormedOp, public RepeatableOp {
 public:
  explicit PairOfLike(ChainStep::Kind kind) : kind_(kind) {}

  std::string name() const override { return adds() ? "add" : "multiply"; }
  Form form() const override {
    return adds() ? Form{Form::Kind::Add, std::plus<>()} : Form{Form::Kind::Multiply, std::multiplies<>()};
  }
  Signature signature() const override {
    return Signature("a[...], b[...] -> y[...]").in_place("y", "a").any_order().any_float();
  }
  std::optional<ChainStep> step(size_t /*input*/) const override { return ChainStep{kind_}; }

  Tensors gradient(const GradientArgs& args) const override {
    if (adds()) return {args.dy(), args.dy()};
    const auto [a, b] = args.inputs<2>();
    Tensors gradients(2);
    if (args.wants(1)) gradients[1] = apply_op<PairOfLike>({args.dy(), a}, kind_);
    if (args.wants(0)) gradients[0] = apply_op<PairOfLike>({args.dy(), b}, kind_);
    return gradients;
  }

 private:
  bool adds() const { return kind_ == ChainStep::Kind::Add; }

  ChainStep::Kind kind_;
};

/// x lined up with the end of `output`. A batch keeps its index even when it has one sample, so that every size of it
/// can have the same plan.
Indexed lined_up(const std::string& name, Tensor x, const IndexNames& output) {
  const TensorInfo& info = x.graph().tensor(x.id());
  Indexed operand = indexed(name, x);
  for (size_t dim = 0; dim < operand.dims.size(); ++dim) {
    const bool is_batch = dim < info.roles.size() && info.roles[dim] == IndexRole::Batch;
    operand.dims[dim] =
        info.shape[dim] > 1 || is_batch ? output[output.size() - operand.dims.size() + dim] : kUnitIndex;
  }
  return operand;
}

Tensor broadcast(const char* name, Formula::Kind kind, const Tensors& inputs, Form::Kind form = Form::Kind::Other,
                 Shape shape = {}) {
  const bool expands = !shape.empty();
  for (const Tensor& input : inputs) shape = broadcast_shape(shape, input.shape());
  const IndexNames names = plain_indices(shape.size());
  Mapping mapping{name, {kind}, {}, {"y", names}, shape};
  for (const Tensor& input : inputs) {
    Indexed& operand =
        mapping.inputs.emplace_back(lined_up(std::string(1, "abc"[mapping.inputs.size()]), input, names));
    for (size_t dim = 0; dim < operand.dims.size(); ++dim) {
      if (input.shape()[dim] != shape[shape.size() - operand.dims.size() + dim]) operand.dims[dim] = kUnitIndex;
    }
  }
  for (size_t dim = 0; dim < names.size(); ++dim) {
    const bool is_shown =
        std::ranges::any_of(mapping.inputs, [&](const Indexed& input) { return input.find(names[dim]) >= 0; });
    if (!is_shown && !(expands && (dim == 0 || shape[dim] > 1))) mapping.output.dims[dim] = kUnitIndex;
  }
  const auto whole = std::ranges::find(inputs, shape, &Tensor::shape);
  if (whole != inputs.end()) mapping.output.order = mapping.inputs[whole - inputs.begin()].order;
  Form described{form};
  if (inputs.size() <= 2)
    described.value = [kind](double a, double b) {
      return Formula{kind}(static_cast<float>(a), static_cast<float>(b), 0);
    };
  return apply_mapping(mapping, inputs, described);
}

bool are_like_values(Tensor a, Tensor b) {
  const auto is_value = [](Tensor x) { return x.graph().tensor(x.id()).kind == TensorKind::Value; };
  return a.shape() == b.shape() && is_value(a) && is_value(b) &&
         a.graph().tensor(a.id()).is_batched() == b.graph().tensor(b.id()).is_batched();
}

/// Whether `gate` has a value for each channel of each of the images.
bool gates_images(Tensor images, Tensor gate) {
  const TensorInfo& x = images.graph().tensor(images.id());
  const TensorInfo& g = gate.graph().tensor(gate.id());
  return x.shape.size() == 4 && x.order == StorageOrder::ChannelsLast && x.is_batched() && g.is_batched() &&
         x.shape != g.shape && g.shape == Shape{x.shape[0], x.shape[1], 1, 1};
}

bool is_last_bias(Tensor x, Tensor b) {
  return b.shape().size() == 1 && x.shape().size() > 1 && b.shape()[0] > 1 && b.shape()[0] == x.shape().back() &&
         indexed("x", x).order == StorageOrder::RowMajor;
}

}  // namespace

Shape broadcast_shape(const Shape& a, const Shape& b) {
  Shape both = a.size() > b.size() ? a : b;
  const Shape& shorter = a.size() > b.size() ? b : a;
  for (size_t dim = 0; dim < shorter.size(); ++dim) {
    int64_t& extent = both[both.size() - shorter.size() + dim];
    if (extent != shorter[dim] && extent != 1 && shorter[dim] != 1)
      throw InputError("shapes {} and {}, which do not broadcast", to_string(a), to_string(b));
    if (extent == 1) extent = shorter[dim];
  }
  return both;
}

Tensor plus(Tensor a, Tensor b) {
  if (are_like_values(a, b)) return apply_op<PairOfLike>({a, b}, ChainStep::Kind::Add);
  if (is_last_bias(b, a)) std::swap(a, b);
  return is_last_bias(a, b) ? add_last_bias(a, b) : broadcast("add", Formula::Kind::Add, {a, b}, Form::Kind::Add);
}

Tensor times(Tensor a, Tensor b) {
  if (are_like_values(a, b) && a.shape().size() > 1) {
    const Tensor both = self_gated(a, b);
    return both ? both : apply_op<PairOfLike>({a, b}, ChainStep::Kind::Multiply);
  }
  if (gates_images(b, a)) std::swap(a, b);
  return gates_images(a, b) ? multiply_channels(a, b)
                            : broadcast("multiply", Formula::Kind::Multiply, {a, b}, Form::Kind::Multiply);
}

Tensor minus(Tensor a, Tensor b) {
  return broadcast("subtract", Formula::Kind::Subtract, {a, b}, Form::Kind::Subtract);
}
Tensor divide(Tensor a, Tensor b) { return broadcast("divide", Formula::Kind::Divide, {a, b}, Form::Kind::Divide); }
Tensor power(Tensor a, Tensor b) { return broadcast("power", Formula::Kind::Power, {a, b}); }
Tensor minimum(Tensor a, Tensor b) { return broadcast("minimum", Formula::Kind::Minimum, {a, b}); }
Tensor maximum(Tensor a, Tensor b) { return broadcast("maximum", Formula::Kind::Maximum, {a, b}); }
Tensor equal(Tensor a, Tensor b) { return broadcast("equal", Formula::Kind::Equal, {a, b}); }
Tensor less(Tensor a, Tensor b) { return broadcast("less", Formula::Kind::Less, {a, b}); }
Tensor less_equal(Tensor a, Tensor b) { return broadcast("less_equal", Formula::Kind::LessEqual, {a, b}); }

Tensor where(Tensor condition, Tensor a, Tensor b) {
  return broadcast("where", Formula::Kind::Where, {condition, a, b}, Form::Kind::Where);
}

Tensor expand(Tensor x, const Shape& shape) {
  if (broadcast_shape(x.shape(), shape) != shape)
    throw InputError("expand: {} cannot be repeated to fill {}", to_string(x.shape()), to_string(shape));
  return broadcast("expand", Formula::Kind::Scale, {x}, Form::Kind::Other, shape);
}

Tensor number_like(Tensor x, double value) { return x.graph().constant({}, static_cast<float>(value)); }

}  // namespace soybean::ops
