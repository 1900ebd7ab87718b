#include "models/onnx/fold.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/core/error.h"
#include "models/onnx/shapes.h"

namespace soybean {
namespace {

constexpr int64_t kMostFoldedRank = 8;

/// The offset in some source of each index, for each dimension of a result.
using Picks = std::vector<std::vector<int64_t>>;

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t dim = shape.size(); dim-- > 1;) strides[dim - 1] = strides[dim] * shape[dim];
  return strides;
}

std::vector<int64_t> steps(int64_t count, int64_t step, int64_t first = 0) {
  std::vector<int64_t> offsets(count);
  for (int64_t i = 0; i < count; ++i) offsets[i] = first + i * step;
  return offsets;
}

Picks every_index(const Shape& shape) {
  const Shape strides = row_major_strides(shape);
  Picks picks;
  for (size_t dim = 0; dim < shape.size(); ++dim) picks.push_back(steps(shape[dim], strides[dim]));
  return picks;
}

void append(OnnxTensor& result, const OnnxTensor& source, int64_t i) {
  result.is_integer ? result.integers.push_back(source.integers[i]) : result.reals.push_back(source.reals[i]);
}

OnnxTensor pick(const OnnxTensor& source, const Picks& picks) {
  OnnxTensor result{{}, source.is_integer};
  for (const std::vector<int64_t>& offsets : picks) result.shape.push_back(std::ssize(offsets));
  for (int64_t i = 0, count = volume(result.shape); i < count; ++i) {
    int64_t offset = 0;
    for (int64_t rest = i, dim = std::ssize(picks) - 1; dim >= 0; rest /= result.shape[dim--])
      offset += picks[dim][rest % result.shape[dim]];
    append(result, source, offset);
  }
  return result;
}

OnnxTensor with_shape(OnnxTensor tensor, Shape shape) {
  tensor.shape = std::move(shape);
  return tensor;
}

OnnxTensor broadcast(const FoldArgs& args, const OnnxTensor& tensor, Shape shape) {
  Shape own = tensor.shape;
  own.insert(own.begin(), std::max(shape.size(), own.size()) - own.size(), 1);
  shape.insert(shape.begin(), own.size() - shape.size(), 1);
  for (size_t dim = 0; dim < own.size(); ++dim) {
    if (own[dim] != 1 && shape[dim] != 1 && own[dim] != shape[dim])
      throw InputError("constants of shapes {} and {}", to_string(own), to_string(shape));
    if (shape[dim] == 1) shape[dim] = own[dim];
  }
  args.require_room(shape);
  Picks picks = every_index(own);
  for (size_t dim = 0; dim < own.size(); ++dim) picks[dim].resize(shape[dim], 0);
  return pick(tensor, picks);
}

/// Each element is `value(i)`.
template <typename Value>
OnnxTensor computed(const Shape& shape, bool is_integer, Value value) {
  OnnxTensor result{shape, is_integer};
  for (int64_t i = 0, count = volume(shape); i < count; ++i) {
    const double number = value(i);
    if (is_integer && !(std::abs(number) < 0x1p63)) throw InputError("a whole number of {}", number);
    is_integer ? result.integers.push_back(static_cast<int64_t>(number))
               : result.reals.push_back(static_cast<float>(number));
  }
  return result;
}

FoldRule unary(double (*function)(double)) {
  return {"", [=](const FoldArgs& args) {
            const OnnxTensor& x = args.input(0);
            return computed(x.shape, x.is_integer, [&](int64_t i) { return function(x.at(i)); });
          }};
}

FoldRule binary(double (*function)(double, double)) {
  return {"", [=](const FoldArgs& args) {
            if (args.inputs.size() > 2) throw InputError("more than two constants");
            const OnnxTensor a = broadcast(args, args.input(0), args.input(1).shape);
            const OnnxTensor b = broadcast(args, args.input(1), a.shape);
            return computed(a.shape, a.is_integer, [&](int64_t i) { return function(a.at(i), b.at(i)); });
          }};
}

OnnxTensor fold_where(const FoldArgs& args) {
  const OnnxTensor a = broadcast(args, broadcast(args, args.input(1), args.input(0).shape), args.input(2).shape);
  const OnnxTensor b = broadcast(args, args.input(2), a.shape);
  const OnnxTensor condition = broadcast(args, args.input(0), a.shape);
  return computed(a.shape, a.is_integer, [&](int64_t i) { return (condition.at(i) != 0 ? a : b).at(i); });
}

