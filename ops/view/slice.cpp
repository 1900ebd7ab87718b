#include <algorithm>
#include <numeric>

#include "engine/core/box_op.h"
#include "engine/core/error.h"
#include "engine/core/stream.h"
#include "ops/kernels/indexed.h"
#include "ops/kernels/loops.h"
#include "ops/view/view.h"

namespace soybean::ops {

namespace {

/// Place i of a part is place first + i * step of the whole.
struct Picks {
  int64_t first = 0;
  int64_t step = 1;
};

/// Copies the places that a tile of a part has in common with a tile of the whole, either way.
class PickedCopy {
 public:
  PickedCopy(const AroundDim& whole, Range part, Picks picks, bool to_part) : to_part_(to_part) {
    const auto is_held = [&](int64_t i) {
      const int64_t place = picks.first + i * picks.step;
      return place >= whole.range.begin && place < whole.range.end;
    };
    Range held = part;
    while (!held.empty() && !is_held(held.begin)) ++held.begin;
    while (!held.empty() && !is_held(held.end - 1)) --held.end;
    count_ = held.size();
    part_start_ = (held.begin - part.begin) * whole.inner;
    whole_start_ = (picks.first + held.begin * picks.step - whole.range.begin) * whole.inner;
    const bool is_run = picks.step == 1;
    op_.length = whole.inner * (is_run ? count_ : 1);
    op_.depth = is_run ? 1 : 2;
    const auto levels = [&](int64_t within, int64_t across) {
      return is_run ? DimArray{across} : DimArray{within, across};
    };
    op_.rows = levels(count_, whole.outer);
    (to_part ? op_.target_steps : op_.first_steps) = levels(whole.inner, part.size() * whole.inner);
    (to_part ? op_.first_steps : op_.target_steps) = levels(picks.step * whole.inner, whole.range.size() * whole.inner);
  }

  int64_t count() const { return count_; }

  void run(ElementPointer target, ConstElementPointer source, Stream& stream) const {
    if (count_ == 0) return;
    BoxOp copy = op_;
    copy.target = target + (to_part_ ? part_start_ : whole_start_);
    copy.first = source + (to_part_ ? whole_start_ : part_start_);
    stream.apply(copy);
  }

 private:
  bool to_part_;
  BoxOp op_;
  int64_t count_ = 0;
  int64_t part_start_ = 0;
  int64_t whole_start_ = 0;
};

/// Parts of a tensor along one dimension, which they may lack if they have one place each.
struct Cutting {
  int dim = 0;
  std::vector<Picks> picks = {};
  bool drops_dim = false;

