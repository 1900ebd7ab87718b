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
  Signature signature() const override { return Signature("x[...] -> y[...]").in_place("y", "x").any_order(); }
  DropoutBody body(const Tile& tile) const { return {tile.inputs[0], tile.input_shapes[0], batched_, p_, key_}; }

  // The same body, with an element's place worked out once for each row.
  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    return make_kernel([each = body(tile), count = tile.outputs[0].volume()](const KernelArgs& args) {
      parallel_for(count / each.row_length(), each.row_length(), [&](Range rows) {
        with_best_instructions([rows, local = prepared(each, args), operands = Operands(args)] {
          for (int64_t start = rows.begin * local.row_length(); start < rows.end * local.row_length();
               start += local.row_length()) {
            const int64_t global = local.global_index(start);
            vectorised({0, local.row_length()},
                       [&](int64_t i) { local.drop(start + i, global + i * local.row_step(), operands); });
          }
        });
      });
    });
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