OnnxTensor fold_constant(const FoldArgs& args) {
  const OnnxNode& node = args.node;
  if (const auto value = node.get<OnnxConstant>("value"); value && *value) return **value;
  if (const auto value = node.get<float>("value_float")) return {{}, false, {*value}};
  if (const auto value = node.get<int64_t>("value_int")) return {{}, true, {}, {*value}};
  if (const auto values = node.get<std::vector<float>>("value_floats")) return {{std::ssize(*values)}, false, *values};
  if (const auto values = node.get<Shape>("value_ints")) return {{std::ssize(*values)}, true, {}, *values};
  throw InputError("a value that is not numbers");
}

OnnxTensor fold_constant_of_shape(const FoldArgs& args) {
  const OnnxConstant value =
      args.node.get<OnnxConstant>("value").value_or(std::make_shared<OnnxTensor>(OnnxTensor{{}, false, {0}}));
  if (!value || value->size() != 1) throw InputError("a value that is not one number");
  return broadcast(args, with_shape(*value, {}), args.integers("", 0));
}

OnnxTensor fold_cast(const FoldArgs& args) {
  const OnnxTensor& x = args.input(0);
  const int64_t type = args.node.integer("to", 0);
  if (type == kOnnxBool) return computed(x.shape, true, [&](int64_t i) { return x.at(i) != 0 ? 1 : 0; });
  const bool to_integer = type == kOnnxInt32 || type == kOnnxInt64;
  if (!to_integer && !is_onnx_real(type)) throw InputError("to={}", type);
  return to_integer == x.is_integer ? x : computed(x.shape, to_integer, [&](int64_t i) { return x.at(i); });
}

OnnxTensor fold_gather(const FoldArgs& args) {
  const OnnxTensor& x = args.input(0);
  const int64_t axis = plain_axis(args.node.integer("axis", 0), std::ssize(x.shape));
  Shape shape = x.shape;
  shape.insert(shape.erase(shape.begin() + axis), args.input(1).shape.begin(), args.input(1).shape.end());
  args.require_room(shape);
  Picks picks = every_index(x.shape);
  std::vector<int64_t> offsets;
  for (const int64_t index : args.integers("", 1)) offsets.push_back(picks[axis][plain_axis(index, x.shape[axis])]);
  picks[axis] = std::move(offsets);
  return with_shape(pick(x, picks), shape);
}

OnnxTensor fold_gather_elements(const FoldArgs& args) {
  const OnnxTensor& x = args.input(0);
  const Shape places = args.integers("", 1);
  const Shape& shape = args.input(1).shape;
  const int64_t axis = plain_axis(args.node.integer("axis", 0), std::ssize(x.shape));
  if (shape.size() != x.shape.size()) throw InputError("indices of shape {}", to_string(shape));
  const Shape strides = row_major_strides(x.shape);
  OnnxTensor result{shape, x.is_integer};
  for (int64_t i = 0; i < std::ssize(places); ++i) {
    int64_t offset = 0;
    for (int64_t rest = i, dim = std::ssize(shape) - 1; dim >= 0; rest /= shape[dim--])
      offset += plain_axis(dim == axis ? places[i] : rest % shape[dim], x.shape[dim]) * strides[dim];
    append(result, x, offset);
  }
  return result;
}

OnnxTensor fold_tile(const FoldArgs& args) {
  const OnnxTensor& x = args.input(0);
  const Shape repeats = args.integers("", 1);
  if (repeats.size() != x.shape.size()) throw InputError("repeats of {}", to_string(repeats));
  args.require_room(repeats);
  Shape shape = x.shape;
  for (size_t dim = 0; dim < shape.size(); ++dim) shape[dim] = volume({shape[dim], repeats[dim]});
  args.require_room(shape);
  Picks picks = every_index(x.shape);
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    picks[dim].resize(shape[dim]);
    for (int64_t i = x.shape[dim]; i < shape[dim]; ++i) picks[dim][i] = picks[dim][i - x.shape[dim]];
  }
  return pick(x, picks);
}

/// Of a vector, as for the number of elements in a shape.
OnnxTensor fold_product(const FoldArgs& args) {
  const OnnxTensor& x = args.input(0);
  if (x.shape.size() != 1) throw InputError("a constant that is not a vector");
  double product = 1;
  for (int64_t i = 0; i < x.size(); ++i) product *= x.at(i);
  return computed(Shape(args.node.integer("keepdims", 1) != 0 ? 1 : 0, 1), x.is_integer,
                  [=](int64_t /*i*/) { return product; });
}

