#include "ops/transpose/transpose.h"

#include <algorithm>

#include <fmt/ranges.h>

#include "engine/core/error.h"
#include "engine/graph/graph.h"
#include "ops/kernels/elementwise.h"
#include "ops/kernels/permute_body.h"

namespace soybean {
namespace {

class Transpose final : public ElementwiseOp<Transpose> {
 public:
  /// The indices of x and of y, a letter each.
  Transpose(std::string from, std::string to) : from_(std::move(from)), to_(std::move(to)) {}

  std::string name() const override { return "transpose"; }
  Signature signature() const override {
    return Signature(fmt::format("x[{}] -> y[{}]", fmt::join(from_, ","), fmt::join(to_, ","))).any_float().flops(0);
  }
  Tensors gradient(const GradientArgs& args) const override { return {apply_op<Transpose>({args.dy()}, to_, from_)}; }

  PermuteBody body(const Tile& tile) const {
    Strides sizes{};
    Strides strides{};
    for (int position = 0; position < kMaxRank; ++position) {
      const int dim = stored_dim(kMaxRank, position);
      sizes[position] = tile.outputs[0].size(dim);
      strides[position] = tile.inputs[0].strides()[from_.find(to_[dim])];
    }
    return {{sizes, strides}};
  }

 private:
  std::string from_;
  std::string to_;
};

}  // namespace

Tensor transpose(Tensor x, const std::array<int, 3>& order) {
  if (!std::ranges::is_permutation(order, std::array{0, 1, 2}))
    throw InputError("transpose: its order must have each of 0, 1 and 2");
  const std::string from = "nchw";
  return apply_op<Transpose>({x}, from, std::string{'n', from[1 + order[0]], from[1 + order[1]], from[1 + order[2]]});
}

}  // namespace soybean
