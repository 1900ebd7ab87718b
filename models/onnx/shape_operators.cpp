#include <algorithm>
#include <limits>
#include <numeric>

#include "models/onnx/operators.h"
#include "models/onnx/shapes.h"

namespace soybean {
namespace {

OnnxActivation with_full_shape(Translation& t, const Shape& full) {
  if (full.empty() || full.front() != kSomeBatch) throw InputError("a result whose first dimension is not the batch");
  return t.reshape(t.activation(0), {full.begin() + 1, full.end()});
}

OnnxActivation translate_reshape(Translation& t) {
  return with_full_shape(
      t, reshaped(t.activation(0).full_shape(), t.whole_shape(1), t.node().integer("allowzero", 0) != 0));
}

OnnxActivation translate_expand(Translation& t) {
  OnnxActivation x = t.activation(0);
  const Shape target = t.whole_shape(1);
  const InputError unfit("a shape of {} for a tensor of {}", to_string(target), to_string(x.full_shape()));
  if (target.size() != x.shape.size() + 1 || (target[0] != kSomeBatch && target[0] != 1)) throw InputError(unfit);
  Shape shape = x.shape;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 1) shape[dim] = target[dim + 1];
    if (shape[dim] < 1 || (target[dim + 1] != 1 && target[dim + 1] != shape[dim])) throw InputError(unfit);
  }
  if (shape != x.shape) x.expanded = shape;
  return x;
}

OnnxActivation translate_transpose(Translation& t) {
  const OnnxActivation& x = t.activation(0);
  const Shape perm = t.node().integers("perm");
  Shape dims(x.shape.size() + 1);
  std::iota(dims.begin(), dims.end(), 0);
  if (!std::ranges::is_permutation(perm, dims) || perm.front() != 0 || x.is_final)
    throw InputError("perm={}", to_string(perm));
  OnnxActivation y = x;
  for (size_t i = 0; i < x.shape.size(); ++i) {
    y.shape[i] = x.shape[perm[i + 1] - 1];
    y.order[i] = x.order[perm[i + 1] - 1];
  }
  return y;
}

OnnxActivation translate_concat(Translation& t) {
  const OnnxActivation& first = t.activation(0);
  const int64_t axis = plain_axis(t.node().integer("axis", 0), std::ssize(first.shape) + 1);
  if (axis == 0) throw InputError("axis=0, the batch");
  std::vector<OnnxActivation> parts;
  bool alike = first.order[axis - 1] >= 0;
  for (size_t i = 0; i < t.node().inputs.size(); ++i) {
    parts.push_back(t.activation(i));
    alike = alike && parts.back().order == first.order &&
            t.stored_shape(parts.back()).size() == t.stored_shape(first).size();
  }
  if (parts.size() == 1) return first;
  for (OnnxActivation& part : parts) part = alike ? part : t.as_stored(part);
  return t.add_alike(concat_layer(parts.front().order[axis - 1] + 1), parts);
}

OnnxActivation translate_pad(Translation& t) {
  OnnxActivation x = t.activation(0);
  const Shape pads = t.integers("pads", 1);
  Shape axes = t.integers("", 3);
  if (axes.empty()) axes = {0, 1, 2, 3};
  const InputError unfit("pads={}, which are not a border around an image", to_string(pads));
  if (x.shape.size() != 3 || pads.size() != 2 * axes.size()) throw InputError(unfit);
  if (t.stored_shape(x).size() != 3 || std::ranges::count(x.order, -1) > 0) x = t.as_image(x);
  Sides sides{};
  for (size_t i = 0; i < pads.size(); ++i) {
    const int64_t axis = plain_axis(axes[i % axes.size()], 4);
    if (pads[i] == 0) continue;
    if (pads[i] < 0 || axis == 0 || x.order[axis - 1] == 0) throw InputError(unfit);
    sides[x.order[axis - 1] - 1 + 2 * (i / axes.size())] = pads[i];
  }
  if (sides == Sides{}) return x;
  return t.add_alike(
      pad_layer(sides, std::max<double>(t.number("value", 2).value_or(0), std::numeric_limits<float>::lowest())), {x});
}

OnnxActivation translate_flatten(Translation& t) {
  const OnnxActivation& x = t.activation(0);
  const int64_t axis = t.node().integer("axis", 1);
  if (axis != 1 && axis != -std::ssize(x.shape)) throw InputError("axis={}", axis);
  return t.reshape(x, {volume(x.shape)});
}

OnnxActivation translate_cast(Translation& t) {
  if (!is_onnx_real(t.node().integer("to", 0)))
    throw InputError("to={}, which is not a floating-point type", t.node().integer("to", 0));
  return t.activation(0);
}

}  // namespace

OperatorRules shape_operators() {
  return {
      {"Identity", {"", [](Translation& t) { return t.activation(0); }}},
      {"Cast", {"to saturate round_mode", translate_cast}},
      {"Reshape", {"allowzero", translate_reshape}},
      {"Expand", {"", translate_expand}},
      {"Flatten", {"axis", translate_flatten}},
      {"Squeeze",
       {"axes",
        [](Translation& t) {
          return with_full_shape(t, squeezed(t.activation(0).full_shape(), t.integers("axes", 1)));
        }}},
      {"Unsqueeze",
       {"axes",
        [](Translation& t) {
          return with_full_shape(t, unsqueezed(t.activation(0).full_shape(), t.integers("axes", 1)));
        }}},
      {"Transpose", {"perm", translate_transpose}},
      {"Concat", {"axis", translate_concat}},
      {"Pad", {"mode=constant pads value", translate_pad}},
  };
}

}  // namespace soybean