OnnxTensor fold_slice(const FoldArgs& args) {
  const OnnxTensor& x = args.input(0);
  const Shape strides = row_major_strides(x.shape);
  Picks picks;
  for (const auto& [first, count, step] : slice_range(x.shape, args.integers("starts", 1), args.integers("ends", 2),
                                                      args.integers("axes", 3), args.integers("", 4)))
    picks.push_back(steps(count, step * strides[picks.size()], first * strides[picks.size()]));
  return pick(x, picks);
}

OnnxTensor fold_concat(const FoldArgs& args) {
  OnnxTensor result{args.input(0).shape, args.input(0).is_integer};
  const int64_t axis = plain_axis(args.node.integer("axis", 0), std::ssize(result.shape));
  result.shape[axis] = 0;
  for (size_t i = 0; i < args.inputs.size(); ++i) {
    Shape rest = args.input(i).shape;
    if (rest.size() == result.shape.size()) rest[axis] = result.shape[axis];
    if (rest != result.shape || args.input(i).is_integer != result.is_integer)
      throw InputError("constants that do not fit together");
    result.shape[axis] += args.input(i).shape[axis];
    args.require_room(result.shape);
  }
  const int64_t rows = volume({result.shape.begin(), result.shape.begin() + axis});
  for (int64_t row = 0; row < rows && volume(result.shape) > 0; ++row) {
    for (const OnnxConstant& part : args.inputs) {
      for (int64_t i = 0, length = part->size() / rows; i < length; ++i) append(result, *part, row * length + i);
    }
  }
  return result;
}

OnnxTensor fold_range(const FoldArgs& args) {
  if (args.input(0).size() != 1 || args.input(1).size() != 1 || args.input(2).size() != 1)
    throw InputError("bounds that are not single numbers");
  const double start = args.input(0).at(0);
  const double step = args.input(2).at(0);
  const double count = std::max(std::ceil((args.input(1).at(0) - start) / step), 0.0);
  if (!(count <= static_cast<double>(args.room))) throw InputError("{} numbers, too many to work out", count);
  return computed({static_cast<int64_t>(count)}, args.input(0).is_integer,
                  [&](int64_t i) { return start + static_cast<double>(i) * step; });
}

OnnxTensor fold_scatter(const FoldArgs& args) {
  const OnnxTensor& x = args.input(0);
  const OnnxTensor& updates = args.input(2);
  const Shape places = args.integers("", 1);
  const int64_t depth = args.input(1).shape.empty() ? 0 : args.input(1).shape.back();
  const Shape strides = row_major_strides(x.shape);
  if (depth < 1 || depth > std::ssize(x.shape) || updates.size() != std::ssize(places) / depth * strides[depth - 1])
    throw InputError("indices and updates that do not fit together");
  std::vector<int64_t> sources(x.size(), -1);
  for (int64_t i = 0, run = strides[depth - 1]; i < updates.size(); ++i) {
    int64_t target = i % run;
    for (int64_t dim = 0; dim < depth; ++dim)
      target += plain_axis(places[i / run * depth + dim], x.shape[dim]) * strides[dim];
    sources[target] = i;
  }
  return computed(x.shape, x.is_integer, [&](int64_t i) { return sources[i] < 0 ? x.at(i) : updates.at(sources[i]); });
}

OnnxTensor fold_triangle(const FoldArgs& args) {
  const OnnxTensor& x = args.input(0);
  const Shape diagonal = args.integers("", 1);
  if (x.shape.size() < 2 || diagonal.size() > 1) throw InputError("what is not a matrix and one diagonal");
  const int64_t first = diagonal.empty() ? 0 : diagonal[0];
  const bool upper = args.node.integer("upper", 1) != 0;
  return computed(x.shape, x.is_integer, [&](int64_t i) {
    const int64_t above = i % x.shape.back() - i / x.shape.back() % x.shape.end()[-2];
    return (upper ? above >= first : above <= first) ? x.at(i) : 0;
  });
}

OnnxTensor fold_transpose(const FoldArgs& args) {
  const int64_t rank = std::ssize(args.input(0).shape);
  return transposed(args.input(0), args.node.integers("perm", steps(rank, -1, rank - 1)));
}

}  // namespace

void FoldArgs::require_room(const Shape& shape) const {
  if (std::ranges::any_of(shape, [](int64_t extent) { return extent < 0; }) || std::ssize(shape) > kMostFoldedRank)
    throw InputError("a constant of shape {}", to_string(shape));
  if (volume(shape) > room)
    throw InputError(
        "a constant of shape {}, too large for the limit on those that are worked out; store it as an initializer",
        to_string(shape));
}

