#include "ops/matmul/matmul.h"

#include "engine/core/error.h"
#include "ops/broadcast/broadcast.h"
#include "ops/kernels/indexed.h"
#include "ops/kernels/loops.h"
#include "ops/linear/linear.h"

namespace soybean::ops {

namespace {

/// The three have the same leading indices, and c's rows are one of a's last two.
Tensor batched_product(const std::string& name, const Tensors& inputs, const Indexed& a, const Indexed& b,
                       const Indexed& c, MakeGradient gradient = {}) {
  const auto last = static_cast<int>(c.dims.size()) - 1;
  const bool a_transposed = a.dims.back() == c.dims[last - 1];
  const bool b_transposed = b.dims.back() != c.dims.back();
  const auto kernel = [=](const Tile& tile, Loops loops) {
    const Box& y = tile.outputs[0];
    const bool widens = loops.gpu() == nullptr;
    Gemm gemm = Gemm::dense(y.size(last - 1), y.size(last), tile.inputs[0].size(a_transposed ? last - 1 : last),
                            a_transposed, b_transposed, widens ? ElementType::Float32 : tile.type);
    gemm.count = y.volume() / (gemm.m * gemm.n);
    gemm.steps = {gemm.m * gemm.k, gemm.k * gemm.n, gemm.m * gemm.n};
    auto products = make_kernel(
        [=](const KernelArgs& args) { loops.run_product(gemm, args.inputs[0], args.inputs[1], args.outputs[0]); });
    return widens ? through_float32(std::move(products), tile, 2) : std::move(products);
  };
  return apply_loops(name, signature_of({a, b}, {c}).product().flops(2), inputs, kernel, std::move(gradient),
                     {Form::Kind::MatMul})
      .front();
}

Tensor with_leading(Tensor x, Shape leading) {
  const Shape shape = x.shape();
  leading.insert(leading.end(), shape.end() - 2, shape.end());
  return leading == shape ? x : expand(x, leading);
}

}  // namespace

Tensor matmul(Tensor a, Tensor b) {
  const Shape left = a.shape();
  const Shape right = b.shape();
  if (left.size() < 2 || right.size() < 2)
    throw InputError("matmul: it takes matrices, but its inputs have shapes {} and {}", to_string(left),
                     to_string(right));
  if (right.size() == 2) return project(a, b);
  const Shape leading = broadcast_shape({left.begin(), left.end() - 2}, {right.begin(), right.end() - 2});
  const IndexNames batch = plain_indices(leading.size());
  const Indexed first{"a", joined(batch, {"rows", "depth"})};
  const Indexed second{"b", joined(batch, {"depth", "columns"})};
  const Indexed product{"y", joined(batch, {"rows", "columns"})};
  const auto gradient = [=](const GradientArgs& args) {
    const auto [x, w] = args.inputs<2>();
    Tensors gradients(2);
    if (args.wants(0))
      gradients[0] = batched_product("matmul da", {args.dy(), w}, product.named("dy"), second, first.named("da"));
    if (args.wants(1))
      gradients[1] = batched_product("matmul db", {x, args.dy()}, first, product.named("dy"), second.named("db"));
    return gradients;
  };
  const Tensors inputs = {with_leading(a, leading), with_leading(b, leading)};
  return batched_product("matmul", inputs, first, second, product, gradient);
}

}  // namespace soybean::ops
