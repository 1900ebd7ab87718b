#include "ops/view/view.h"

#include <algorithm>
#include <numeric>

#include "engine/core/error.h"
#include "ops/kernels/loops.h"
#include "ops/kernels/mapping.h"

namespace soybean::ops {

namespace {

/// Two sets of indices for the same memory.
struct Aliasing {
  std::string name;
  Indexed from;
  Indexed to;
  std::vector<std::pair<std::string, int64_t>> extents = {};
  IndexNames wholes = {};
  /// An index that stands for a batch of one sample.
  std::string batch = {};
};

Tensor apply_alias(const Aliasing& view, Tensor x, Form form = {}) {
  Signature signature = signature_of({view.from}, {view.to}).alias(view.to.name, view.from.name);
  for (const auto& [index, extent] : view.extents) signature.extent(index, extent);
  for (const std::string& index : view.wholes) signature.whole(index);
  if (!view.batch.empty()) signature.role(view.batch, IndexRole::Batch);
  const auto gradient = [view](const GradientArgs& args) -> Tensors {
    return {apply_alias({view.name + " dx", view.to.named("dy"), view.from.named("dx")}, args.dy())};
  };
  return apply_loops(view.name, signature, {x}, {}, gradient, std::move(form)).front();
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

  Aliasing view{"reshape", {"x", {}}, {"y", {}}};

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

/// The indices that have several places, as they follow each other in memory.
IndexNames stored_indices(const Indexed& operand, const Shape& shape) {
  IndexNames names;
  const auto rank = static_cast<int>(shape.size());
  for (int position = 0; position < rank; ++position) {
    const int dim = stored_dim(operand.order, rank, position);
    if (shape[dim] > 1 || dim == 0) names.push_back(operand.dims[dim]);
  }
  return names;
}

}  // namespace

Tensor reshape(Tensor x, const Shape& shape) {
  const Shape own = x.shape();
  if (own == shape) return x;
  if (std::ranges::any_of(shape, [](int64_t extent) { return extent < 1; }) || volume(shape) != volume(own))
    throw InputError("reshape: a tensor of shape {} cannot have shape {}", to_string(own), to_string(shape));
  Aliasing view = ReshapeIndices(own, shape).view;
  if (own.size() > 2 && shape.size() > 1 && own[0] == shape[0] && own[1] == shape[1])
    view.from.order = view.to.order = indexed("x", x).order;
  if (x.graph().tensor(x.id()).is_batched() && view.to.find("n") == 0) view.batch = "n";
  // An input is fed in its reader's order, and images can only be fed in their own.
  const bool is_reordered_input =
      x.graph().tensor(x.id()).kind == TensorKind::Input && view.from.order != indexed("x", x).order;
  return apply_alias(view, is_reordered_input ? own_copy(x) : x, {Form::Kind::Reshape});
}

Tensor permute(Tensor x, const std::vector<int>& order) {
  const Indexed from = indexed("x", x);
  Indexed to{"y", {}};
  Form form{Form::Kind::Permute};
  Shape shape;
  for (const int dim : order) {
    form.dims.push_back(checked_dim("permute", x, dim));
    to.dims.push_back(from.dims[form.dims.back()]);
    shape.push_back(x.shape()[form.dims.back()]);
  }
  if (!std::ranges::is_permutation(to.dims, from.dims))
    throw InputError("permute: its order must have each dimension of {} once", to_string(x.shape()));
  if (to.dims == from.dims) return x;
  for (const StorageOrder stored : {StorageOrder::RowMajor, StorageOrder::ChannelsLast}) {
    const Indexed same{"y", to.dims, stored};
    if (stored_indices(same, shape) == stored_indices(from, x.shape()))
      return apply_alias({"permute", from, same}, x, form);
  }
  return apply_mapping({"permute", {}, {from}, to}, {x}, form);
}

Tensor move_dim(Tensor x, int from, int to) {
  std::vector<int> order(x.shape().size());
  std::iota(order.begin(), order.end(), 0);
  const int moved = checked_dim("move_dim", x, from);
  order.erase(order.begin() + moved);
  order.insert(order.begin() + checked_dim("move_dim", x, to), moved);
  return permute(x, order);
}

Tensor own_copy(Tensor x) { return apply_alias({"pass", indexed("x", x), indexed("y", x)}, x); }

Tensor detach(Tensor x) {
  const Signature signature = signature_of({indexed("x", x)}, {indexed("y", x)}).alias("y", "x");
  return apply_loops("detach", signature, {x}, {}, [](const GradientArgs& /*args*/) { return Tensors(1); }).front();
}

}  // namespace soybean::ops
