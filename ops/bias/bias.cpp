#include "ops/bias/bias.h"

#include "engine/graph/graph.h"
#include "ops/kernels/epilogue.h"
#include "ops/kernels/per_channel.h"

namespace soybean {
namespace {

class Bias final : public EpilogueOp {
 public:
  std::string name() const override { return "bias"; }
  Signature signature() const override {
    return Signature("x[...], b[c] -> y[...]").in_place("y", "x").order(StorageOrder::ChannelsLast);
  }

  Tensors gradient(const GradientArgs& args) const override {
    return {args.dy(), args.wants(1) ? channel_sums(args.dy()) : Tensor()};
  }

  Epilogue epilogue() const override { return {.bias = true}; }
};

}  // namespace

Tensor channel_sums(Tensor dy) {
  require_channels("channel_sums", dy);
  return sum_term({dy}, "bias db", Signature("dy[...] -> db[c]"), PlainTerm());
}

Tensor add_bias(Tensor x, Tensor b) {
  require_channels("bias", x);
  return apply_op<Bias>({x, b});
}

}  // namespace soybean
