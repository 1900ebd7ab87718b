#include "ops/gather/gather.h"

#include <bit>

#include "engine/core/box_op.h"
#include "engine/core/error.h"
#include "engine/core/stream.h"
#include "ops/cast/cast.h"
#include "ops/gather/gather_body.h"
#include "ops/kernels/indexed.h"
#include "ops/kernels/loops.h"

namespace soybean::ops {

namespace {

GatherTile gather_tile(const AroundDim& x, int64_t extent, const Box& indices, int64_t skipped = -1) {
  return {x.range.begin, x.range.size(), extent, x.inner, indices.volume(), skipped};
}

template <typename T>
void scatter_on_cpu(const GatherTile& tile, int64_t blocks, const KernelArgs& args) {
  parallel_for(tile.inner, blocks * tile.indices, [&](Range columns) {
    for (int64_t i = 0; i < blocks * tile.indices; ++i) {
      const int64_t row = tile.row_of(args.input<int32_t>(0)[i % tile.indices]);
      if (row < 0) continue;
      float* sum = args.outputs[0] + (i / tile.indices * tile.held + row) * tile.inner;
      const T* dy = args.input<T>(1) + i * tile.inner;
      vectorised(columns, [=](int64_t column) { sum[column] += static_cast<float>(dy[column]); });
    }
  });
}

#ifdef SOYBEAN_WITH_CUDA
std::unique_ptr<Kernel> scatter_on_gpu(const GatherTile& tile, int64_t blocks, ElementType type) {
  const SortedIndices sorted{tile};
  const Grid runs = checked_grid(blocks * tile.indices, tile.inner);
  constexpr int kFirstBit = SortedIndices::kPlaceBits;
  const KeySort sort{tile.indices, kFirstBit, kFirstBit + static_cast<int>(std::bit_width<uint64_t>(tile.held))};
  const int64_t sort_bytes = sort_workspace_bytes(sort);
  WorkspaceLayout layout(sort_bytes);
  const auto keys = layout.add(tile.indices, ElementType::Float64);
  const auto in_order = layout.add(tile.indices, ElementType::Float64);
  const auto pieces = layout.add(blocks * sorted.pieces() * tile.inner);
  const auto run = [=](const KernelArgs& args) {
    args.stream->apply(BoxOp::run(args.outputs[0], blocks * tile.held * tile.inner));
    launch_elementwise(IndexKeys{sorted},
                       Launch{{1, tile.indices}, type, {{args.inputs[0]}, {keys.in(args)}}, args.stream});
    launch_sort(sort, reinterpret_cast<uint64_t*>(keys.in(args)), reinterpret_cast<uint64_t*>(in_order.in(args)),
                {args.workspace, static_cast<size_t>(sort_bytes)}, *args.stream);
    launch_elementwise(PieceSums{sorted, Divisor(sorted.pieces())},
                       Launch{{blocks * sorted.pieces(), tile.inner},
                              type,
                              {{in_order.in(args), args.inputs[1]}, {pieces.in(args)}},
                              args.stream});
    launch_elementwise(
        RunSums{sorted, Divisor(tile.indices)},
        Launch{runs, type, {{in_order.in(args), args.inputs[1], pieces.in(args)}, args.outputs}, args.stream});
  };
  return make_kernel(run, layout.bytes());
}
#endif

std::unique_ptr<Kernel> scatter_kernel(const Tile& tile, int dim, int64_t extent, int64_t padding,
                                       [[maybe_unused]] Loops loops) {
  const AroundDim dx(tile.outputs[0], dim);
  const GatherTile shape = gather_tile(dx, extent, tile.inputs[0], padding);
#ifdef SOYBEAN_WITH_CUDA
  if (loops.gpu() != nullptr) return scatter_on_gpu(shape, dx.outer, tile.type);
#endif
  return make_kernel([=, type = tile.type, count = tile.outputs[0].volume()](const KernelArgs& args) {
    args.stream->apply(BoxOp::run(args.outputs[0], count));
    with_floating_type(type, [&]<typename T>(T) { scatter_on_cpu<T>(shape, dx.outer, args); });
  });
}

/// The input that indices were cast or reshaped from, if any.
Tensor origin_of_indices(Tensor indices) {
  const Tensor earlier = before_casts(indices);
  return form_of(earlier).kind == Form::Kind::Reshape ? origin_of_indices(input_of(earlier)) : earlier;
}

/// It reads only the rows that it picks, however large the table.
class Gathering final : public OpOfFunctions {
 public:
  using OpOfFunctions::OpOfFunctions;

