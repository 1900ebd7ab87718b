#include "ops/linear/nf4_linear.h"

#include "engine/core/error.h"
#include "ops/kernels/indexed.h"
#include "ops/kernels/loops.h"
#include "ops/kernels/widen_body.h"
#include "ops/linear/linear.h"
#include "ops/linear/product.h"

namespace soybean {
namespace {

constexpr const char* kColumnsOfBlocks = "(blocks,within)";

Indexed nf4_words() { return {"w", {"k", "blocks", "word"}, StorageOrder::RowMajor, ElementType::Int32}; }

/// `flops` are for each element of the matrix.
Signature nf4_signature(const std::vector<Indexed>& inputs, const Indexed& output, StoredForm form, double flops) {
  Signature signature = signature_of(inputs, {output});
  signature.extent("within", form.block()).whole("within").whole("word").role("k", IndexRole::Channel);
  return signature.flops(flops / static_cast<double>(form.block_words()));
}

/// x, words -> y; or as the gradient, dy, words -> dx
class Nf4Linear final : public ProductOp {
 public:
  Nf4Linear(size_t rank, StoredForm form, bool is_gradient) : rank_(rank), form_(form), is_gradient_(is_gradient) {}

  std::string name() const override { return is_gradient_ ? "linear dx" : "linear"; }

  Signature signature() const override {
    const IndexNames rows = plain_indices(rank_ - 1);
    const Indexed x{is_gradient_ ? "dx" : "x", joined(rows, {kColumnsOfBlocks})};
    const Indexed y{is_gradient_ ? "dy" : "y", joined(rows, {"k"})};
    Signature signature = nf4_signature({is_gradient_ ? y : x, nf4_words()}, is_gradient_ ? x : y, form_, 2);
    if (rank_ > 2) signature.role("blocks", IndexRole::Channel);
    return signature.product();
  }

  Tensors gradient(const GradientArgs& args) const override {
    return {apply_op<Nf4Linear>({args.dy(), args.inputs<2>()[1]}, rank_, form_, true), {}};
  }

  Work work(const Tile& tile, double flops, DeviceKind kind) const override {
    const Gemm product = gemm(tile);
    // A GPU writes the widened matrix, and reads it again.
    const int64_t wide = kind == DeviceKind::Gpu ? 2 * product.n * product.k * element_bytes(tile.type) : 0;
    const Work own{flops, Op::work(tile, flops, kind).bytes + static_cast<double>(wide), product.most_strip_bytes()};
    return own.of_kind(Work::Kind::Product, product.m * product.n);
  }

 private:
  Gemm gemm(const Tile& tile) const override {
    const auto last = static_cast<int>(rank_) - 1;
    const int64_t depth = tile.inputs[0].size(last);
    Gemm product = Gemm::dense(tile.inputs[0].volume() / std::max<int64_t>(depth, 1), tile.outputs[0].size(last), depth,
                               false, !is_gradient_, tile.type);
    product.b_stored = form_;
    return product;
  }

  size_t rank_;
  StoredForm form_;
  bool is_gradient_;
};

}  // namespace

Tensor nf4_linear(Tensor x, Tensor w) {
  const StoredForm form = StoredForm::nf4(static_cast<int64_t>(form_of(w).number));
  return apply_op<Nf4Linear>({x, input_of(w)}, std::max<size_t>(x.shape().size(), 2), form, false);
}

Tensor ops::from_nf4(Tensor words, int64_t block) {
  const StoredForm form = StoredForm::nf4(std::clamp<int64_t>(block, 1, 64));
  if (form.block() != block || words.shape().size() != 3 || words.shape()[2] != form.block_words())
    throw InputError("from_nf4: words of shape {} are not of blocks of {}", to_string(words.shape()), block);
  const auto kernel = [form](const Tile& tile, Loops loops) {
    const Grid grid = grid_of(tile.outputs[0]);
    return loops.elementwise(WidenBody{form, 0, grid.columns}, grid, tile.type);
  };
  return apply_loops("from_nf4", nf4_signature({nf4_words()}, {"y", {"k", kColumnsOfBlocks}}, form, 4), {words}, kernel,
                     {}, {.kind = Form::Kind::Nf4, .number = static_cast<double>(block)})
      .front();
}

}  // namespace soybean
