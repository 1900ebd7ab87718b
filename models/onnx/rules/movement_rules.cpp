#include <algorithm>
#include <numeric>

#include "engine/core/text.h"
#include "models/onnx/reading.h"
#include "models/onnx/shapes.h"
#include "ops/ops.h"

namespace soybean {

namespace {

Term read_flatten(Reading& r) {
  const Term x = r.input(0);
  const int64_t given = r.node().integer("axis", 1);
  const int64_t axis = given == std::ssize(x.shape) ? given : plain_axis(given, std::ssize(x.shape));
  const int64_t rows = volume({x.shape.begin(), x.shape.begin() + axis});
  return r.reshaped(x, {rows, volume(x.shape) / rows});
}

// Extents of 1 are left out, so that a sample of six dimensions fits beside our batch.
Term transposed_term(Reading& r, const Term& x, const Shape& perm) {
  const Shape sample = r.sample_shape(x);
  Term y = x;
  y.repeated.clear();
  for (int dim = 0; dim < std::ssize(perm); ++dim) {
    y.shape[dim] = x.shape[perm[dim]];
    if (perm[dim] == x.batch.dim) y.batch.dim = dim;
  }
  if (x.constant != nullptr && !x.is_transposed && perm == Shape{1, 0} && x.shape == x.constant->tensor->shape) {
    y.is_transposed = true;
    return y;
  }
  Shape kept(x.varies ? 1 : 0, r.context.samples);
  std::vector<int> moved(kept.size(), 0);
  const auto is_long = [](int64_t extent) { return extent > 1; };
  for (const int64_t dim : perm) {
    if (is_long(sample[dim]))
      moved.push_back(
          static_cast<int>(std::ssize(kept) + std::count_if(sample.begin(), sample.begin() + dim, is_long)));
  }
  std::ranges::copy_if(sample, std::back_inserter(kept), is_long);
  y.tensor = ops::permute(r.shaped(x, kept), moved);
  y.constant = nullptr;
  return y;
}

Term read_transpose_node(Reading& r) {
  const Term x = r.parameter(0);
  Shape order(x.shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  const Shape perm = r.node().integers("perm", order);
  if (!std::ranges::is_permutation(perm, order)) throw InputError("perm={}", to_string(perm));
  return transposed_term(r, x, perm);
}

Term read_depth_to_space(Reading& r) {
  const Term x = r.input(0);
  const int64_t side = r.node().integer("blocksize", 0);
  if (x.shape.size() != 4 || side < 1 || side > x.shape[1] || x.shape[1] % (side * side) != 0)
    throw InputError("blocksize={} for shape {}", side, to_string(x.shape));
  const auto [n, c, h, w] = std::array{x.shape[0], x.shape[1] / side / side, x.shape[2], x.shape[3]};
  const Term blocks = r.node().get<std::string>("mode") == "CRD"
                          ? transposed_term(r, r.reshaped(x, {n, c, side, side, h, w}), {0, 1, 4, 2, 5, 3})
                          : transposed_term(r, r.reshaped(x, {n, side, side, c, h, w}), {0, 3, 4, 1, 5, 2});
  return r.reshaped(blocks, {n, c, h * side, w * side});
}

Term expanded_term(Reading& r, const Term& given, const Shape& whole) {
  Shape own = given.shape;
  own.insert(own.begin(), whole.size() - own.size(), 1);
  std::vector<int> axes;
  for (int axis = -1; axis >= -std::ssize(own); --axis) {
    if (own.end()[axis] != whole.end()[axis]) axes.push_back(axis);
  }
  const Alignment aligned = r.align({r.reshaped(given, own)}, axes);
  const Tensor x = r.enter(aligned, 0);
  Shape shape = x.shape();
  for (const int axis : axes) shape.end()[axis] = whole.end()[axis];
  Term y = r.leave(aligned, axes.empty() ? x : ops::expand(x, shape));
  y.repeated.insert(axes.begin(), axes.end());
  return y;
}

/// Something learned that is repeated for each sample, as a decoder's queries are, gets the batch from there on. The
/// node's second input has the extents or the repeats.
Term with_batch_if_repeated(Reading& r, Term x) {
  const OnnxConstant marks = r.input(1).constant->from_batch;
  if (x.varies || (!marks && r.context.is_batch_free) || r.context.file_batch == 1) return x;
  const auto rank = static_cast<int>(x.shape.size());
  const int axis = marks ? static_cast<int>(std::ranges::find(marks->integers, 1) - marks->integers.end()) : -rank;
  if (!x.repeated.contains(axis) || x.shape.end()[axis] != r.context.file_batch) return x;
  Shape shape = x.shape;
  shape.insert(shape.begin(), 1);
  const Tensor one = ops::slice(r.shaped(x, shape), axis, 0, 1);
  shape = one.shape();
  shape[0] = r.context.samples;
  return {x.shape, ops::expand(one, shape), nullptr, true, {rank + axis}, x.is_integer, x.is_learned};
}

Term read_expand(Reading& r) {
  const Term x = r.parameter(0);
  return with_batch_if_repeated(r, expanded_term(r, x, ops::broadcast_shape(x.shape, r.integers("", 1))));
}

Term read_tile(Reading& r) {
  Term x = r.parameter(0);
  const Shape repeats = r.integers("", 1);
  if (repeats.size() != x.shape.size() || repeats.empty() || std::ranges::min(repeats) < 1)
    throw InputError("repeats of {}", to_string(repeats));
  Shape whole = x.shape;
  for (int dim = 0; dim < std::ssize(repeats); ++dim) {
    whole[dim] = volume({whole[dim], repeats[dim]});
    if (repeats[dim] == 1 || x.shape[dim] == 1) continue;
    if (dim == x.batch.dim) throw InputError("repeats of the batch");
    Shape parted = x.shape;
    Shape joined = x.shape;
    parted.insert(parted.begin() + dim, 1);
    x = r.reshaped(x, parted);
    parted[dim] = repeats[dim];
    joined[dim] = whole[dim];
    x = r.reshaped(expanded_term(r, x, parted), joined);
  }
  return with_batch_if_repeated(r, expanded_term(r, x, whole));
}

Term sliced_term(Reading& r, const Term& x, int axis, const SliceRange& indices) {
  if (indices.count == x.shape.end()[axis] && indices.step == 1) return x;
  if (indices.count == 0) throw InputError("an empty result");
  const Alignment aligned = r.align({x}, {axis});
  return r.leave(aligned, ops::slice(r.enter(aligned, 0), axis, indices.first, indices.count, indices.step));
}

Term read_slice(Reading& r) {
  Term x = r.parameter(0);
  const Shape shape = x.shape;
  const std::vector<SliceRange> all =
      slice_range(shape, r.integers("starts", 1), r.integers("ends", 2), r.integers("axes", 3), r.integers("", 4));
  for (int dim = 0; dim < std::ssize(shape); ++dim) x = sliced_term(r, x, Reading::axis_of(x, dim), all[dim]);
  return x;
}

std::vector<Term> read_split(Reading& r) {
  const Term x = r.parameter(0);
  const int axis = Reading::axis_of(x, r.node().integer("axis", 0));
  Shape sizes = r.integers("split", 1);
  const int64_t extent = x.shape.end()[axis];
  const int64_t parts = std::ssize(r.node().outputs);
  for (int64_t first = 0, each = sizes.empty() ? divide_up(extent, parts) : 0; each > 0 && first < extent;
       first += each)
    sizes.push_back(std::min(each, extent - first));
  if (std::ssize(sizes) != parts) throw InputError("parts of {} for {} outputs", to_string(sizes), parts);
  const Alignment aligned = r.align({x}, {axis});
  std::vector<Term> outputs;
  for (const Tensor& part : ops::split(r.enter(aligned, 0), axis, sizes)) outputs.push_back(r.leave(aligned, part));
  return outputs;
}

/// One that is read through a window must be computed, and have all our samples.
Tensor as_window_operand(Reading& r, const Alignment& aligned, size_t i) {
  const Tensor x = r.enter(aligned, i);
  if (aligned.terms[i].varies) return x;
  Shape shape = x.shape();
  if (aligned.varies) shape[0] = r.context.samples;
  return ops::expand(x, shape);
}

Term read_concat_node(Reading& r) {
  std::vector<Term> parts;
  for (size_t i = 0; i < r.node().inputs.size(); ++i) parts.push_back(r.parameter(i));
  const int axis = Reading::axis_of(r.input(0), r.node().integer("axis", 0));
  if (parts.size() == 1) return parts.front();
  const Alignment aligned = r.align(parts, {axis});
  Tensors tensors;
  for (size_t i = 0; i < parts.size(); ++i) tensors.push_back(as_window_operand(r, aligned, i));
  return r.leave(aligned, concat(tensors, static_cast<int>(tensors[0].shape().size()) + axis));
}

Term read_pad_node(Reading& r) {
  Term x = r.input(0);
  const Shape pads = r.integers("pads", 1);
  Shape given = r.integers("", 3);
  for (int64_t dim = 0; !r.node().has_input(3) && dim < std::ssize(x.shape); ++dim) given.push_back(dim);
  if (pads.size() != 2 * given.size()) throw InputError("pads={}", to_string(pads));
  std::vector<int> axes;
  std::array sides = {Shape(x.shape.size() + 1), Shape(x.shape.size() + 1)};
  for (size_t i = 0; i < pads.size(); ++i) {
    if (pads[i] != 0)
      sides[i / given.size()].end()[axes.emplace_back(Reading::axis_of(x, given[i % given.size()]))] = pads[i];
  }
  if (axes.empty()) return x;
  const Alignment aligned = r.align({x}, axes);
  const Tensor inner = as_window_operand(r, aligned, 0);
  for (Shape& side : sides) side.erase(side.begin(), side.end() - std::ssize(inner.shape()));
  return r.leave(aligned, ops::pad_dims(inner, sides[0], sides[1], r.number("value", 2).value_or(0)));
}

/// `gathered` is the result's shape.
Term gather_by_constant(Reading& r, const Term& x, int axis, const Folded& given, const Shape& gathered) {
  const int64_t extent = x.shape.end()[axis];
  if (!given.tensor->is_integer) throw InputError("input 1 not whole numbers");
  Shape indices = given.tensor->integers;
  for (int64_t& index : indices) index = plain_axis(index, extent);
  const auto breaks_run = [](int64_t a, int64_t b) { return b != a + 1; };
  if (std::ranges::adjacent_find(indices, breaks_run) == indices.end())
    return r.reshaped(sliced_term(r, x, axis, {indices.front(), std::ssize(indices), 1}), gathered);
  if (extent > kMaxClasses) throw InputError("an axis of over {} elements", kMaxClasses);
  const Alignment aligned = r.align({x}, {axis});
  const Tensor from = r.enter(aligned, 0);
  const Tensor vector = r.as_vector({.shape = given.tensor->shape, .constant = &given});
  return r.reshaped(r.leave(aligned, ops::gather(from, cast(vector, ElementType::Int32), axis)), gathered);
}

/// Whether the rows along the first dimension are all alike.
bool repeats_first_row(const OnnxTensor& tensor) {
  const std::vector<int64_t>& all = tensor.integers;
  return tensor.is_integer && tensor.shape.size() > 1 &&
         std::equal(all.begin() + tensor.size() / tensor.shape[0], all.end(), all.begin());
}

/// Each sample picks the same indices of its own, as in `mask[batch_index, key_index]`.
Term read_gather_nd(Reading& r) {
  const Term x = r.input(0);
  const Shape all = r.integers("", 1);
  Shape gathered = r.input(1).shape;
  const int64_t batch = r.context.file_batch;
  const int64_t depth = gathered.empty() ? 0 : gathered.back();
  const auto mixes = [] { return InputError("indices that are not the same in each sample"); };
  if (!x.varies || depth < 1 || depth > std::ssize(x.shape) || x.shape[0] != batch || x.batch.dim > 0 ||
      gathered.size() < 2 || gathered[0] != batch)
    throw mixes();
  OnnxTensor indices{{std::ssize(all) / depth / batch}, true};
  for (int64_t i = 0; i < batch * indices.shape[0]; ++i) {
    int64_t index = 0;
    for (int64_t dim = 1; dim < depth; ++dim)
      index = index * x.shape[dim] + plain_axis(all[i * depth + dim], x.shape[dim]);
    if (i < indices.shape[0]) indices.integers.push_back(index);
    if (all[i * depth] != i / indices.shape[0] || index != indices.integers[i % indices.shape[0]]) throw mixes();
  }
  gathered.insert(gathered.erase(gathered.end() - 1), x.shape.begin() + depth, x.shape.end());
  const int64_t picked = volume({x.shape.begin() + 1, x.shape.begin() + depth});
  return gather_by_constant(r, r.reshaped(x, {batch, picked, volume(x.shape) / batch / picked}), -2,
                            r.constants.derived(printable(r.node().outputs.front()), indices), gathered);
}

Term read_gather(Reading& r) {
  const Term x = r.parameter(0);
  const Term indices = r.input(1);
  const int axis = Reading::axis_of(x, r.node().integer("axis", 0));
  Shape gathered = x.shape;
  gathered.insert(gathered.erase(gathered.end() + axis), indices.shape.begin(), indices.shape.end());
  if (indices.constant != nullptr) {
    Term y = gather_by_constant(r, x, axis, *indices.constant, gathered);
    if (axis == -std::ssize(x.shape) && repeats_first_row(*indices.constant->tensor))
      y.repeated.insert(-static_cast<int>(gathered.size()));
    return y;
  }
  if (x.varies || axis != -std::ssize(x.shape) || x.shape[0] > kMaxClasses)
    throw InputError("indices that are not constant, for what is not the rows of a table");
  const Alignment aligned = r.align({indices});
  const Tensor ids = cast(r.enter(aligned, 0), ElementType::Int32);
  return {gathered,      ops::embedding(ids, r.shaped(x, {x.shape[0], volume(x.shape) / x.shape[0]})),
          nullptr,       indices.varies,
          indices.batch, x.is_integer,
          x.is_learned};
}

OnnxRule reshaping_rule(const char* attributes, Shape (*shape)(const Reading&, const Shape&)) {
  return rule_of(attributes, [=](Reading& r) { return r.reshaped(r.input(0), shape(r, r.input(0).shape)); });
}

}  // namespace

OnnxRules movement_rules() {
  using R = const Reading&;
  return {
      {"Reshape", reshaping_rule("allowzero",
                                 [](R r, const Shape& x) {
                                   return reshaped(x, r.target_shape(r.input(0), 1),
                                                   r.node().integer("allowzero", 0) != 0);
                                 })},
      {"Squeeze", reshaping_rule("axes", [](R r, const Shape& x) { return squeezed(x, r.integers("axes", 1)); })},
      {"Unsqueeze", reshaping_rule("axes", [](R r, const Shape& x) { return unsqueezed(x, r.integers("axes", 1)); })},
      {"Flatten", rule_of("axis", read_flatten)},
      {"Transpose", rule_of("perm", read_transpose_node)},
      {"Expand", rule_of("", read_expand)},
      {"Slice", rule_of("starts ends axes", read_slice)},
      {"Split", {"axis split num_outputs", read_split}},
      {"Concat", rule_of("axis", read_concat_node)},
      {"Pad", rule_of("mode=constant pads value", read_pad_node)},
      {"Gather", rule_of("axis", read_gather)},
      {"GatherND", rule_of("batch_dims=0", read_gather_nd)},
      {"Tile", rule_of("", read_tile)},
      {"DepthToSpace", rule_of("blocksize mode=DCR mode=CRD", read_depth_to_space)},
  };
}

}  // namespace soybean
