#include "ops/view/view.h"

#include <algorithm>
#include <numeric>

#include <fmt/ranges.h>

#include "engine/core/error.h"
#include "engine/device/grids.h"
#include "ops/kernels/loops.h"
#include "ops/kernels/mapping.h"
#include "ops/kernels/transposition.h"

namespace soybean {

namespace {

/// Two sets of indices for the same elements.
struct View {
  std::string name;
  Indexed from;
  Indexed to;
  std::vector<std::pair<std::string, int64_t>> extents = {};
  IndexNames wholes = {};
  /// An index that stands for a batch of one sample.
  std::string batch = {};
  /// Whether one side is channels-last and the other row-major, so that the two cannot share their memory.
  bool reorders = false;
};

/// Copies a tile of images from channels-last to row-major order, or back.
std::unique_ptr<Kernel> reordering_kernel(const Tile& tile, Loops loops) {
  const bool reads_images = tile.inputs[0].order() == StorageOrder::ChannelsLast;
  const Box images = reads_images ? tile.inputs[0] : tile.outputs[0];
  const int64_t channels = images.size(1);
  const int64_t pixels = images.volume() / (images.size(0) * channels);
  const Shape sizes = {images.size(0), reads_images ? channels : pixels, reads_images ? pixels : channels};
  const Shape strides = {channels * pixels, 1, sizes[1]};
  if (loops.gpu() == nullptr && channels * pixels > 1) return cpu_transposition(sizes, strides, tile.type);
  return loops.elementwise(PermuteBody{{sizes, strides}}, checked_grid(sizes[0] * sizes[1], sizes[2]), tile.type);
}

Tensor apply_view(const View& view, Tensor x, Form form = {}) {
  Signature signature = signature_of({view.from}, {view.to});
  view.reorders ? signature.flops(0) : signature.alias(view.to.name, view.from.name);
  for (const auto& [index, extent] : view.extents) signature.extent(index, extent);
  for (const std::string& index : view.wholes) signature.whole(index);
  if (!view.batch.empty()) signature.role(view.batch, IndexRole::Batch);
  const auto gradient = [view](const GradientArgs& args) -> Tensors {
    const View back{
        .name = view.name + " dx", .from = view.to.named("dy"), .to = view.from.named("dx"), .reorders = view.reorders};
    return {apply_view(back, args.dy())};
  };
  return apply_loops(view.name, signature, {x}, view.reorders ? reordering_kernel : MakeKernel(), gradient,
                     std::move(form))
      .front();
}

/// The two shapes fall into runs of dimensions with equal volumes. A run can be split by the largest factor that its
/// first dimensions share, since that is outermost on both sides.
class ReshapeIndices {
 public:
  ReshapeIndices(const Shape& from, const Shape& to) : from_(from), to_(to) {
    if (!from.empty() && !to.empty() && from[0] == 1 && to[0] == 1) add_run();
    while (left().size() < from.size() || right().size() < to.size()) {
      if (left().size() < from.size() && from[left().size()] == 1) {
        left().push_back(add_whole(1));
      } else if (right().size() < to.size() && to[right().size()] == 1) {
        right().push_back(add_whole(1));
      } else {
        add_run();
      }
    }
  }

  View view{"reshape", {"x", {}}, {"y", {}}};

 private:
  IndexNames& left() { return view.from.dims; }
  IndexNames& right() { return view.to.dims; }

  std::string add_whole(int64_t extent) {
    view.extents.emplace_back("inner_" + std::to_string(view.wholes.size()), extent);
    return view.wholes.emplace_back(view.extents.back().first);
  }

  void add_run() {
    int64_t read = from_[left().size()];
    int64_t written = to_[right().size()];
    const int64_t shared = std::gcd(read, written);
    const std::string index = plain_indices(right().size() + 1).back();
    view.extents.emplace_back(index, shared);
    left().push_back(read == shared ? index : "(" + index + "," + add_whole(read / shared) + ")");
    right().push_back(written == shared ? index : "(" + index + "," + add_whole(written / shared) + ")");
    while (read != written) {
      const bool reads = read < written;
      const int64_t extent = reads ? from_[left().size()] : to_[right().size()];
      (reads ? read : written) *= extent;
      (reads ? left() : right()).push_back(add_whole(extent));
    }
  }

