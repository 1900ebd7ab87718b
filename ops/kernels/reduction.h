#pragma once

#include <numeric>
#include <string>

#include "engine/device/grids.h"
#include "engine/graph/graph.h"
#include "ops/kernels/cpu_loops.h"
#include "ops/kernels/reduction_body.h"

namespace soybean {

/// The channels of x[n, c, ...]. Throws InputError, naming `op`, for a tensor that has none.
int64_t require_channels(std::string_view op, Tensor x);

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
      parallel_for(parts * sets, rows * grid.columns / parts, [&](Range blocks) {
        with_best_instructions([=, operands = Operands(args)] {
          for (int64_t block = blocks.begin; block < blocks.end; ++block) {
            double* sums = partials + block * width;
            std::fill_n(sums, width, 0.0);
            const Range own = Range{block % sets * rows, (block % sets + 1) * rows}.part(block / sets, parts);
            for (int64_t row = own.begin; row < own.end; ++row) {
              for_each_spot<T, Body>(operands, grid, table, row, {0, grid.columns}, [&](const auto& at) {
                static_assert(Body::kSums <= 2);
                const auto terms = body(at);
                sums[at.column] += terms.front()[0];
                if constexpr (Body::kSums == 2) sums[grid.columns + at.column] += terms.back()[0];
              });
            }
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

/// The same on a GPU, for a body that is declared SOYBEAN_COLUMN_SUMS.
template <typename Body>
std::unique_ptr<Kernel> cuda_column_sums(const Body& body, Grid grid, int64_t sets, ElementType type) {
  const ColumnParts parts(grid, sets);
  const auto run = [=](const KernelArgs& args) {
    launch_column_sums(body, Launch{grid, type, args, args.stream}, parts, reinterpret_cast<float*>(args.workspace));
  };
  return make_kernel(run, parts.parts * sets * grid.columns * Body::kSums * kElementBytes);
}

/// One row of a row reduction. A long one is summed in interleaved lanes, which the compiler makes vectors of, and a
/// stretch at a time, so that many small terms are not each lost against a large one.
template <typename T, typename Body>
typename Body::Sum sum_of_row(const Body& body, const Operands& operands, int64_t columns, uint32_t row) {
  constexpr int64_t kLanes = 16;
  const auto term = [&](int64_t column) { return body(Spot<T, 1>{operands, row, column, row * columns + column}); };
  typename Body::Sum sum{};
  int64_t column = 0;
  if (columns >= 2 * kLanes) {
    std::array<typename Body::Sum, kLanes> lanes{};
    while (column + kLanes <= columns) {
      std::array<typename Body::Sum, kLanes> stretch{};
      for (const int64_t end = std::min(columns, column + 32 * kLanes); column + kLanes <= end; column += kLanes)
        vectorised({0, kLanes}, [&](int64_t i) { stretch[i] = stretch[i] + term(column + i); });
      vectorised({0, kLanes}, [&](int64_t i) { lanes[i] = lanes[i] + stretch[i]; });
    }
    sum = std::accumulate(lanes.begin(), lanes.end(), sum);
  }
  for (; column < columns; ++column) sum = sum + term(column);
  return sum;
}

template <typename Body>
void run_row_reduction_on_cpu(const Body& body, Grid grid, ElementType type, const Operands& given) {
  with_type_for<Body>(type, [&]<typename T>(T) {
    parallel_for(grid.rows, grid.columns, [&](Range rows) {
      with_best_instructions([=, operands = given] {
        for (auto row = static_cast<uint32_t>(rows.begin); row < rows.end; ++row)
          body.finish(Spot<T, 1>{operands, row, 0, row}, sum_of_row<T>(body, operands, grid.columns, row));
      });
    });
  });
}

template <typename Body>
std::unique_ptr<Kernel> cpu_row_reduction(const Body& body, Grid grid, ElementType type) {
  return make_kernel([=](const KernelArgs& args) { run_row_reduction_on_cpu(body, grid, type, args); });
}

/// For a body that is declared SOYBEAN_ROW_REDUCTION.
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

/// Adds a node for such an op, and returns its outputs.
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