  Work work(const Tile& tile, double flops, DeviceKind /*kind*/) const override {
    return {flops,
            static_cast<double>((tile.inputs[0].volume() + 2 * tile.outputs[0].volume()) * element_bytes(tile.type))};
  }
};

/// The two directions between the rows of one tensor and those that some indices pick from it.
struct Picking {
  std::string name;
  /// Those of the tensor that is picked from.
  IndexNames names;
  int dim = 0;
  int64_t extent = 0;
  bool is_table = false;
  int64_t padding = -1;

  /// With `adds`, it goes from the picked rows to all of them.
  Signature signature(Tensor indices, bool adds) const {
    const Indexed picks{"indices", plain_indices(indices.shape().size()), StorageOrder::RowMajor, ElementType::Int32};
    const Indexed from{"x", names};
    const Indexed to{
        "y", joined(joined({names.begin(), names.begin() + dim}, picks.dims), {names.begin() + dim + 1, names.end()})};
    Signature signature = adds ? signature_of({picks, to.named("dy")}, {from.named("dx").typed(ElementType::Float32)})
                               : signature_of({picks, from}, {to}).as_stored("x");
    if (adds) signature.extent(names[dim], extent);
    return is_table ? signature.flops(0).product().role("features", IndexRole::Channel) : signature.flops(0);
  }

  Tensor apply(Tensor x, Tensor indices, bool adds, const std::string& suffix = "") const {
    const auto kernel = [*this, adds](const Tile& tile, Loops loops) {
      if (adds) return scatter_kernel(tile, dim, extent, padding, loops);
      const AroundDim held(tile.inputs[1], dim);
      const GatherTile shape = gather_tile(held, extent, tile.inputs[0]);
      const GatherBody body{shape, Divisor(shape.indices)};
      const Grid grid = checked_grid(held.outer * shape.indices, held.inner);
      return tile.stored ? loops.elementwise(StoredGatherBody{body, {*tile.stored}}, grid, tile.type)
                         : loops.elementwise(body, grid, tile.type);
    };
    const auto gradient = [*this, adds](const GradientArgs& args) -> Tensors {
      return {{}, apply(args.dy(), args.inputs<1>()[0], !adds, " dx")};
    };
    x.graph().limit_input(origin_of_indices(indices), extent);
    if (adds) return apply_loops(name + suffix, signature(indices, adds), {indices, x}, kernel, gradient).front();
    const auto op = std::make_shared<Gathering>(name + suffix, signature(indices, adds), kernel, gradient, Form());
    return x.graph().apply(op, {indices, x}).front();
  }
};

IndexNames axes(size_t rank) {
  IndexNames names;
  while (names.size() < rank) names.push_back("axis_" + std::to_string(names.size()));
  return names;
}

}  // namespace

Tensor gather(Tensor x, Tensor indices, int dim) {
  dim = checked_dim("gather", x, dim);
  return Picking{"gather", axes(x.shape().size()), dim, x.shape()[dim]}.apply(x, indices, false);
}

Tensor scatter_add(Tensor x, Tensor indices, int dim, int64_t extent) {
  const int rank = static_cast<int>(x.shape().size() - indices.shape().size()) + 1;
  if (dim < 0 || dim >= rank)
    throw InputError("scatter_add: a tensor of shape {} cannot have indices of shape {} from its dimension {} on",
                     to_string(x.shape()), to_string(indices.shape()), dim);
  return Picking{"scatter_add", axes(rank), dim, extent}.apply(x, indices, true);
}

Tensor embedding(Tensor ids, Tensor table, std::optional<int64_t> padding) {
  const int64_t words = table.shape()[checked_dim("embedding", table, 0)];
  return Picking{"embedding", {"vocabulary", "features"}, 0, words, true, padding.value_or(-1)}.apply(table, ids,
                                                                                                      false);
}

}  // namespace soybean::ops
