#include "ops/bias/bias.h"

#include "ops/kernels/chain.h"
#include "ops/kernels/reduction.h"

namespace soybean {
namespace {

class Bias final : public SingleStep {
 public:
  std::string name() const override { return "bias"; }
  Signature signature() const override {
    return Signature("x[...], b[c] -> y[...]")
        .in_place("y", "x")
        .order(StorageOrder::ChannelsLast)
        .any_float()
        .type("b", ElementType::Float32);
  }
  std::optional<Step> step(size_t input) const override {
    return input == 0 ? std::optional(Step{Step::Kind::Bias}) : std::nullopt;
  }

  Tensors gradient(const GradientArgs& args) const override {
    return {args.dy(), args.wants(1) ? channel_sums(args.dy()) : Tensor()};
  }
};

}  // namespace

Tensor channel_sums(Tensor dy) {
  require_channels("channel_sums", dy);
  const Signature signature = Signature("dy[...] -> db[c]").type("db", ElementType::Float32);
  return sum_channels({dy}, "bias db", signature, [](const Tile&) { return PlainSums(); }).front();
}

Tensor add_bias(Tensor x, Tensor b) {
  require_channels("bias", x);
  return apply_op<Bias>({x, b});
}

}  // namespace soybean
