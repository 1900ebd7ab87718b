#pragma once

#include <numeric>
#include <string>

#include "engine/device/grids.h"
#include "engine/graph/graph.h"
#include "ops/kernels/cpu_loops.h"
#include "ops/kernels/exponential.h"
#include "ops/kernels/reduction_body.h"

namespace soybean {

/// The channels of x[n, c, ...]. Throws InputError, naming `op`, for a tensor that has none.
int64_t require_channels(std::string_view op, Tensor x);

/// Adds the terms of a few rows, `step` apart, in float32, and the result to `sums`, which is [sums, columns].
template <typename T, int Rows, typename Body>
void add_column_terms(const Body& body, const Operands& operands, Grid grid, const float* table, int64_t row,
                      int64_t step, double* sums) {
  static_assert(Body::kSums <= 2);
  for_each_spot<T, Body>(operands, grid, table, row, {0, grid.columns}, [&](const auto& at) {
    float first = 0;
    float last = 0;
#pragma GCC unroll 4
    for (int64_t i = 0; i < Rows; ++i) {
      const auto terms =
          body(std::remove_cvref_t<decltype(at)>{operands, static_cast<uint32_t>(row + i * step), at.column,
                                                 at.offset + i * step * grid.columns, at.coefficients});
      first += terms.front()[0];
      last += terms.back()[0];
    }
    sums[at.column] += first;
    if constexpr (Body::kSums == 2) sums[grid.columns + at.column] += last;
  });
}

/// Runs a body for column sums (engine/device/body.h) on the CPU, in double precision, for each of `sets` equal blocks
/// of rows. On every device, the order of the sums depends on nothing but the grid.
template <typename Body>
std::unique_ptr<Kernel> cpu_column_sums(const Body& body, Grid grid, int64_t sets, ElementType type) {
  const int64_t rows = grid.rows / sets;
  const int64_t parts = std::min<int64_t>(divide_up(rows, 256), 1024);
  const int64_t width = Body::kSums * grid.columns;
  const auto run = [=](const KernelArgs& args) {
    auto* table = reinterpret_cast<float*>(args.workspace);
    // [parts, sets, sums, columns]
    auto* partials = reinterpret_cast<double*>(args.workspace + coefficient_bytes<Body>(grid));
    with_floating_type(type, [&]<typename T>(T) {
      tabulate_coefficients<T>(body, args, grid, table);
      parallel_for_balanced(parts * sets, rows * grid.columns / parts, [&](Range blocks) {
        with_best_instructions([=, operands = Operands(args)] {
          for (int64_t block = blocks.begin; block < blocks.end; ++block) {
            double* sums = partials + block * width;
            std::fill_n(sums, width, 0.0);
            const Range own = Range{block % sets * rows, (block % sets + 1) * rows}.part(block / sets, parts);
            // Rows that lie apart are several streams, which memory gives faster than one.
            const int64_t step = own.size() / 4;
            for (int64_t row = own.begin; row < own.begin + step; ++row)
              add_column_terms<T, 4>(body, operands, grid, table, row, step, sums);
            for (int64_t row = own.begin + 4 * step; row < own.end; ++row)
              add_column_terms<T, 1>(body, operands, grid, table, row, 0, sums);
          }
        });
      });
      for (int64_t part = 1; part < parts; ++part)
        std::transform(partials, partials + sets * width, partials + part * sets * width, partials, std::plus<>());
      for (int64_t at = 0; at < sets * grid.columns; ++at) {
        std::array<double, Body::kSums> sums{};
        for (int i = 0; i < Body::kSums; ++i)
          sums[i] = partials[at / grid.columns * width + i * grid.columns + at % grid.columns];
        body.finish(Spot<T, 1>{args, 0, at % grid.columns, at}, sums);
      }
    });
  };
  return make_kernel(run, coefficient_bytes<Body>(grid) + parts * sets * width * static_cast<int64_t>(sizeof(double)));
}

/// As `cpu_column_sums` on a GPU, for a body that is declared SOYBEAN_COLUMN_SUMS.
template <typename Body>
std::unique_ptr<Kernel> cuda_column_sums(const Body& body, Grid grid, int64_t sets, ElementType type) {
  const ColumnParts parts(grid, sets);
  const auto run = [=](const KernelArgs& args) {
    launch_column_sums(body, Launch{grid, type, args, args.stream}, parts, reinterpret_cast<float*>(args.workspace));
  };
  return make_kernel(run, parts.parts * sets * grid.columns * Body::kSums * kElementBytes);
}

/// The sum of `term(column)`. A long row is summed in interleaved lanes, which the compiler makes vectors of, and a
/// stretch at a time, so that many small terms are not each lost against a large one.
template <typename Term>
auto sum_in_lanes(int64_t columns, const Term& term) {
  using Sum = decltype(term(0));
  constexpr int64_t kWidth = 16;
  Sum sum{};
  int64_t column = 0;
  while (column + kWidth <= columns) {
    std::array<Sum, kWidth> lanes{};
    for (const int64_t end = std::min(columns, column + 32 * kWidth); column + kWidth <= end; column += kWidth)
      vectorised({0, kWidth}, [&](int64_t i) { lanes[i] = lanes[i] + term(column + i); });
#pragma GCC unroll 4
    for (int64_t half = kWidth / 2; half > 0; half /= 2)
      vectorised({0, half}, [&](int64_t i) { lanes[i] = lanes[i] + lanes[i + half]; });
    sum = sum + lanes[0];
  }
  for (; column < columns; ++column) sum = sum + term(column);
  return sum;
}

/// One row of a row reduction.
template <typename T, typename Body>
typename Body::Sum sum_of_row(const Body& body, const Operands& operands, int64_t columns, uint32_t row) {
  const auto term = [&](int64_t column) -> typename Body::Sum {
    return body(Spot<T, 1>{operands, row, column, row * columns + column});
  };
  if constexpr (std::is_same_v<typename Body::Sum, ExponentialSum>) {
    constexpr int64_t kStretch = 512;
    std::array<float, kStretch> values;  // NOLINT(cppcoreguidelines-pro-type-member-init): only those written are read
    ExponentialSum sum;
    for (int64_t first = 0; first < columns; first += kStretch) {
      const int64_t count = std::min(kStretch, columns - first);
      vectorised({0, count}, [&](int64_t i) { values[i] = term(first + i).most; });
      const ExponentialSum own = exponential_sum(values.data(), count);
      sum = first == 0 ? own : sum + own;
    }
    return sum;
  } else {
    return sum_in_lanes(columns, term);
  }
}

template <typename Body>
void run_row_reduction_on_cpu(const Body& body, Grid grid, ElementType type, const Operands& given) {
  with_type_for<Body>(type, [&]<typename T>(T) {
    parallel_for_balanced(grid.rows, grid.columns, [&](Range rows) {
      with_best_instructions([=, operands = given] {
        LocalBody<Body> local = body;
        for (auto row = static_cast<uint32_t>(rows.begin); row < rows.end; ++row) {
          begin_row(local, row, operands);
          body.finish(Spot<T, 1>{operands, row, 0, row}, sum_of_row<T>(local, operands, grid.columns, row));
        }
      });
    });
  });
}

template <typename Body>
std::unique_ptr<Kernel> cpu_row_reduction(const Body& body, Grid grid, ElementType type) {
  return make_kernel([=](const KernelArgs& args) { run_row_reduction_on_cpu(body, grid, type, args); });
}

/// A row reduction on a GPU, for a body that is declared SOYBEAN_ROW_REDUCTION.
template <typename Body>
std::unique_ptr<Kernel> cuda_row_reduction(const Body& body, Grid grid, ElementType type) {
  return make_kernel([=](const KernelArgs& args) {
    launch_row_reduction(body, Launch{grid, type, args, args.stream}, grid.elements());
  });
}

/// An op with no gradient that sums `make_body(tile)` over all but the channels of its first input, or over each image
/// if its first output is of images too. Its operands are channels-last.
template <typename MakeBody>
class ChannelSumOp final : public Op {
 public:
  ChannelSumOp(std::string name, Signature signature, MakeBody make_body)
      : name_(std::move(name)),
        signature_(signature.order(StorageOrder::ChannelsLast).any_float()),
        make_body_(make_body) {}