const OnnxTensor& FoldArgs::input(size_t i) const {
  if (i >= inputs.size() || !inputs[i]) throw InputError("input {} missing, or not numbers", i);
  // An empty tensor's other extents are bounded by nothing in the file.
  const Shape& shape = inputs[i]->shape;
  if (inputs[i]->size() == 0 && shape.size() != 1) throw InputError("an empty constant of shape {}", to_string(shape));
  return *inputs[i];
}

Shape FoldArgs::integers(const std::string& attribute, size_t i) const {
  if (!node.has_input(i)) return node.integers(attribute);
  if (!input(i).is_integer) throw InputError("input {} not whole numbers", i);
  return input(i).integers;
}

const std::map<std::string, FoldRule>& fold_rules() {
  using Args = const FoldArgs&;
  static const std::map<std::string, FoldRule> rules = {
      {"Constant", {"value value_float value_floats value_int value_ints", fold_constant}},
      {"ConstantOfShape", {"value", fold_constant_of_shape}},
      {"Identity", {"", [](Args args) { return args.input(0); }}},
      {"Cast", {"to saturate round_mode", fold_cast}},
      {"Shape", {"start end", [](Args args) { return shape_as_tensor(args.node, args.input(0).shape); }}},
      {"Gather", {"axis", fold_gather}},
      {"GatherElements", {"axis", fold_gather_elements}},
      {"Tile", {"", fold_tile}},
      {"ReduceProd", {"axes keepdims noop_with_empty_axes=0", fold_product}},
      {"Slice", {"starts ends axes", fold_slice}},
      {"Concat", {"axis", fold_concat}},
      {"Transpose", {"perm", fold_transpose}},
      {"Expand", {"", [](Args args) { return broadcast(args, args.input(0), args.integers("", 1)); }}},
      {"Reshape",
       {"allowzero",
        [](Args args) {
          return with_shape(args.input(0), reshaped(args.input(0).shape, args.integers("", 1),
                                                    args.node.integer("allowzero", 0) != 0));
        }}},
      {"Squeeze",
       {"axes",
        [](Args args) { return with_shape(args.input(0), squeezed(args.input(0).shape, args.integers("axes", 1))); }}},
      {"Unsqueeze",
       {"axes",
        [](Args args) {
          return with_shape(args.input(0), unsqueezed(args.input(0).shape, args.integers("axes", 1)));
        }}},
      {"Add", binary([](double a, double b) { return a + b; })},
      {"Sub", binary([](double a, double b) { return a - b; })},
      {"Mul", binary([](double a, double b) { return a * b; })},
      {"Div", binary([](double a, double b) { return a / b; })},
      {"Mod", {"fmod=0", binary([](double a, double b) { return a - b * std::floor(a / b); }).fold}},
      {"Equal", binary([](double a, double b) { return a == b ? 1.0 : 0.0; })},
      {"Less", binary([](double a, double b) { return a < b ? 1.0 : 0.0; })},
      {"LessOrEqual", binary([](double a, double b) { return a <= b ? 1.0 : 0.0; })},
      {"Greater", binary([](double a, double b) { return a > b ? 1.0 : 0.0; })},
      {"GreaterOrEqual", binary([](double a, double b) { return a >= b ? 1.0 : 0.0; })},
      {"And", binary([](double a, double b) { return std::min(a, b); })},
      {"Or", binary([](double a, double b) { return std::max(a, b); })},
      {"Min", binary([](double a, double b) { return std::min(a, b); })},
      {"Max", binary([](double a, double b) { return std::max(a, b); })},
      {"Not", unary([](double x) { return x == 0 ? 1.0 : 0.0; })},
      {"Pow", binary([](double a, double b) { return std::pow(a, b); })},
      {"Sin", unary([](double x) { return std::sin(x); })},
      {"Cos", unary([](double x) { return std::cos(x); })},
      {"Range", {"", fold_range}},
      {"ScatterND", {"reduction=none", fold_scatter}},
      {"Trilu", {"upper", fold_triangle}},
      {"Where", {"", fold_where}},
      {"Neg", unary([](double x) { return -x; })},
      {"Sqrt", unary([](double x) { return std::sqrt(x); })},
      {"Reciprocal", unary([](double x) { return 1 / x; })},
      {"Floor", unary([](double x) { return std::floor(x); })},
      {"Ceil", unary([](double x) { return std::ceil(x); })},
  };
  return rules;
}

OnnxTensor transposed(const OnnxTensor& tensor, const Shape& order) {
  if (!std::ranges::is_permutation(order, steps(std::ssize(tensor.shape), 1)))
    throw InputError("perm={}", to_string(order));
  const Picks own = every_index(tensor.shape);
  Picks picks;
  for (const int64_t dim : order) picks.push_back(own[dim]);
  return pick(tensor, picks);
}

}  // namespace soybean