  const Shape& from_;
  const Shape& to_;
};

/// The indices whose extent is over 1, as they follow each other in memory.
IndexNames stored_indices(const Indexed& operand, const Shape& shape) {
  IndexNames names;
  const auto rank = static_cast<int>(shape.size());
  for (int position = 0; position < rank; ++position) {
    const int dim = stored_dim(operand.order, rank, position);
    if (shape[dim] > 1 || dim == 0) names.push_back(operand.dims[dim]);
  }
  return names;
}

/// The indices that `...` stands for: n, c, h, w and so on.
IndexNames open_indices(size_t rank) {
  IndexNames names;
  while (names.size() < rank) names.push_back(open_index(names.size()));
  return names;
}

/// The indices of a batch of `rank` dimensions, with those of a sample merged into one.
IndexNames flat_indices(size_t rank) {
  const IndexNames names = open_indices(rank);
  return {names.front(), fmt::format("({})", fmt::join(names.begin() + 1, names.end(), ","))};
}

/// `view` is row-major, unless it keeps the first two dimensions.
Tensor apply_reshape(View view, Tensor x) {
  // A parameter is kept in the order that its reader asks for.
  if (x.graph().tensor(x.id()).kind != TensorKind::Parameter && view.from.order != indexed("x", x).order)
    view.from.order = StorageOrder::ChannelsLast;
  view.reorders = view.from.order != view.to.order;
  return apply_view(view, x, {Form::Kind::Reshape});
}

Tensor apply_permute(const std::string& name, Tensor x, const IndexNames& indices, const std::vector<int>& order) {
  const Indexed from{"x", indices, indexed("x", x).order};
  Indexed to{"y", {}};
  Form form{Form::Kind::Permute};
  Shape shape;
  for (const int dim : order) {
    form.dims.push_back(checked_dim(name, x, dim));
    to.dims.push_back(from.dims[form.dims.back()]);
    shape.push_back(x.shape()[form.dims.back()]);
  }
  if (!std::ranges::is_permutation(to.dims, from.dims))
    throw InputError("{}: its order must have each dimension of {} once", name, to_string(x.shape()));
  if (to.dims == from.dims) return x;
  for (const StorageOrder stored : {StorageOrder::RowMajor, StorageOrder::ChannelsLast}) {
    const Indexed same{"y", to.dims, stored};
    if (stored_indices(same, shape) == stored_indices(from, x.shape())) return apply_view({name, from, same}, x, form);
  }
  return apply_mapping({name, {}, {from}, to}, {x}, form);
}

}  // namespace

Tensor flatten(Tensor x) {
  const size_t rank = x.shape().size();
  if (rank < 2)
    throw InputError("flatten: it takes a batch of tensors, but its input has shape {}", to_string(x.shape()));
  return rank == 2 ? x : apply_reshape({"flatten", {"x", open_indices(rank)}, {"y", flat_indices(rank)}}, x);
}

Tensor unflatten(Tensor x, const std::array<int64_t, 3>& image) {
  const auto [c, h, w] = image;
  return apply_reshape({"unflatten",
                        {"x", flat_indices(4)},
                        {"y", open_indices(4), StorageOrder::ChannelsLast},
                        {{"c", c}, {"h", h}, {"w", w}}},
                       x);
}

Tensor transpose(Tensor x, const std::array<int, 3>& order) {
  if (!std::ranges::is_permutation(order, std::array{0, 1, 2}))
    throw InputError("transpose: its order must have each of 0, 1 and 2");
  return apply_permute("transpose", x, open_indices(x.shape().size()), {0, 1 + order[0], 1 + order[1], 1 + order[2]});
}

namespace ops {

Tensor reshape(Tensor x, const Shape& shape) {
  const Shape own = x.shape();
  if (own == shape) return x;
  if (std::ranges::any_of(shape, [](int64_t extent) { return extent < 1; }) || volume(shape) != volume(own))
    throw InputError("reshape: a tensor of shape {} cannot have shape {}", to_string(own), to_string(shape));
  View view = ReshapeIndices(own, shape).view;
  if (own.size() > 2 && shape.size() > 1 && own[0] == shape[0] && own[1] == shape[1])
    view.from.order = view.to.order = indexed("x", x).order;
  if (x.graph().tensor(x.id()).is_batched() && view.to.find("n") == 0) view.batch = "n";
  if (x.type() == ElementType::Int32) view.from.type = view.to.type = x.type();
  return apply_reshape(view, x);
}

Tensor permute(Tensor x, const std::vector<int>& order) {
  return apply_permute("permute", x, plain_indices(x.shape().size()), order);
}

Tensor move_dim(Tensor x, int from, int to) {
  std::vector<int> order(x.shape().size());
  std::iota(order.begin(), order.end(), 0);
  const int moved = checked_dim("move_dim", x, from);
  order.erase(order.begin() + moved);
  order.insert(order.begin() + checked_dim("move_dim", x, to), moved);
  return permute(x, order);
}

Tensor own_copy(Tensor x) { return apply_view({"pass", indexed("x", x), indexed("y", x)}, x); }

Tensor detach(Tensor x) {
  const Signature signature = signature_of({indexed("x", x)}, {indexed("y", x)}).alias("y", "x");
  return apply_loops("detach", signature, {x}, {}, [](const GradientArgs& /*args*/) { return Tensors(1); }).front();
}

}  // namespace ops
}  // namespace soybean
