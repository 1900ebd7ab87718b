#include "ops/concat/concat.h"

#include "engine/core/error.h"
#include "engine/core/stream.h"
#include "engine/core/text.h"
#include "engine/graph/graph.h"
#include "ops/kernels/form.h"

namespace soybean {
namespace {

/// Where an input lies in the output. Along a dimension where it is smaller, it has an index of its own, which the
/// output's reads through a window of one element, with the rest of the output as padding.
struct Inset {
  Shape extents;
  DimArray offsets{};
};

std::string index_of(const Inset& inset, size_t number, const Shape& whole, size_t dim) {
  return open_index(dim) + (inset.extents[dim] == whole[dim] ? "" : std::to_string(number));
}

std::string indices_of(const Inset& inset, size_t number, const Shape& whole) {
  std::vector<std::string> names;
  for (size_t dim = 0; dim < whole.size(); ++dim) names.push_back(index_of(inset, number, whole, dim));
  return fmt::format("[{}]", fmt::join(names, ","));
}

/// The copy of `part`, a tile of an input, to or from its place in `outer`, a tile of the output.
struct InsetCopy {
  BoxOp op;
  int64_t place = 0;

  InsetCopy(Box part, const Inset& inset, const Box& outer, bool inward) {
    if (part.empty()) return;
    for (int dim = 0; dim < part.rank(); ++dim)
      part[dim] = {part[dim].begin + inset.offsets[dim], part[dim].end + inset.offsets[dim]};
    const Box& source = inward ? part : outer;
    op = BoxOp::strided(part, inward ? outer : part, source, source);
    place = outer.offset_of(part);
  }

  void run(ElementPointer target, ConstElementPointer source, Stream& stream) const {
    BoxOp copy = op;
    copy.target = target;
    copy.first = source;
    if (copy.length > 0) stream.apply(copy);
  }
};

/// An op whose kernel leaves the work to its stream, and so serves every device.
class CopyingOp : public Op {
 public:
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    return cpu_kernel(tile);
  }
};

class ConcatGradient final : public CopyingOp {
 public:
  ConcatGradient(std::string name, Inset inset, std::string indices)
      : name_(std::move(name)), inset_(std::move(inset)), indices_(std::move(indices)) {}

  std::string name() const override { return name_ + " dx"; }
  Signature signature() const override {
    return Signature("dy[...] -> dx" + indices_).any_order().any_float().flops(0);
  }
  Work work(const Tile& tile, double /*flops*/, DeviceKind /*kind*/) const override {
    return {0, static_cast<double>(2 * tile.outputs[0].volume() * element_bytes(tile.type))};
  }
  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    return make_kernel(
        [copy = InsetCopy(tile.outputs[0], inset_, tile.inputs[0], false), type = tile.type](const KernelArgs& args) {
          copy.run(args.output(0, type), args.input(0, type) + copy.place, *args.stream);
        });
  }

 private:
  std::string name_;
  Inset inset_;
  std::string indices_;
};

class Concat final : public CopyingOp, public FormedOp {
 public:
  Concat(std::string name, std::vector<Inset> insets, Shape whole, float fill = 0)
      : name_(std::move(name)), insets_(std::move(insets)), whole_(std::move(whole)), fill_(fill) {}

  Form form() const override {
    const auto dim = std::ranges::mismatch(insets_.front().extents, whole_).in2 - whole_.begin();
    if (insets_.size() > 1) return {.kind = Form::Kind::Concat, .dims = {static_cast<int>(dim)}};
    // A pad's settings are what it adds before each dimension, and then its value.
    Form form{.settings = {insets_[0].offsets.begin(), insets_[0].offsets.begin() + std::ssize(whole_)}};
    form.settings.push_back(fill_);
    return form;
  }

  std::string name() const override { return name_; }

