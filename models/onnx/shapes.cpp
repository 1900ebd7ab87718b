#include "models/onnx/shapes.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "engine/core/error.h"

namespace soybean {

int64_t plain_axis(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank) throw InputError("axis or index {} of {}", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Shape reshaped(const Shape& shape, Shape target, bool allow_zero) {
  const InputError unfit("a shape of {} for a tensor of {}", to_string(target), to_string(shape));
  int64_t* open = nullptr;
  for (size_t dim = 0; dim < target.size(); ++dim) {
    if (target[dim] == 0 && !allow_zero && dim < shape.size()) target[dim] = shape[dim];
    if (target[dim] == -1 && open == nullptr) *(open = &target[dim]) = 1;
    if (target[dim] < 0) throw InputError(unfit);
  }
  if (open != nullptr && volume(target) > 0) *open = volume(shape) / volume(target);
  if (volume(target) != volume(shape)) throw InputError(unfit);
  return target;
}

Shape squeezed(const Shape& shape, const Shape& axes) {
  std::set<int64_t> dropped;
  for (const int64_t axis : axes) dropped.insert(plain_axis(axis, std::ssize(shape)));
  Shape rest;
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    if (dropped.contains(dim) && shape[dim] != 1) throw InputError("axis {}, which has {} elements", dim, shape[dim]);
    if (axes.empty() ? shape[dim] != 1 : !dropped.contains(dim)) rest.push_back(shape[dim]);
  }
  return rest;
}

Shape unsqueezed(Shape shape, Shape axes) {
  for (int64_t& axis : axes) axis = plain_axis(axis, std::ssize(shape) + std::ssize(axes));
  std::sort(axes.begin(), axes.end());
  if (std::adjacent_find(axes.begin(), axes.end()) != axes.end()) throw InputError("axes={}", to_string(axes));
  for (const int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
  return shape;
}

OnnxTensor shape_as_tensor(const OnnxNode& node, const Shape& shape) {
  const int64_t rank = std::ssize(shape);
  const auto place = [&](int64_t dim) { return std::clamp<int64_t>(dim < 0 ? dim + rank : dim, 0, rank); };
  const int64_t start = place(node.integer("start", 0));
  const int64_t end = std::max(start, place(node.integer("end", rank)));
  return {{end - start}, true, {}, {shape.begin() + start, shape.begin() + end}};
}

std::vector<SliceRange> slice_range(const Shape& shape, const Shape& starts, const Shape& ends, Shape axes,
                                    Shape steps) {
  if (axes.empty()) {
    axes.resize(starts.size());
    std::iota(axes.begin(), axes.end(), 0);
  }
  if (steps.empty()) steps.assign(starts.size(), 1);
  if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != starts.size() ||
      std::ranges::count(steps, 0) > 0)
    throw InputError("starts, ends, axes and steps that do not fit together");
  std::vector<SliceRange> all;
  for (const int64_t extent : shape) all.push_back({0, extent});
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t dim = plain_axis(axes[i], std::ssize(shape));
    const int64_t extent = shape[dim];
    const int64_t step = std::clamp(steps[i], -extent - 1, extent + 1);
    const int64_t back = step < 0 ? 1 : 0;
    const auto place = [&](int64_t index) {
      return std::clamp(index < 0 ? index + extent : index, -back, extent - back);
    };
    const int64_t span = (place(ends[i]) - place(starts[i])) * (step < 0 ? -1 : 1);
    all[dim] = {place(starts[i]), divide_up(std::max<int64_t>(span, 0), std::abs(step)), step};
  }
  return all;
}

}  // namespace soybean