  std::string name() const override { return name_; }
  Signature signature() const override { return signature_; }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    return cpu_column_sums(make_body_(tile), grid_of(tile.inputs[0]), sets(tile), tile.type);
  }
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    return cuda_column_sums(make_body_(tile), grid_of(tile.inputs[0]), sets(tile), tile.type);
  }

 private:
  static int64_t sets(const Tile& tile) { return tile.outputs[0].rank() > 2 ? tile.outputs[0].size(0) : 1; }

  std::string name_;
  Signature signature_;
  MakeBody make_body_;
};

/// Adds a node for a ChannelSumOp, and returns its outputs.
template <typename MakeBody>
Tensors sum_channels(const Tensors& inputs, const std::string& name, const Signature& signature, MakeBody make_body) {
  return inputs.front().graph().apply(std::make_shared<ChannelSumOp<MakeBody>>(name, signature, make_body), inputs);
}

/// An op whose output, a float32 scalar, is the total of all the elements of its first input.
class TotalOp : public Op {
 public:
  TotalOp(std::string name, Signature signature, RowTotal total);

  std::string name() const override { return name_; }
  Signature signature() const override { return signature_; }
  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override;
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& context) const override;

 protected:
  double weight() const { return total_.weight; }

 private:
  std::string name_;
  Signature signature_;
  RowTotal total_;
};

}  // namespace soybean