  Signature signature() const override {
    std::vector<std::string> inputs;
    for (size_t i = 0; i < insets_.size(); ++i)
      inputs.push_back(fmt::format("x{}{}", i, indices_of(insets_[i], i, whole_)));
    Signature signature(fmt::format("{} -> y[...]", fmt::join(inputs, ", ")));
    for (size_t i = 0; i < insets_.size(); ++i) {
      for (size_t dim = 0; dim < whole_.size(); ++dim) {
        const int64_t around = whole_[dim] - insets_[i].extents[dim];
        const int64_t before = insets_[i].offsets[dim];
        if (around > 0)
          signature.window(index_of(insets_[i], i, whole_, dim), open_index(dim),
                           {.padding = before, .overhang = around - 2 * before});
      }
    }
    return signature.any_order().any_float().flops(0);
  }

  Tensors gradient(const GradientArgs& args) const override {
    Tensors gradients(insets_.size());
    for (size_t i = 0; i < insets_.size(); ++i) {
      if (args.wants(i))
        gradients[i] = apply_op<ConcatGradient>({args.dy()}, name_, insets_[i], indices_of(insets_[i], i, whole_));
    }
    return gradients;
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    std::vector<InsetCopy> copies;
    int64_t uncovered = tile.outputs[0].volume();
    for (size_t i = 0; i < insets_.size(); ++i) {
      copies.emplace_back(tile.inputs[i], insets_[i], tile.outputs[0], true);
      uncovered -= tile.inputs[i].volume();
    }
    return make_kernel(
        [copies, uncovered, fill = fill_, type = tile.type, count = tile.outputs[0].volume()](const KernelArgs& args) {
          BoxOp background = BoxOp::run(args.output(0, type), count);
          background.fill = fill;
          if (uncovered > 0) args.stream->apply(background);
          for (int i = 0; i < std::ssize(copies); ++i)
            copies[i].run(args.output(0, type) + copies[i].place, args.input(i, type), *args.stream);
        });
  }

 private:
  std::string name_;
  std::vector<Inset> insets_;
  Shape whole_;
  float fill_;
};

}  // namespace

Tensor concat(const Tensors& parts, int dim) {
  if (parts.size() == 1) return parts.front();
  if (parts.size() > kMaxParts) {
    Tensors fewer;
    for (auto first = parts.begin(); first != parts.end();) {
      const auto last = first + std::min<int64_t>(kMaxParts, parts.end() - first);
      fewer.push_back(concat({std::exchange(first, last), last}, dim));
    }
    return concat(fewer, dim);
  }
  Shape whole = parts.at(0).shape();
  if (dim < 1 || dim >= std::ssize(whole))
    throw InputError("concat: its inputs of shape {} have no dimension {} to join", to_string(whole), dim);
  whole[dim] = 0;
  std::vector<Inset> insets;
  for (const Tensor& part : parts) {
    Shape rest = part.shape();
    if (rest.size() == whole.size()) rest[dim] = whole[dim];
    if (rest != whole) {
      throw InputError("concat: {} and {} differ outside dimension {}", to_string(parts[0].shape()),
                       to_string(part.shape()), dim);
    }
    insets.push_back({part.shape()});
    insets.back().offsets[dim] = std::exchange(whole[dim], whole[dim] + part.shape()[dim]);
  }
  return apply_op<Concat>(parts, "concat", insets, whole);
}

Tensor ops::pad_dims(Tensor x, const Shape& before, const Shape& after, double value) {
  Shape whole = x.shape();
  Inset inset{whole};
  for (size_t dim = 0; dim < whole.size(); ++dim) {
    if (before.size() != whole.size() || after.size() != whole.size() || std::min(before[dim], after[dim]) < 0 ||
        std::max(before[dim], after[dim]) > kMaxElements)
      throw InputError("pad: a tensor of shape {} cannot gain {} and {}", to_string(x.shape()), to_string(before),
                       to_string(after));
    inset.offsets[dim] = before[dim];
    whole[dim] += before[dim] + after[dim];
  }
  return apply_op<Concat>({x}, "pad", std::vector{inset}, whole, static_cast<float>(value));
}

Tensor pad(Tensor x, const std::array<int64_t, 4>& sides, double value) {
  if (x.shape().size() != 4) throw InputError("pad: it takes images, but its input has shape {}", to_string(x.shape()));
  return ops::pad_dims(x, {0, 0, sides[0], sides[1]}, {0, 0, sides[2], sides[3]}, value);
}

}  // namespace soybean
