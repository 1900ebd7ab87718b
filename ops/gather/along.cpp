// The ops that have indices of their own for each line along a dimension.

#include "engine/core/error.h"
#include "engine/core/stream.h"
#include "ops/gather/along_body.h"
#include "ops/gather/gather.h"
#include "ops/kernels/indexed.h"
#include "ops/kernels/loops.h"

namespace soybean::ops {
namespace {

/// From the picked places to all of them if it `adds`, and otherwise the other way.
Tensor apply_along(bool adds, Tensor x, Tensor indices, int dim, int64_t extent) {
  const Indexed picked{"picked", plain_indices(indices.shape().size())};
  Indexed all{"all", picked.dims};
  all.dims[dim] = "places";
  const Indexed picks = picked.named("indices").typed(ElementType::Int32);
  Signature signature =
      adds ? signature_of({picks, picked}, {all.typed(ElementType::Float32)}) : signature_of({picks, all}, {picked});
  const auto kernel = [=](const Tile& tile, Loops loops) {
    const Box& box = adds ? tile.outputs[0] : tile.inputs[1];
    const AroundDim held(box, dim);
    const GatherTile shape{held.range.begin, held.range.size(), extent, held.inner, tile.inputs[0].size(dim)};
    if (!adds) {
      return loops.elementwise(TakeAlongBody{shape, Divisor(shape.indices)},
                               checked_grid(held.outer * shape.indices, held.inner), tile.type);
    }
    const Grid grid = checked_grid(held.outer, held.inner);
    return make_kernel([=, type = tile.type, count = box.volume()](const KernelArgs& args) {
      args.stream->apply(BoxOp::run(args.outputs[0], count));
      loops.run_elementwise(AddAlongBody{shape}, grid, type, args, args);
    });
  };
  const auto gradient = [=](const GradientArgs& args) -> Tensors {
    return {{}, apply_along(!adds, args.dy(), args.inputs<1>()[0], dim, extent)};
  };
  return apply_loops(adds ? "add_along" : "take_along", signature.extent("places", extent).flops(0), {indices, x},
                     kernel, gradient)
      .front();
}

/// It selects as PyTorch does on a CPU, so that equal values fall the same way.
void select_on_cpu(const float* x, int64_t length, int64_t count, bool sorts, float* places) {
  using Entry = std::pair<float, int32_t>;
  thread_local std::vector<Entry> entries(kMostRanked);
  for (int32_t i = 0; i < length; ++i) entries[i] = {x[i], i};
  const auto is_above = [](const Entry& a, const Entry& b) { return TopPlacesBody::is_above(a.first, b.first); };
  const auto first = entries.begin();
  if (count * 64 <= length) {
    std::partial_sort(first, first + count, first + length, is_above);
  } else {
    std::nth_element(first, first + count - 1, first + length, is_above);
    if (sorts) std::sort(first, first + count - 1, is_above);
  }
  std::transform(first, first + count, places, [](const Entry& entry) { return static_cast<float>(entry.second); });
}

}  // namespace

Tensor take_along(Tensor x, Tensor indices, int dim) {
  dim = checked_dim("take_along", indices, dim);
  return apply_along(false, x, indices, dim, x.shape()[checked_dim("take_along", x, dim)]);
}

Tensor add_along(Tensor x, Tensor indices, int dim, int64_t extent) {
  return apply_along(true, x, indices, checked_dim("add_along", indices, dim), extent);
}

Tensor top_places(Tensor x, int64_t count, bool sorts) {
  const Indexed all{"x", ending_in("places", x), StorageOrder::RowMajor, ElementType::Float32};
  const int64_t length = x.shape().back();
  if (count < 1 || count > length || length > kMostRanked)
    throw InputError("top_places: it cannot pick {} of {}; a row may have up to {}", count, length, kMostRanked);
  Indexed top = all.named("y");
  top.dims.back() = "top";
  const auto kernel = [=](const Tile& tile, Loops loops) {
    const int64_t rows = grid_of(tile.inputs[0]).rows;
    if (loops.gpu() != nullptr) return loops.elementwise(TopPlacesBody{length, count}, {rows, 1}, ElementType::Float32);
    return make_kernel([=](const KernelArgs& args) {
      parallel_for(rows, 16 * length, [&](Range some) {
        for (int64_t row = some.begin; row < some.end; ++row)
          select_on_cpu(args.inputs[0] + row * length, length, count, sorts, args.outputs[0] + row * count);
      });
    });
  };
  const Signature signature = signature_of({all}, {top}).extent("top", count).whole("top").whole("places");
  return apply_loops("top_places", signature, {x}, kernel, [](const GradientArgs& /*args*/) { return Tensors(1); })
      .front();
}

}  // namespace soybean::ops
