#include "ops/arithmetic/arithmetic.h"

#include <cmath>

#include "engine/core/error.h"
#include "ops/arithmetic/arithmetic_body.h"
#include "ops/kernels/epilogue.h"
#include "ops/kernels/per_channel.h"

namespace soybean {
namespace {

class Add final : public ElementwiseOp<Add> {
 public:
  explicit Add(bool relu = false) : relu_(relu) {}

  std::string name() const override { return relu_ ? "add + relu" : "add"; }
  Signature signature() const override { return Signature("a[...], b[...] -> y[...]").in_place("y", "a").any_order(); }
  AddBody body(const Tile& /*tile*/) const { return {relu_ ? 0 : -INFINITY}; }
  Tensors gradient(const GradientArgs& args) const override { return {args.dy(), args.dy()}; }
  std::shared_ptr<const Op> fused_with(const std::shared_ptr<const Op>& next, size_t /*input*/) const override {
    return is_only_relu(*next) ? std::make_shared<Add>(true) : nullptr;
  }

 private:
  bool relu_;
};

/// Of two tensors of one shape.
class Product final : public ElementwiseOp<Product> {
 public:
  std::string name() const override { return "multiply"; }
  Signature signature() const override { return Signature("a[...], b[...] -> y[...]").in_place("y", "a").any_order(); }
  static ProductBody body(const Tile& /*tile*/) { return {}; }

  Tensors gradient(const GradientArgs& args) const override {
    const auto [a, b] = args.inputs<2>();
    Tensors gradients(2);
    if (args.wants(1)) gradients[1] = apply_op<Product>({args.dy(), a});
    if (args.wants(0)) gradients[0] = apply_op<Product>({args.dy(), b});
    return gradients;
  }
};

/// The gradient of a factor that is the same all over an image or a batch.
class FactorGradient final : public ChannelSumOp<FactorGradient> {
 public:
  explicit FactorGradient(std::string indices) : indices_(std::move(indices)) {}

  std::string name() const override { return "multiply db"; }
  Signature signature() const override {
    return Signature("dy[...], a[...] -> db" + indices_).order(StorageOrder::ChannelsLast).flops(2);
  }
  static ProductTerm term(const Tile& tile) { return {1, tile.inputs[0].size(1)}; }
  static double weight(const Tile& /*tile*/) { return 1; }

 private:
  std::string indices_;
};

class Multiply final : public PerChannelOp<Multiply> {
 public:
  static constexpr const char* kPerChannel = "[c]";
  static constexpr const char* kPerImage = "[n,c,i,j]";

  /// Of the second factor.
  explicit Multiply(std::string indices) : indices_(std::move(indices)) {}

  std::string name() const override { return "multiply"; }
  Signature signature() const override {
    Signature signature =
        Signature("a[...], b" + indices_ + " -> y[...]").in_place("y", "a").order(StorageOrder::ChannelsLast);
    return indices_ == kPerImage ? signature.whole("i").whole("j") : signature;
  }
  static ProductTerm term(const Tile& tile) {
    return {tile.inputs[0].volume() / tile.inputs[1].volume(), tile.inputs[0].size(1)};
  }

  Tensors gradient(const GradientArgs& args) const override {
    const auto [a, b] = args.inputs<2>();
    Tensors gradients(2);
    if (args.wants(1)) gradients[1] = apply_op<FactorGradient>({args.dy(), a}, indices_);
    if (args.wants(0)) gradients[0] = apply_op<Multiply>({args.dy(), b}, indices_);
    return gradients;
  }

 private:
  std::string indices_;
};

class Affine final : public PerChannelOp<Affine> {
 public:
  explicit Affine(const AffineTerm& term) : term_(term) {}

  std::string name() const override { return "affine"; }
  Signature signature() const override {
    return Signature("x[...] -> y[...]").in_place("y", "x").order(StorageOrder::ChannelsLast).flops(2);
  }
  AffineTerm term(const Tile& tile) const { return {term_.scale, term_.shift, tile.inputs[0][1].begin, term_.step}; }
  Tensors gradient(const GradientArgs& args) const override {
    return {apply_op<Affine>({args.dy()}, AffineTerm{term_.scale, {}, 0, term_.step})};
  }

 private:
  AffineTerm term_;
};

}  // namespace

Tensor add(Tensor a, Tensor b) { return apply_op<Add>({a, b}); }

Tensor multiply(Tensor a, Tensor b) {
  if (volume(a.shape()) < volume(b.shape()) || a.shape().size() == 1) std::swap(a, b);
  const Shape shape = b.shape();
  if (shape.size() == 1 && a.shape().size() > 1) return apply_op<Multiply>({a, b}, Multiply::kPerChannel);
  const bool per_image = shape != a.shape() && shape.size() == 4 && shape[2] * shape[3] == 1;
  return per_image ? apply_op<Multiply>({a, b}, Multiply::kPerImage) : apply_op<Product>({a, b});
}

Tensor affine(Tensor x, const std::vector<double>& scale, const std::vector<double>& shift) {
  const int64_t channels = require_channels("affine", x);
  AffineTerm term;
  for (const auto& [given, stored] : {std::pair(&scale, &term.scale), std::pair(&shift, &term.shift)}) {
    if (given->size() != 1 && (std::ssize(*given) != channels || channels > kMostAffineChannels)) {
      throw InputError("affine: it has {} numbers for {} channels; give one, or one for each of up to {}",
                       given->size(), channels, kMostAffineChannels);
    }
    for (size_t c = 0; c < stored->size(); ++c) (*stored)[c] = static_cast<float>((*given)[c % given->size()]);
    if (given->size() > 1) term.step = 1;
  }
  return apply_op<Affine>({x}, term);
}

}  // namespace soybean
