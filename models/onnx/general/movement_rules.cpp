#include <algorithm>
#include <numeric>

#include "models/onnx/general/reading.h"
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
Term read_transpose(Reading& r) {
  Term x = r.parameter(0);
  Shape order(x.shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  const Shape perm = r.node().integers("perm", order);
  if (!std::ranges::is_permutation(perm, order)) throw InputError("perm={}", to_string(perm));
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

Term read_expand(Reading& r) {
  const Term given = r.parameter(0);
  const Shape whole = ops::broadcast_shape(given.shape, r.integers("", 1));
  Shape own = given.shape;
  own.insert(own.begin(), whole.size() - own.size(), 1);
  std::vector<int> axes;
  for (int axis = -1; axis >= -std::ssize(own); --axis) {
    if (own.end()[axis] != whole.end()[axis]) axes.push_back(axis);
  }
  const Frame frame = r.frame({r.reshaped(given, own)}, axes);
  const Tensor x = r.enter(frame, 0);
  Shape shape = x.shape();
  for (const int axis : axes) shape.end()[axis] = whole.end()[axis];
  Term y = r.leave(frame, axes.empty() ? x : ops::expand(x, shape));
  y.repeated.insert(axes.begin(), axes.end());
  return y;
}

Term sliced_term(Reading& r, const Term& x, int axis, const SlicePlaces& places) {
  if (places.count == x.shape.end()[axis] && places.step == 1) return x;
  if (places.count == 0) throw InputError("an empty result");
  const Frame frame = r.frame({x}, {axis});
  return r.leave(frame, ops::slice(r.enter(frame, 0), axis, places.first, places.count, places.step));
}

Term read_slice(Reading& r) {
  Term x = r.parameter(0);
  const Shape shape = x.shape;
  const std::vector<SlicePlaces> all =
      slice_places(shape, r.integers("starts", 1), r.integers("ends", 2), r.integers("axes", 3), r.integers("", 4));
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
  const Frame frame = r.frame({x}, {axis});
  std::vector<Term> outputs;
  for (const Tensor& part : ops::split(r.enter(frame, 0), axis, sizes)) outputs.push_back(r.leave(frame, part));
  return outputs;
}

/// One that is read through a window must be computed, and have all our samples.
Tensor as_window_operand(Reading& r, const Frame& frame, size_t i) {
  const Tensor x = r.enter(frame, i);
  if (frame.terms[i].varies) return x;
  Shape shape = x.shape();
  if (frame.varies) shape[0] = r.context.samples;
  return ops::expand(x, shape);
}

Term read_concat(Reading& r) {
  std::vector<Term> parts;
  for (size_t i = 0; i < r.node().inputs.size(); ++i) parts.push_back(r.parameter(i));
  const int axis = Reading::axis_of(r.input(0), r.node().integer("axis", 0));
  if (parts.size() == 1) return parts.front();
  const Frame frame = r.frame(parts, {axis});
  Tensors tensors;
  for (size_t i = 0; i < parts.size(); ++i) tensors.push_back(as_window_operand(r, frame, i));
  return r.leave(frame, concat(tensors, static_cast<int>(tensors[0].shape().size()) + axis));
}

Term read_pad(Reading& r) {
  const Term x = r.input(0);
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
  const Frame frame = r.frame({x}, axes);
  const Tensor inner = as_window_operand(r, frame, 0);
  for (Shape& side : sides) side.erase(side.begin(), side.end() - std::ssize(inner.shape()));
  return r.leave(frame, ops::pad_dims(inner, sides[0], sides[1], r.number("value", 2).value_or(0)));
}

/// `gathered` is the result's shape.
Term gather_by_constant(Reading& r, const Term& x, int axis, const Shape& gathered) {
  const int64_t extent = x.shape.end()[axis];
  Shape places = r.integers("", 1);
  for (int64_t& place : places) place = plain_axis(place, extent);
  const auto breaks_run = [](int64_t a, int64_t b) { return b != a + 1; };
  if (std::ranges::adjacent_find(places, breaks_run) == places.end())
    return r.reshaped(sliced_term(r, x, axis, {places.front(), std::ssize(places), 1}), gathered);
  if (extent > kMaxClasses) throw InputError("an axis of over {} places", kMaxClasses);
  const Frame frame = r.frame({x}, {axis});
  const Tensor from = r.enter(frame, 0);
  return r.reshaped(r.leave(frame, ops::gather(from, cast(r.as_vector(r.input(1)), ElementType::Int32), axis)),
                    gathered);
}

Term read_gather(Reading& r) {
  const Term x = r.parameter(0);
  const Term places = r.input(1);
  const int axis = Reading::axis_of(x, r.node().integer("axis", 0));
  Shape gathered = x.shape;
  gathered.insert(gathered.erase(gathered.end() + axis), places.shape.begin(), places.shape.end());
  if (places.constant != nullptr) return gather_by_constant(r, x, axis, gathered);
  if (x.varies || axis != -std::ssize(x.shape) || x.shape[0] > kMaxClasses)
    throw InputError("indices that are not constant, for what is not the rows of a table");
  const Frame frame = r.frame({places});
  const Tensor ids = cast(r.enter(frame, 0), ElementType::Int32);
  return {gathered,     ops::embedding(ids, r.shaped(x, {x.shape[0], volume(x.shape) / x.shape[0]})),
          nullptr,      places.varies,
          places.batch, x.is_integer,
          x.is_learned};
}

GeneralRule reshaping_rule(const char* attributes, Shape (*shape)(const Reading&, const Shape&)) {
  return rule_of(attributes, [=](Reading& r) { return r.reshaped(r.input(0), shape(r, r.input(0).shape)); });
}

}  // namespace

GeneralRules movement_rules() {
  using R = const Reading&;
  return {
      {"Reshape", reshaping_rule("allowzero",
                                 [](R r, const Shape& x) {
                                   return reshaped(x, r.integers("", 1), r.node().integer("allowzero", 0) != 0);
                                 })},
      {"Squeeze", reshaping_rule("axes", [](R r, const Shape& x) { return squeezed(x, r.integers("axes", 1)); })},
      {"Unsqueeze", reshaping_rule("axes", [](R r, const Shape& x) { return unsqueezed(x, r.integers("axes", 1)); })},
      {"Flatten", rule_of("axis", read_flatten)},
      {"Transpose", rule_of("perm", read_transpose)},
      {"Expand", rule_of("", read_expand)},
      {"Slice", rule_of("starts ends axes", read_slice)},
      {"Split", {"axis split num_outputs", read_split}},
      {"Concat", rule_of("axis", read_concat)},
      {"Pad", rule_of("mode=constant pads value", read_pad)},
      {"Gather", rule_of("axis", read_gather)},
  };
}

}  // namespace soybean
