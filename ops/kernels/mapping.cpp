#include "ops/kernels/mapping.h"

#include <algorithm>

#include "engine/device/grids.h"
#include "ops/kernels/loops.h"
#include "ops/kernels/transposition.h"

namespace soybean {

namespace {

using FormulaKind = Formula::Kind;

/// Nested loops, from the outermost, with a stride in each of some tiles. Neighbours that make one run are joined.
class LoopNest {
 public:
  explicit LoopNest(size_t tiles) : strides_(tiles) {}

  void add(int64_t size, const std::vector<int64_t>& strides) {
    if (size == 1) return;
    bool joins = !sizes_.empty();
    for (size_t i = 0; i < strides.size(); ++i) joins = joins && strides_[i].back() == size * strides[i];
    if (!joins) sizes_.push_back(1);
    sizes_.back() *= size;
    for (size_t i = 0; i < strides.size(); ++i) (joins ? strides_[i].back() : strides_[i].emplace_back()) = strides[i];
  }

  /// An innermost loop of one turn, so that the others are all rows.
  void end_with_one() {
    sizes_.push_back(1);
    for (Shape& strides : strides_) strides.push_back(0);
  }

  const Shape& sizes() const { return sizes_; }
  const Shape& strides(size_t tile) const { return strides_[tile]; }
  RowOffsets offsets(size_t tile) const { return {sizes_, strides_[tile]}; }

