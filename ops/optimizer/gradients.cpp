#include "ops/optimizer/gradients.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "engine/core/text.h"
#include "ops/kernels/parameter_op.h"
#include "ops/kernels/reduction.h"
#include "ops/optimizer/gradients_body.h"
#include "ops/optimizer/update_op.h"

namespace soybean {
namespace {

/// Finds the squared norms of any number of gradients in two launches.
class SquaredNorms final : public BatchKernel {
 public:
  SquaredNorms(std::span<const Compute> parts, Device& device) : type_(parts.front().tile.type) {
    for (const Compute& part : parts) {
      const int64_t elements = part.tile.inputs[0].volume();
      const int64_t rows = divide_up(elements, NormedGradient::kColumns);
      gradients_.push_back({nullptr, elements, std::exchange(rows_, rows_ + rows), rows});
      most_rows_ = std::max(most_rows_, rows);
    }
    table_ = device.allocate(table_bytes());
    row_sums_ = device.allocate(rows_ * kElementBytes);
  }

  void locate(std::span<const KernelArgs> parts) override {
    for (size_t i = 0; i < parts.size(); ++i) {
      gradients_[i].values = parts[i].inputs[0];
      gradients_[i].squares = parts[i].outputs[0];
    }
    parts.front().stream->copy(table_.get(), gradients_.data(), table_bytes());
  }

  void run(const PassState* /*pass*/, Stream& stream) override {
    const auto* table = reinterpret_cast<const NormedGradient*>(table_.get());
    auto* sums = reinterpret_cast<float*>(row_sums_.get());
    const Grid rows = checked_grid(rows_, NormedGradient::kColumns);
    launch_row_reduction(GradientRowSquares{{}, table, static_cast<int>(gradients_.size())},
                         Launch{rows, type_, {{}, {sums}}, &stream}, rows.elements());
    const Grid all{std::ssize(gradients_), most_rows_};
    launch_row_reduction(GradientSquares{table}, Launch{all, ElementType::Float32, {{sums}}, &stream}, all.elements());
  }

 private:
  int64_t table_bytes() const { return static_cast<int64_t>(gradients_.size() * sizeof(NormedGradient)); }

  ElementType type_;
  std::vector<NormedGradient> gradients_;
  int64_t rows_ = 0;
  int64_t most_rows_ = 1;
  Memory table_;
  Memory row_sums_;
};

/// Holding it back costs no memory, since the update needs the gradient later still.
class SquaredNorm final : public TotalOp, public BatchOp {
 public:
  explicit SquaredNorm(bool is_collected)
      : TotalOp("squared norm", in_float32(), RowTotal{1, true}), is_collected_(is_collected) {}

  Signature signature() const override { return is_collected_ ? in_float32() : TotalOp::signature(); }

  std::unique_ptr<BatchKernel> cuda_batch_kernel(std::span<const Compute> parts, Device& device) const override {
    return std::make_unique<SquaredNorms>(parts, device);
  }

 private:
  static Signature in_float32() { return Signature("g[...] -> squares[]").flops(2); }

  bool is_collected_;
};

using Accumulate = ParameterOp<AccumulateBody, UpdateOp>;

Signature signature_of_sum() {
  return Signature("sum[...], g[...] -> sum[...]").overwrites("sum").type("sum", ElementType::Float32).any_float();
}

Tensor sum_scalars(const Tensors& terms) {
  std::vector<std::string> operands;
  while (operands.size() < terms.size()) operands.push_back(fmt::format("x{}[]", operands.size()));
  return apply_op<ParameterOp<ScalarSumBody>>(
      terms, "sum", Signature(fmt::format("{} -> squares[]", fmt::join(operands, ", "))).on_partials(),
      ScalarSumBody{static_cast<int>(terms.size())});
}

}  // namespace

Tensor accumulate(Tensor parameter, Tensor gradient) {
  Graph& graph = parameter.graph();
  const auto op = std::make_shared<Accumulate>("accumulate", signature_of_sum().on_partials(), AccumulateBody());
  return graph.apply_to(parameter, op, {graph.state(parameter, "grad", TensorKind::Accumulator), gradient}).front();
}

Tensor collect(Tensor parameter, Tensor gradient, int settings) {
  Graph& graph = parameter.graph();
  const auto op = std::make_shared<Accumulate>("collect", signature_of_sum(), AccumulateBody{settings});
  return graph.apply_to(parameter, op, {graph.state(parameter, "grad"), gradient}).front();
}

Tensor squared_norm(Tensor parameter, Tensor gradient) {
  Graph& graph = parameter.graph();
  const bool is_collected = graph.tensor(gradient.id()).kind == TensorKind::State;
  return graph.apply_to(parameter, std::make_shared<SquaredNorm>(is_collected), {gradient}).front();
}

Clipping clip_by_norm(Tensors squares, double limit) {
  Graph& graph = squares.at(0).graph();
  const Graph::Joining joining(graph, graph.add_group("clip_norm"));
  do {
    Tensors sums;
    for (auto first = squares.begin(); first != squares.end();) {
      const auto last = first + std::min<int64_t>(kMaxParts, squares.end() - first);
      sums.push_back(sum_scalars({std::exchange(first, last), last}));
    }
    squares = std::move(sums);
  } while (squares.size() > 1);
  const Signature signature("squares[] -> norm[], factor[]");
  const Tensors outputs = graph.apply(
      std::make_shared<StoringOp<ClipFactorBody>>("clip factor", signature, ClipFactorBody{static_cast<float>(limit)}),
      squares);
  return {outputs[0], outputs[1]};
}

}  // namespace soybean
