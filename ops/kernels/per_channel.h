#pragma once

#include <algorithm>
#include <functional>
#include <string>

#include "engine/core/error.h"
#include "engine/graph/graph.h"
#include "ops/kernels/column_sums.h"
#include "ops/kernels/elementwise.h"
#include "ops/kernels/per_channel_body.h"

namespace soybean {

/// The channels of x[n, c, ...]. Throws InputError, naming `op`, for a tensor that has none.
inline int64_t require_channels(std::string_view op, Tensor x) {
  const Shape shape = x.shape();
  if (shape.size() < 2) throw InputError("{}: it takes x[n, c, ...], but its input has shape {}", op, to_string(shape));
  return shape[1];
}

/// A tile that is stored channels-last, as every op here must be marked: rows of one value for each channel.
struct ChannelRows {
  int64_t rows;
  int64_t channels;

  explicit ChannelRows(const Box& box) : rows(box.volume() / box.size(1)), channels(box.size(1)) {}
};

/// An op whose output has `Derived::term(tile)` for each element.
template <typename Derived>
class PerChannelOp : public Op {
 public:
  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    return make_kernel([term = static_cast<const Derived&>(*this).term(tile),
                        shape = ChannelRows(tile.outputs[0])](const KernelArgs& args) {
      parallel_for(shape.rows, shape.channels, [&](Range part) {
        with_best_instructions([part, term, channels = shape.channels, operands = Operands(args)] {
          for (int64_t row = part.begin; row < part.end; ++row) {
            vectorised({0, channels}, [&](int64_t c) {
              operands.outputs[0][row * channels + c] = term({row * channels + c, row, c}, operands);
            });
          }
        });
      });
    });
  }

  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    const auto term = static_cast<const Derived&>(*this).term(tile);
    return cuda_elementwise(PerChannelBody<std::decay_t<decltype(term)>>{term, tile.outputs[0].size(1)},
                            tile.outputs[0].volume());
  }
};

/// Runs `body` on a GPU, and then sums its parts.
template <typename Term>
std::unique_ptr<Kernel> cuda_channel_sums(const ChannelSumBody<Term>& body) {
  const int64_t count = body.parts * body.sets * body.channels;
  const ColumnSums rest(body.parts, body.sets * body.channels);
  const auto run = [=](const KernelArgs& args) {
    auto* level = reinterpret_cast<float*>(args.workspace);
    launch(body, {args.inputs, {level}}, count, *args.stream);
    rest.run(level, args.outputs[0], level + count, *args.stream);
  };
  return make_kernel(run, count * kElementBytes + rest.workspace_bytes());
}

/// An op whose output, [c] or [n, c, ...], has the sums of `Derived::term(tile)` over the rows of its first input, each
/// times `Derived::weight(tile)`. The first level is summed in double precision, and the order never varies.
template <typename Derived>
class ChannelSumOp : public Op {
 public:
  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    const auto body = body_of(tile, 1024, 256);
    const auto run = [body](const KernelArgs& args) {
      auto* sums = reinterpret_cast<double*>(args.workspace);
      parallel_for(body.parts * body.sets, body.rows * body.channels / body.parts, [&](Range blocks) {
        with_best_instructions([=, operands = Operands(args)] {
          for (int64_t block = blocks.begin; block < blocks.end; ++block) {
            double* sum = sums + block * body.channels;
            std::fill_n(sum, body.channels, 0.0);
            const Range rows = Range{block % body.sets * body.rows, (block % body.sets + 1) * body.rows}.part(
                block / body.sets, body.parts);
            for (int64_t row = rows.begin; row < rows.end; ++row) {
              vectorised({0, body.channels}, [&](int64_t c) {
                sum[c] += body.term({row * body.channels + c, row, c}, operands);
              });
            }
          }
        });
      });
      const int64_t count = body.sets * body.channels;
      for (int64_t part = 1; part < body.parts; ++part)
        std::transform(sums, sums + count, sums + part * count, sums, std::plus<>());
      for (int64_t i = 0; i < count; ++i) args.outputs[0][i] = static_cast<float>(sums[i] * body.weight);
    };
    return make_kernel(run, body.parts * body.sets * body.channels * static_cast<int64_t>(sizeof(double)));
  }

  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    return cuda_channel_sums(body_of(tile, 1 << 20, 32));
  }

 private:
  auto body_of(const Tile& tile, int64_t most_parts, int64_t rows_per_part) const {
    const auto& op = static_cast<const Derived&>(*this);
    const ChannelRows shape(tile.inputs[0]);
    const int64_t sets = tile.outputs[0].volume() / shape.channels;
    const int64_t rows = shape.rows / sets;
    return ChannelSumBody<decltype(op.term(tile))>{
        op.term(tile), op.weight(tile), sets,
        rows,          shape.channels,  std::min(divide_up(rows, rows_per_part), most_parts)};
  }
};

/// Such ops whose term is the same for every tile.
template <typename Term, template <typename> typename Kind = PerChannelOp>
class TermOp final : public Kind<TermOp<Term, Kind>> {
 public:
  TermOp(std::string name, Signature signature, Term term, double weight = 1)
      : name_(std::move(name)), signature_(signature.order(StorageOrder::ChannelsLast)), term_(term), weight_(weight) {}

  std::string name() const override { return name_; }
  Signature signature() const override { return signature_; }
  Term term(const Tile& /*tile*/) const { return term_; }
  double weight(const Tile& /*tile*/) const { return weight_; }

 private:
  std::string name_;
  Signature signature_;
  Term term_;
  double weight_;
};

/// Adds a node that has no gradient and writes `term` for each element, or sums it over each channel.
template <typename Term>
Tensor map_term(const Tensors& inputs, const std::string& name, const Signature& signature, Term term) {
  return apply_op<TermOp<Term>>(inputs, name, signature, term);
}
template <typename Term>
Tensor sum_term(const Tensors& inputs, const std::string& name, const Signature& signature, Term term,
                double weight = 1) {
  return apply_op<TermOp<Term, ChannelSumOp>>(inputs, name, signature, term, weight);
}

}  // namespace soybean
