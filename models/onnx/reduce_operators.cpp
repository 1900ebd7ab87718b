#include <array>
#include <set>

#include "models/onnx/operators.h"
#include "models/onnx/shapes.h"

namespace soybean {
namespace {

/// Pools the rows of an image, its columns or both, each to one.
OnnxActivation pool_whole(Translation& t, const OnnxActivation& image, bool rows, bool columns) {
  const Pair window = {rows ? image.shape[1] : 1, columns ? image.shape[2] : 1};
  if (t.node().op == "ReduceMax") return t.add(max_pool_layer(window), {image});
  const Pair size = {image.shape[1] / window[0], image.shape[2] / window[1]};
  OnnxActivation mean = t.add(size == Pair{1, 1} ? global_pool_layer() : adaptive_pool_layer(size), {image});
  if (t.node().op == "ReduceSum") return t.add(affine_layer({static_cast<double>(window[0] * window[1])}, {}), {mean});
  return mean;
}

/// A pool over an image whose channels are one of the dimensions that stay.
OnnxActivation translate_reduce(Translation& t) {
  OnnxActivation x = t.activation(0);
  const Shape axes = t.integers("axes", 1);
  std::set<int64_t> reduced;
  for (const int64_t axis : axes) reduced.insert(plain_axis(axis, std::ssize(x.shape) + 1) - 1);
  if (reduced.empty() || reduced.contains(-1) || reduced.size() == x.shape.size())
    throw InputError("axes={}, which are not some of a sample's dimensions", to_string(axes));

  Shape result;
  int channels = -1;
  for (int dim = 0; dim < std::ssize(x.shape); ++dim) {
    const bool stays = !reduced.contains(dim);
    if (stays && (channels < 0 || x.order[dim] == 0)) channels = dim;
    if (stays || t.node().integer("keepdims", 1) != 0) result.push_back(stays ? x.shape[dim] : 1);
  }
  x.shape.resize(3, 1);
  x.order.resize(3, -1);
  const std::array dims = {channels, channels == 0 ? 1 : 0, channels == 2 ? 1 : 2};
  OnnxActivation image = x;
  for (int i = 0; i < 3; ++i) {
    image.shape[i] = x.shape[dims[i]];
    image.order[i] = x.order[dims[i]];
  }
  image = pool_whole(t, t.as_image(image), reduced.contains(dims[1]), reduced.contains(dims[2]));
  OnnxActivation y = image;
  for (int i = 0; i < 3; ++i) {
    y.shape[dims[i]] = image.shape[i];
    y.order[dims[i]] = i;
  }
  return t.reshape(y, result);
}

}  // namespace

OperatorRules reduce_operators() {
  OperatorRules rules;
  for (const char* op : {"ReduceMean", "ReduceSum", "ReduceMax"})
    rules[op] = {"axes keepdims noop_with_empty_axes", translate_reduce};
  return rules;
}

}  // namespace soybean
