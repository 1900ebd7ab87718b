#include "ops/linear/linear.h"

#include "engine/device/grids.h"
#include "engine/graph/graph.h"
#include "ops/kernels/form.h"
#include "ops/kernels/indexed.h"
#include "ops/linear/nf4_linear.h"
#include "ops/linear/product.h"
#include "ops/linear/product_gelu.h"
#include "ops/linear/product_update.h"
#include "ops/optimizer/update_op.h"

namespace soybean {
namespace {

/// A product of two matrices, as in "dy[n,k], x[n,c] -> dw[k,c]", where any index may be several. The output's first
/// indices are the first input's.
class Contraction : public ProductOp {
 public:
  Contraction(std::string name, const Indexed& a, const Indexed& b, const Indexed& c)
      : name_(std::move(name)), signature_(signature_of({a, b}, {c})) {
    signature_.product().flops(2).role("k", IndexRole::Channel);
    if (std::max({a.dims.size(), b.dims.size(), c.dims.size()}) > 2) signature_.role("c", IndexRole::Channel);
    if (b.name == "w") signature_.as_stored("w");
    if (b.find("parts") >= 0 || a.find("parts") >= 0) signature_.whole("parts");
    for (const std::string& index : a.dims) is_summed_.push_back(c.find(index) < 0);
    b_transposed_ = c.find(b.dims.back()) < 0;
    column_dims_ = std::ranges::count_if(c.dims, [&](const std::string& index) { return a.find(index) < 0; });
  }

  std::string name() const override { return name_; }
  Signature signature() const override { return signature_; }

  Work work(const Tile& tile, double flops, DeviceKind kind) const override {
    Work own = Op::work(tile, flops, kind);
    own.workspace = tile.stored ? gemm(tile).most_strip_bytes() : 0;
    return own.of_kind(Work::Kind::Product, tile.outputs[0].volume());
  }

  /// A bias must have a value for each of the product's columns, which may be several dimensions.
  std::optional<ChainStep> step_of(const Op& next, size_t input) const override {
    const auto* formed = dynamic_cast<const FormedOp*>(&next);
    if (column_dims_ > 1 && input == 0 && formed != nullptr && formed->form().kind == Form::Kind::Add &&
        adds_to_last_dims(next.signature(), column_dims_))
      return ChainStep{ChainStep::Kind::Bias};
    const std::optional<ChainStep> step = ChainHost::step_of(next, input);
    return step && step->kind == ChainStep::Kind::Bias && column_dims_ != 1 ? std::nullopt : step;
  }

  std::optional<Compute> join(const Compute& earlier, const Compute& later, bool only_reader) const override {
    if (std::optional<Compute> sum = ProductOp::join(earlier, later, only_reader)) return sum;
    if (Unchained(*earlier.op).host != this) return std::nullopt;
    return product_with_gelu(gemm(earlier.tile), earlier, later, only_reader);
  }

 private:
  /// Whether the second input is float32, and lies as the last `count` dimensions of the first and of the output do.
  static bool adds_to_last_dims(const Signature& sum, int64_t count) {
    const Signature::Operand& y = sum.outputs().front();
    const Signature::Operand& bias = sum.inputs().back();
    const auto is_row_major = [](const Signature::Operand& operand) { return operand.order == StorageOrder::RowMajor; };
    return sum.inputs().front().dims == y.dims && std::ssize(bias.dims) == count && std::ssize(y.dims) > count &&
           std::equal(bias.dims.begin(), bias.dims.end(), y.dims.end() - count) && bias.type == ElementType::Float32 &&
           is_row_major(y) && std::ranges::all_of(sum.inputs(), is_row_major);
  }

  Gemm gemm(const Tile& tile) const override {
    int64_t depth = 1;
    for (int dim = 0; dim < tile.inputs[0].rank(); ++dim) depth *= is_summed_[dim] ? tile.inputs[0].size(dim) : 1;
    return Gemm::dense(tile.inputs[0].volume() / depth, tile.inputs[1].volume() / depth, depth, is_summed_.front(),
                       b_transposed_, tile.type)
        .with_weight_of(tile);
  }

  std::string name_;
  Signature signature_;
  /// For each dimension of the first input.
  std::vector<bool> is_summed_;
  bool b_transposed_ = false;
  /// How many of the output's dimensions are the columns of the product.
  int64_t column_dims_ = 1;
};

class WeightGradient final : public Contraction {
 public:
  WeightGradient(const Indexed& a, const Indexed& b, const Indexed& dw)
      : Contraction("linear dw", a, b, dw), is_matrix_(dw.dims.size() == 2) {}

  std::shared_ptr<const Op> fused_with(const std::shared_ptr<const Op>& next, size_t input) const override {
    return input == 1 && is_matrix_ && dynamic_cast<const UpdateOp*>(next.get()) != nullptr
               ? product_with_update(shared_from_this(), next)
               : nullptr;
  }

 private:
  bool is_matrix_;
};

// The output lacks c, so splitting c leaves partial sums.
class Linear final : public Contraction, public FormedOp {
 public:
  Linear(const Indexed& x, const Indexed& w, const Indexed& y) : Contraction("linear", x, w, y), x_(x), w_(w), y_(y) {}

  Form form() const override { return {.kind = Form::Kind::Linear, .dims = {w_.find("c")}}; }

  Tensors gradient(const GradientArgs& args) const override {
    const auto [x, w] = args.inputs<2>();
    const Indexed dy = y_.named("dy");
    const Indexed dw = w_.named("dw");
    Tensors gradients(2);
    if (args.wants(0)) gradients[0] = apply_op<Contraction>({args.dy(), w}, "linear dx", dy, w_, x_.named("dx"));
    if (!args.wants(1)) return gradients;
    gradients[1] = w_.dims.front() == "c" ? apply_op<WeightGradient>({x, args.dy()}, x_, dy, dw)
                                          : apply_op<WeightGradient>({args.dy(), x}, dy, x_, dw);
    return gradients;
  }

 private:
  Indexed x_, w_, y_;
};

Tensor apply_linear(Tensor x, Tensor w, const IndexNames& weight, const IndexNames& outputs) {
  const IndexNames rows = plain_indices(std::max<size_t>(x.shape().size(), 2) - 1);
  return apply_op<Linear>({x, w}, Indexed{"x", joined(rows, {"c"})}, Indexed{"w", weight},
                          Indexed{"y", joined(rows, outputs)});
}

}  // namespace

Tensor linear(Tensor x, Tensor w) {
  return form_of(w).kind == Form::Kind::Nf4 ? nf4_linear(x, w) : apply_linear(x, w, {"k", "c"}, {"k"});
}

namespace ops {

Tensor project(Tensor x, Tensor w) {
  return w.shape().size() == 3 ? apply_linear(x, w, {"c", "parts", "k"}, {"parts", "k"})
                               : apply_linear(x, w, {"c", "k"}, {"k"});
}

Tensor linear_in_parts(Tensor x, Tensor w) { return apply_linear(x, w, {"parts", "k", "c"}, {"parts", "k"}); }

}  // namespace ops
}  // namespace soybean
