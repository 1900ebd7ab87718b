#include "ops/flatten/flatten.h"

#include <Eigen/Core>

#include "engine/core/error.h"
#include "engine/core/parallel.h"
#include "engine/core/stream.h"
#include "engine/core/text.h"
#include "engine/graph/graph.h"
#include "ops/kernels/elementwise.h"
#include "ops/kernels/permute_body.h"

namespace soybean {
namespace {

/// Flattening an image that is stored channels-last, or undoing that, transposes it.
class Flatten final : public Op {
 public:
  Flatten(bool undo, Shape image) : undo_(undo), image_(std::move(image)) {}

  std::string name() const override { return undo_ ? "unflatten" : "flatten"; }
  Signature signature() const override {
    return undo_ ? Signature("x[n,(c,h,w)] -> y[n,c,h,w]")
                       .extent("c", image_[0])
                       .extent("h", image_[1])
                       .extent("w", image_[2])
                       .any_float()
                       .flops(0)
                 : Signature("x[n,c,h,w] -> y[n,(c,h,w)]").any_float().flops(0);
  }
  Tensors gradient(const GradientArgs& args) const override { return {apply_op<Flatten>({args.dy()}, !undo_, image_)}; }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    auto kernel = make_kernel([image = shape(tile), batch = tile.outputs[0].size(0)](const KernelArgs& args) {
      const int64_t size = image.rows * image.columns;
      parallel_for(batch, size, [&](Range part) {
        for (int64_t n = part.begin; n < part.end; ++n) {
          Eigen::MatrixXf::Map(args.outputs[0] + n * size, image.rows, image.columns) =
              Eigen::MatrixXf::Map(args.inputs[0] + n * size, image.columns, image.rows).transpose();
        }
      });
    });
    return through_float32(std::move(kernel), tile, 1);
  }

  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    const Grid image = shape(tile);
    const std::array sizes = {tile.outputs[0].size(0), image.columns, image.rows};
    const std::array strides = {image.elements(), int64_t{1}, image.columns};
    return cuda_elementwise(PermuteBody{{sizes, strides}}, checked_grid(sizes[0] * sizes[1], sizes[2]), tile.type);
  }

 private:
  /// Of one sample of x.
  Grid shape(const Tile& tile) const {
    const Box& images = undo_ ? tile.outputs[0] : tile.inputs[0];
    const int64_t pixels = images.size(2) * images.size(3);
    return undo_ ? Grid{images.size(1), pixels} : Grid{pixels, images.size(1)};
  }

  bool undo_;
  /// The shape of one.
  Shape image_;
};

/// A row-major tensor is flattened, or back, by a plain copy.
class FlattenRows final : public Op {
 public:
  FlattenRows(bool undo, size_t rank) : undo_(undo), rank_(rank) {}

  std::string name() const override { return undo_ ? "unflatten" : "flatten"; }
  Signature signature() const override {
    std::vector<std::string> inner;
    for (size_t dim = 1; dim < rank_; ++dim) inner.push_back(open_index(dim));
    const char* text = undo_ ? "x[n,({0})] -> y[n,{0}]" : "x[n,{0}] -> y[n,({0})]";
    return Signature(fmt::format(fmt::runtime(text), join(inner, ",")))
        .order(StorageOrder::RowMajor)
        .any_float()
        .flops(0);
  }
  Tensors gradient(const GradientArgs& args) const override {
    return {apply_op<FlattenRows>({args.dy()}, !undo_, rank_)};
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    return make_kernel([count = tile.outputs[0].volume(), type = tile.type](const KernelArgs& args) {
      args.stream->apply(BoxOp::run(args.output(0, type), count, args.input(0, type)));
    });
  }
  // That kernel leaves the work to its stream.
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    return cpu_kernel(tile);
  }

 private:
  bool undo_;
  size_t rank_;
};

}  // namespace

Tensor flatten(Tensor x) {
  const Shape shape = x.shape();
  if (shape.size() < 2)
    throw InputError("flatten: it takes a batch of tensors, but its input has shape {}", to_string(shape));
  if (shape.size() == 2) return x;
  const bool images = shape.size() == 4 && x.graph().tensor(x.id()).order == StorageOrder::ChannelsLast;
  return images ? apply_op<Flatten>({x}, false, Shape(shape.begin() + 1, shape.end()))
                : apply_op<FlattenRows>({x}, false, shape.size());
}

Tensor unflatten(Tensor x, const std::array<int64_t, 3>& image) {
  return apply_op<Flatten>({x}, true, Shape(image.begin(), image.end()));
}

}  // namespace soybean
