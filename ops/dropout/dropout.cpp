#include "ops/dropout/dropout.h"

#include "engine/graph/graph.h"
#include "ops/dropout/dropout_body.h"
#include "ops/kernels/elementwise.h"

namespace soybean {
namespace {

class Dropout final : public ElementwiseOp<Dropout> {
 public:
  Dropout(bool batched, double p, uint64_t key) : batched_(batched), p_(p), key_(key) {}

  std::string name() const override { return "dropout"; }
  Signature signature() const override {
    return Signature("x[...] -> y[...]").in_place("y", "x").any_order().any_float();
  }

  DropoutBody body(const Tile& tile) const {
    const Box& box = tile.inputs[0];
    const Box whole(tile.input_shapes[0], StorageOrder::RowMajor);
    const DimArray logical = whole.dim_strides();
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
    for (int position = 0; position < box.rank(); ++position) {
      sizes.push_back(box.size(box.dim_at(position)));
      strides.push_back(logical[box.dim_at(position)]);
    }
    return {{sizes, strides},
            whole.offset_of(box),
            batched_ ? logical[0] : 0,
            static_cast<float>(p_),
            p_ < 1 ? static_cast<float>(1 / (1 - p_)) : 0,
            key_};
  }

  // The mask is drawn again, not stored.
  Tensors gradient(const GradientArgs& args) const override {
    return {apply_op<Dropout>({args.dy()}, batched_, p_, key_)};
  }

 private:
  bool batched_;
  double p_;
  uint64_t key_;
};

}  // namespace

Tensor dropout(Tensor x, double p, std::string_view key) {
  return apply_op<Dropout>({x}, x.graph().tensor(x.id()).is_batched(), p, Random::hash(key));
}

}  // namespace soybean
