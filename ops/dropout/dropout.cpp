#include "ops/dropout/dropout.h"

#include <algorithm>
#include "engine/graph/graph.h"
#include "ops/dropout/dropout_body.h"
#include "ops/kernels/elementwise.h"
#include "ops/kernels/form.h"
#include "ops/kernels/loops.h"

namespace soybean {
namespace {

float scale_of_kept(double p) { return p < 1 ? static_cast<float>(1 / (1 - p)) : 0; }

/// Those of the graph's batched inputs; 0 unless x has them too.
int64_t samples_behind(Tensor x) {
  const Graph& graph = x.graph();
  const auto input = std::ranges::find_if(graph.tensors(), &TensorInfo::is_batched);
  return input != graph.tensors().end() && std::ranges::count(graph.tensor(x.id()).roles, IndexRole::Batch) > 0
             ? input->shape.front()
             : 0;
}

class Dropout final : public ElementwiseOp<Dropout>, public FormedOp, public DropoutOp {
 public:
  /// With `by_sample`, there is one draw for each place along the first dimension.
  Dropout(int64_t samples, double p, std::string_view key, bool by_sample)
      : samples_(samples), p_(p), key_(key), by_sample_(by_sample) {}

  Form form() const override {
    return {.kind = by_sample_ ? Form::Kind::Other : Form::Kind::Dropout, .number = p_, .key = key_};
  }
  std::string name() const override { return by_sample_ ? "stochastic_depth" : "dropout"; }
  Signature signature() const override {
    return Signature("x[...] -> y[...]").in_place("y", "x").any_order().any_float();
  }

  DropoutBody body(const Tile& tile) const override {
    const Box& box = tile.inputs[0];
    const Box whole(tile.input_shapes[0], StorageOrder::RowMajor);
    const DimArray logical = by_sample_ ? DimArray{1} : whole.dim_strides();
    const int64_t draws = by_sample_ ? whole.size(0) : whole.volume();
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
    for (int position = 0; position < box.rank(); ++position) {
      sizes.push_back(box.size(box.dim_at(position)));
      strides.push_back(logical[box.dim_at(position)]);
    }
    return {{sizes, strides},
            by_sample_ ? box[0].begin : whole.offset_of(box),
            samples_ > 0 ? draws / samples_ : 0,
            static_cast<float>(p_),
            scale_of_kept(p_),
            Random::hash(key_)};
  }

  // The mask is drawn again, not stored.
  Tensors gradient(const GradientArgs& args) const override {
    return {apply_op<Dropout>({args.dy()}, samples_, p_, key_, by_sample_)};
  }

 private:
  int64_t samples_;
  double p_;
  std::string key_;
  bool by_sample_;
};

}  // namespace

Tensor dropout(Tensor x, double p, std::string_view key) {
  return apply_op<Dropout>({x}, samples_behind(x), p, key, false);
}

namespace ops {

Tensor stochastic_depth(Tensor x, double p, std::string_view key) {
  if (x.shape().empty()) throw InputError("stochastic_depth: it takes a batch, but its input is a scalar");
  return apply_op<Dropout>({x}, samples_behind(x), p, key, true);
}

Tensor dropout_of_rows(Tensor x, Tensor rows, double p, std::string_view key) {
  Signature signature("x[n,c,h], rows[n,c] -> y[n,c,h]");
  signature.type("rows", ElementType::Int32).order(StorageOrder::RowMajor).in_place("y", "x").any_float();
  const auto kernel = [p, hash = Random::hash(key)](const Tile& tile, Loops loops) {
    const Box& box = tile.inputs[0];
    const Grid grid = checked_grid(tile.inputs[1].volume(), box.size(2));
    const RowOffsets offsets(std::vector{grid.rows, grid.columns}, std::vector<int64_t>{0, 1});
    const DropoutBody plain{offsets, box[2].begin, 0, static_cast<float>(p), scale_of_kept(p), hash};
    return loops.elementwise(DropoutOfRowsBody{plain, tile.input_shapes[0][2]}, grid, tile.type);
  };
  const auto gradient = [p, key = std::string(key)](const GradientArgs& args) -> Tensors {
    return {dropout_of_rows(args.dy(), args.inputs<2>()[1], p, key), {}};
  };
  return apply_loops("dropout", signature, {x, rows}, kernel, gradient).front();
}

}  // namespace ops
}  // namespace soybean
