#include "ops/kernels/reduction.h"

#include <numeric>

namespace soybean {

int64_t require_channels(std::string_view op, Tensor x) {
  const Shape shape = x.shape();
  if (shape.size() < 2) throw InputError("{}: it takes x[n, c, ...], but its input has shape {}", op, to_string(shape));
  return shape[1];
}

TotalOp::TotalOp(std::string name, Signature signature, RowTotal total)
    : name_(std::move(name)), signature_(std::move(signature)), total_(total) {
  signature_.any_float().type(signature_.outputs().front().name, ElementType::Float32);
}

std::unique_ptr<Kernel> TotalOp::cpu_kernel(const Tile& tile) const {
  constexpr int64_t kLanes = 16;
  const int64_t count = tile.inputs[0].volume();
  const int64_t parts = std::min<int64_t>(divide_up(count, 1 << 14), 256);
  const auto run = [=, total = total_, type = tile.type](const KernelArgs& args) {
    auto* sums = reinterpret_cast<double*>(args.workspace);
    with_floating_type(type, [&]<typename T>(T) {
      parallel_for_balanced(parts, count / parts, [&](Range some) {
        with_best_instructions([=, operands = Operands(args)] {
          for (int64_t part = some.begin; part < some.end; ++part) {
            const Range range = Range{0, count}.part(part, parts);
            std::array<double, kLanes> lanes{};
            for (int64_t at = range.begin; at < range.end; at += kLanes)
              vectorised({0, std::min(kLanes, range.end - at)}, [&](int64_t i) {
                lanes[i] += total(Spot<T, 1>{operands, 0, at + i, at + i});
              });
            sums[part] = std::accumulate(lanes.begin(), lanes.end(), 0.0);
          }
        });
      });
    });
    args.outputs[0][0] = static_cast<float>(total.weight * std::accumulate(sums, sums + parts, 0.0));
  };
  return make_kernel(run, parts * static_cast<int64_t>(sizeof(double)));
}

// A warp takes each row, so a long tile is first summed as many rows.
std::unique_ptr<Kernel> TotalOp::cuda_kernel(const Tile& tile, CudaContext& /*context*/) const {
  constexpr int64_t kRowElements = 4096;
  const int64_t count = tile.inputs[0].volume();
  if (count <= kRowElements) return cuda_row_reduction(total_, {1, count}, tile.type);
  const Grid grid = checked_grid(divide_up(count, kRowElements), kRowElements);
  const auto run = [=, total = total_, type = tile.type](const KernelArgs& args) {
    auto* rows = reinterpret_cast<float*>(args.workspace);
    launch_row_reduction(total, Launch{grid, type, {args.inputs, {rows}}, args.stream}, count);
    launch_row_reduction(RowTotal(), Launch{{1, grid.rows}, ElementType::Float32, {{rows}, args.outputs}, args.stream},
                         grid.rows);
  };
  return make_kernel(run, grid.rows * kElementBytes);
}

}  // namespace soybean