 private:
  Shape sizes_;
  std::vector<Shape> strides_;
};

int64_t stride_of(const std::string& index, const Indexed& operand, const Box& box) {
  const int dim = operand.find(index);
  return dim < 0 ? 0 : box.dim_strides()[dim];
}

bool has_all_indices(const Indexed& operand, const Indexed& of) {
  return std::ranges::all_of(of.dims,
                             [&](const std::string& index) { return index == kUnitIndex || operand.find(index) >= 0; });
}

std::unique_ptr<Kernel> mapping_kernel(const Mapping& mapping, const Tile& tile, Loops loops) {
  const Box& y = tile.outputs[0];
  LoopNest nest(tile.inputs.size());
  for (int position = 0; position < y.rank(); ++position) {
    Shape strides;
    for (size_t i = 0; i < tile.inputs.size(); ++i)
      strides.push_back(stride_of(mapping.output.dims[y.dim_at(position)], mapping.inputs[i], tile.inputs[i]));
    nest.add(y.size(y.dim_at(position)), strides);
  }
  const Formula formula = mapping.formula;
  if (loops.gpu() == nullptr && formula.kind == FormulaKind::Scale && formula.number == 1 && !mapping.inputs[0].type) {
    if (auto kernel = cpu_transposition(nest.sizes(), nest.strides(0), tile.type)) return kernel;
  }
  const int64_t columns = nest.sizes().empty() ? 1 : nest.sizes().back();
  const Grid grid = checked_grid(y.volume() / columns, columns);
  const auto make = [&]<typename Function, int N>(MapBody<Function, N> body) {
    for (int i = 0; i < N; ++i) {
      const int input = std::min(i, static_cast<int>(tile.inputs.size()) - 1);
      body.inputs[i] = {nest.offsets(input), input, mapping.inputs[input].type.has_value()};
    }
    return loops.elementwise(body, grid, tile.type);
  };
  using enum Formula::Kind;
  if (formula.kind == Scale) return make(MapBody<FixedFormula<Scale>, 1>{{formula.number}, {}});
  if (formula.kind == Add) return make(MapBody<FixedFormula<Add>, 2>{});
  if (formula.kind == Multiply) return make(MapBody<FixedFormula<Multiply>, 2>{});
  return make(MapBody<Formula, 3>{formula, {}});
}

/// The gradient of an input as a formula of dy and of these of the inputs.
struct Slope {
  Formula formula;
  std::vector<size_t> inputs = {};
};

std::optional<Slope> slope_of(Formula formula, size_t input) {
  using enum Formula::Kind;
  const bool first = input == 0;
  switch (formula.kind) {
    case Scale:
      return Slope{formula};
    case Add:
      return Slope{{Scale}};
    case Subtract:
      return Slope{{Scale, first ? 1.0F : -1.0F}};
    case Multiply:
      return Slope{{Multiply}, {1 - input}};
    case Divide:
      return first ? Slope{{Divide}, {1}} : Slope{{ByDivisor}, {0, 1}};
    case Power:
      return Slope{{first ? ByBase : ByExponent}, {0, 1}};
    case Minimum:
      return Slope{{ByLesser}, {input, 1 - input}};
    case Maximum:
      return Slope{{ByLesser}, {1 - input, input}};
    case Where:
      return first ? std::nullopt : std::optional(Slope{{input == 1 ? If : Unless}, {0}});
    default:
      return std::nullopt;
  }
}

Tensor mapping_gradient(const Mapping& mapping, const Tensors& inputs, size_t i, Tensor dy) {
  const std::optional<Slope> slope = slope_of(mapping.formula, i);
  if (!slope) return {};
  const Indexed dx = mapping.inputs[i].named("dx").typed({});
  const Indexed whole = mapping.output.named("dy");
  const bool reduces = !has_all_indices(dx, whole);
  const std::string name = mapping.name + " d" + mapping.inputs[i].name;
  if (slope->formula.kind == FormulaKind::Scale) {
    if (reduces) return reduce_to(name, dy, whole, dx, Reduction::Sum, slope->formula.number);
    if (slope->formula.number == 1 && dx.dims == whole.dims) return dy;
  }
  Mapping terms{name, slope->formula, {whole}, reduces ? whole.named("terms") : dx};
  Tensors operands = {dy};
  for (const size_t other : slope->inputs) {
    terms.inputs.push_back(mapping.inputs[other]);
    operands.push_back(inputs[other]);
  }
  const Tensor gradient = apply_mapping(terms, operands);
  return reduces ? reduce_to(name, gradient, terms.output, dx) : gradient;
}

std::unique_ptr<Kernel> reduction_kernel(const Indexed& from, const Indexed& to, Reduction reduction, double weight,
                                         const Tile& tile, Loops loops) {
  const Box& x = tile.inputs[0];
  const Box& y = tile.outputs[0];
  LoopNest kept(1);
  LoopNest reduced(1);
  for (int position = 0; position < y.rank(); ++position)
    kept.add(y.size(y.dim_at(position)), {stride_of(to.dims[y.dim_at(position)], from, x)});
  for (int position = 0; position < x.rank(); ++position) {
    const int dim = x.dim_at(position);
    if (to.find(from.dims[dim]) < 0) reduced.add(x.size(dim), {x.dim_strides()[dim]});
  }
  const int64_t terms = x.volume() / y.volume();
  if (reduction == Reduction::Sum && reduced.sizes().size() == 1 && kept.sizes().size() <= 2) {
    const int64_t inner = reduced.strides(0).front();
    if (inner == 1 && kept.sizes().size() <= 1)
      return loops.row_reduction(RowTotal{weight}, checked_grid(y.volume(), terms), tile.type);
    if (inner > 1 && kept.strides(0).back() == 1 && kept.sizes().back() == inner)
      return loops.column_sums(PlainSums{weight}, checked_grid(x.volume() / inner, inner), y.volume() / inner,
                               tile.type);
  }
  if (terms > kMostRows) throw InputError("a tile reduces {} elements to one, and the limit is {}", terms, kMostRows);
  kept.end_with_one();
  reduced.end_with_one();
  return loops.row_reduction(StridedReduction{kept.offsets(0), reduced.offsets(0), reduction == Reduction::Max, weight},
                             checked_grid(y.volume(), terms), tile.type);
}

}  // namespace

Tensor apply_mapping(const Mapping& mapping, const Tensors& inputs, Form form) {
  Mapping own = mapping;
  // Under bfloat16, rounding would turn a comparison, and spoil a constant.
  const bool compares = !slope_of(own.formula, 1) && own.formula.kind <= FormulaKind::LessEqual;
  for (Indexed& input : own.inputs)
    input.type = !compares && has_all_indices(input, own.output) ? std::nullopt : std::optional(ElementType::Float32);
  own.output.type.reset();
  Signature signature = signature_of(own.inputs, {own.output});
  for (size_t dim = 0; dim < own.shape.size(); ++dim) signature.extent(own.output.dims[dim], own.shape[dim]);
  // Another input may be a view of the first one's memory.
  const auto lies_alike = [&](const Indexed& input) {
    return input.dims == own.output.dims && input.order == own.output.order;
  };
  if (lies_alike(own.inputs[0]) && std::ranges::all_of(own.inputs, [&](const Indexed& input) {
        return lies_alike(input) || !has_all_indices(input, own.output);
      }))
    signature.in_place(own.output.name, own.inputs[0].name);
  const auto gradient = [own](const GradientArgs& args) {
    Tensors operands;
    for (size_t i = 0; i < own.inputs.size(); ++i) operands.push_back(input_of(args.output(), i));
    Tensors gradients(operands.size());
    for (size_t i = 0; i < operands.size(); ++i) {
      if (args.wants(i)) gradients[i] = mapping_gradient(own, operands, i, args.dy());
    }
    return gradients;
  };
  return apply_loops(
             own.name, signature, inputs,
             [own](const Tile& tile, Loops loops) { return mapping_kernel(own, tile, loops); }, gradient,
             std::move(form))
      .front();
}

Tensor reduce_to(const std::string& name, Tensor x, const Indexed& from, const Indexed& to, Reduction reduction,
                 double weight) {
  const auto gradient = [=](const GradientArgs& args) -> Tensors {
    const Indexed dy = to.named("dy");
    const Indexed dx = from.named("dx");
    if (reduction == Reduction::Sum)
      return {apply_mapping({name + " dx", {FormulaKind::Scale, static_cast<float>(weight)}, {dy}, dx}, {args.dy()})};
    const Indexed hits = from.named("hits");
    const Tensor is_largest = apply_mapping({name + " offsets", {FormulaKind::Equal}, {from, to}, hits},
                                            {args.inputs<1>()[0], args.output()});
    const Tensor ties = reduce_to(name + " ties", is_largest, hits, to.named("ties"));
    const Tensor shares =
        apply_mapping({name + " shares", {FormulaKind::Divide}, {hits, to.named("ties")}, dx}, {is_largest, ties});
    return {
        apply_mapping({name + " dx", {FormulaKind::Multiply}, {from.named("shares"), dy}, dx}, {shares, args.dy()})};
  };
  Form form{.kind = reduction == Reduction::Sum ? Form::Kind::Sum : Form::Kind::Other, .number = weight};
  for (int dim = 0; dim < std::ssize(from.dims); ++dim) {
    if (to.find(from.dims[dim]) < 0) form.dims.push_back(dim);
  }
  return apply_loops(
             name, signature_of({from.typed({})}, {to.typed(ElementType::Float32)}).reduction(to.name, reduction), {x},
             [=](const Tile& tile, Loops loops) { return reduction_kernel(from, to, reduction, weight, tile, loops); },
             gradient, form)
      .front();
}

}  // namespace soybean