  /// whole -> parts, or the reverse. What no copy reaches is zero.
  MakeKernel kernel(bool to_parts) const {
    return [*this, to_parts](const Tile& tile, Loops /*loops*/) {
      const AroundDim whole((to_parts ? tile.inputs : tile.outputs)[0], dim);
      std::vector<PickedCopy> copies;
      int64_t unreached = 0;
      for (const Box& box : tile.outputs) unreached += box.volume();
      for (const Box& part : to_parts ? tile.outputs : tile.inputs) {
        copies.emplace_back(whole, drops_dim ? Range{0, 1} : part[dim], picks[copies.size()], to_parts);
        unreached -= copies.back().count() * whole.outer * whole.inner;
      }
      return make_kernel([=, type = tile.type, count = tile.outputs[0].volume()](const KernelArgs& args) {
        if (unreached > 0) args.stream->apply(BoxOp::run(args.output(0, type), count));
        for (int i = 0; i < std::ssize(copies); ++i)
          copies[i].run(args.output(to_parts ? i : 0, type), args.input(to_parts ? 0 : i, type), *args.stream);
      });
    };
  }
};

// One part may be split along the dimension itself, as may the whole, which leaves partial sums. Several may not, since
// a device would then have some of them and not others.
Tensors cut_up(const std::string& name, Tensor x, const Cutting& cutting, const Shape& sizes) {
  Indexed whole = indexed("x", x);
  if (cutting.drops_dim) whole.order = StorageOrder::RowMajor;
  std::vector<Indexed> parts;
  for (size_t i = 0; i < sizes.size(); ++i) {
    IndexNames& dims = parts.emplace_back(whole.named("y" + std::to_string(i))).dims;
    dims[cutting.dim] = "part_" + std::to_string(i);
    if (cutting.drops_dim) dims.erase(dims.begin() + cutting.dim);
  }
  Signature signature = signature_of({whole}, parts).flops(0);
  for (size_t i = 0; i < sizes.size() && !cutting.drops_dim; ++i) {
    signature.extent(parts[i].dims[cutting.dim], sizes[i]);
    if (sizes.size() > 1) signature.whole(parts[i].dims[cutting.dim]);
  }
  if (sizes.size() > 1) signature.whole(whole.dims[cutting.dim]);
  const auto gradient = [=](const GradientArgs& args) {
    Tensors dys;
    while (dys.size() < parts.size()) dys.push_back(args.dy(dys.size()));
    return apply_loops(name + " dx", signature_of(parts, {whole.named("dx")}).flops(0), dys, cutting.kernel(false), {},
                       {.kind = cutting.drops_dim ? Form::Kind::Stack : Form::Kind::Other, .dims = {cutting.dim}});
  };
  const bool is_run = sizes.size() == 1 && cutting.picks.front().step == 1;
  const Form form{.kind = cutting.drops_dim ? Form::Kind::Unbind
                          : is_run          ? Form::Kind::Slice
                                            : Form::Kind::Other,
                  .dims = {cutting.dim},
                  .number = static_cast<double>(cutting.picks.front().first)};
  return apply_loops(name, signature, {x}, cutting.kernel(true), gradient, form);
}

Cutting consecutive(int dim, const Shape& sizes, bool drops_dim) {
  Cutting cutting{dim, {}, drops_dim};
  int64_t first = 0;
  for (const int64_t size : sizes) cutting.picks.push_back({std::exchange(first, first + size)});
  return cutting;
}

}  // namespace

Tensor slice(Tensor x, int dim, int64_t first, int64_t count, int64_t step) {
  dim = checked_dim("slice", x, dim);
  const int64_t extent = x.shape()[dim];
  const auto is_within = [&](int64_t place) { return place >= 0 && place < extent; };
  if (count == 1) step = 1;
  if (count < 1 || count > extent || step == 0 || std::abs(step) > extent || !is_within(first) ||
      !is_within(first + (count - 1) * step))
    throw InputError("slice: {} places from {} in steps of {} do not fit in {}", count, first, step, extent);
  return count == extent && step == 1 ? x : cut_up("slice", x, {dim, {{first, step}}}, {count}).front();
}

Tensors split(Tensor x, int dim, const Shape& sizes) {
  dim = checked_dim("split", x, dim);
  const int64_t extent = x.shape()[dim];
  if (std::ranges::any_of(sizes, [&](int64_t size) { return size < 1 || size > extent; }) ||
      std::accumulate(sizes.begin(), sizes.end(), int64_t{0}) != extent)
    throw InputError("split: parts of {} do not make up {}", to_string(sizes), extent);
  const Cutting cutting = consecutive(dim, sizes, false);
  if (sizes.size() > 1 && sizes.size() <= kMaxParts) return cut_up("split", x, cutting, sizes);
  Tensors parts;
  for (const Picks picks : cutting.picks) parts.push_back(slice(x, dim, picks.first, sizes[parts.size()]));
  return parts;
}

Tensors unbind(Tensor x, int dim) {
  dim = checked_dim("unbind", x, dim);
  Shape shape = x.shape();
  const Shape ones(shape[dim], 1);
  if (ones.size() > 1 && ones.size() <= kMaxParts) return cut_up("unbind", x, consecutive(dim, ones, true), ones);
  shape.erase(shape.begin() + dim);
  Tensors parts = split(x, dim, ones);
  for (Tensor& part : parts) part = reshape(part, shape);
  return parts;
}

}  // namespace soybean::ops
