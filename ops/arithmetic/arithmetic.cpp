#include "ops/arithmetic/arithmetic.h"

#include <cmath>

#include "engine/core/error.h"
#include "engine/graph/graph.h"
#include "ops/arithmetic/arithmetic_body.h"
#include "ops/bias/bias.h"
#include "ops/broadcast/broadcast.h"
#include "ops/kernels/elementwise.h"
#include "ops/kernels/form.h"
#include "ops/kernels/reduction.h"

namespace soybean {
namespace {

class Affine final : public ElementwiseOp<Affine>, public FormedOp {
 public:
  explicit Affine(const AffineBody& numbers) : body_(numbers) {}

  std::string name() const override { return "affine"; }
  Signature signature() const override {
    return Signature("x[...] -> y[...]").in_place("y", "x").order(StorageOrder::ChannelsLast).any_float().flops(2);
  }
  Form form() const override {
    Form form;
    for (int c = 0; c < (body_.step == 0 ? 1 : kMostAffineChannels); ++c)
      form.settings.insert(form.settings.end(), {body_.scale[c], body_.shift[c]});
    return form;
  }
  AffineBody body(const Tile& tile) const { return {body_.scale, body_.shift, tile.inputs[0][1].begin, body_.step}; }
  Tensors gradient(const GradientArgs& args) const override {
    return {apply_op<Affine>({args.dy()}, AffineBody{body_.scale, {}, 0, body_.step})};
  }

 private:
  AffineBody body_;
};

}  // namespace

Tensor add(Tensor a, Tensor b) {
  if (a.shape() != b.shape())
    throw InputError("add: its inputs have shapes {} and {}, which differ", to_string(a.shape()), to_string(b.shape()));
  return ops::plus(a, b);
}

Tensor multiply(Tensor a, Tensor b) {
  if (volume(a.shape()) < volume(b.shape()) || a.shape().size() == 1) std::swap(a, b);
  return a.shape() == b.shape() ? ops::times(a, b) : ops::multiply_channels(a, b);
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
