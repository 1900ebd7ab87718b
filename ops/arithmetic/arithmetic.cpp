#include "ops/arithmetic/arithmetic.h"

#include <cmath>

#include "engine/core/error.h"
#include "ops/activation/self_gate.h"
#include "ops/arithmetic/arithmetic_body.h"
#include "ops/kernels/elementwise.h"
#include "ops/kernels/form.h"
#include "ops/kernels/reduction.h"

namespace soybean {
namespace {

class Add final : public SingleStep, public FormedOp {
 public:
  Form form() const override { return {Form::Kind::Add, std::plus<>()}; }
  std::string name() const override { return "add"; }
  Signature signature() const override {
    return Signature("a[...], b[...] -> y[...]").in_place("y", "a").any_order().any_float();
  }
  std::optional<ChainStep> step(size_t /*input*/) const override { return ChainStep{ChainStep::Kind::Add}; }

  Tensors gradient(const GradientArgs& args) const override { return {args.dy(), args.dy()}; }
};

/// Of two tensors of one shape.
class Product final : public SingleStep, public FormedOp {
 public:
  Form form() const override { return {Form::Kind::Multiply, std::multiplies<>()}; }
  std::string name() const override { return "multiply"; }
  Signature signature() const override {
    return Signature("a[...], b[...] -> y[...]").in_place("y", "a").any_order().any_float();
  }
  std::optional<ChainStep> step(size_t /*input*/) const override { return ChainStep{ChainStep::Kind::Multiply}; }

  Tensors gradient(const GradientArgs& args) const override {
    const auto [a, b] = args.inputs<2>();
    Tensors gradients(2);
    if (args.wants(1)) gradients[1] = apply_op<Product>({args.dy(), a});
    if (args.wants(0)) gradients[0] = apply_op<Product>({args.dy(), b});
    return gradients;
  }
};

class Multiply final : public ElementwiseOp<Multiply> {
 public:
  static constexpr const char* kPerChannel = "[c]";
  static constexpr const char* kPerImage = "[n,c,i,j]";

  /// Of the second factor.
  explicit Multiply(std::string indices) : indices_(std::move(indices)) {}

  std::string name() const override { return "multiply"; }
  Signature signature() const override {
    Signature signature =
        Signature("a[...], b" + indices_ + " -> y[...]").in_place("y", "a").order(StorageOrder::ChannelsLast);
    signature.any_float().type("b", ElementType::Float32);
    return indices_ == kPerImage ? signature.whole("i").whole("j") : signature;
  }
  static FactorBody body(const Tile& tile) {
    return {Divisor(tile.inputs[0].volume() / tile.inputs[1].volume()), tile.inputs[0].size(1)};
  }

  Tensors gradient(const GradientArgs& args) const override {
    const auto [a, b] = args.inputs<2>();
    Tensors gradients(2);
    if (args.wants(1)) {
      const Signature sums = Signature("dy[...], a[...] -> db" + indices_).type("db", ElementType::Float32).flops(2);
      gradients[1] =
          sum_channels({args.dy(), a}, "multiply db", sums, [](const Tile&) { return FactorGradientSums(); }).front();
    }
    if (args.wants(0)) gradients[0] = apply_op<Multiply>({args.dy(), b}, indices_);
    return gradients;
  }

 private:
  std::string indices_;
};

class Affine final : public ElementwiseOp<Affine> {
 public:
  explicit Affine(const AffineBody& numbers) : body_(numbers) {}

  std::string name() const override { return "affine"; }
  Signature signature() const override {
    return Signature("x[...] -> y[...]").in_place("y", "x").order(StorageOrder::ChannelsLast).any_float().flops(2);
  }
  AffineBody body(const Tile& tile) const { return {body_.scale, body_.shift, tile.inputs[0][1].begin, body_.step}; }
  Tensors gradient(const GradientArgs& args) const override {
    return {apply_op<Affine>({args.dy()}, AffineBody{body_.scale, {}, 0, body_.step})};
  }

 private:
  AffineBody body_;
};

}  // namespace

Tensor add(Tensor a, Tensor b) { return apply_op<Add>({a, b}); }

Tensor multiply(Tensor a, Tensor b) {
  if (const Tensor both = self_gated(a, b)) return both;
  if (volume(a.shape()) < volume(b.shape()) || a.shape().size() == 1) std::swap(a, b);
  const Shape shape = b.shape();
  if (shape.size() == 1 && a.shape().size() > 1) return apply_op<Multiply>({a, b}, Multiply::kPerChannel);
  const bool per_image = shape != a.shape() && shape.size() == 4 && shape[2] * shape[3] == 1;
  return per_image ? apply_op<Multiply>({a, b}, Multiply::kPerImage) : apply_op<Product>({a, b});
}

Tensor affine(Tensor x, const std::vector<double>& scale, const std::vector<double>& shift) {
  const int64_t channels = require_channels("affine", x);
  AffineBody body;
  for (const auto& [given, stored] : {std::pair(&scale, &body.scale), std::pair(&shift, &body.shift)}) {
    if (given->size() != 1 && (std::ssize(*given) != channels || channels > kMostAffineChannels)) {
      throw InputError("affine: it has {} numbers for {} channels; give one, or one for each of up to {}",
                       given->size(), channels, kMostAffineChannels);
    }
    for (size_t c = 0; c < stored->size(); ++c) (*stored)[c] = static_cast<float>((*given)[c % given->size()]);
    if (given->size() > 1) body.step = 1;
  }
  return apply_op<Affine>({x}, body);
}

}  // namespace soybean
