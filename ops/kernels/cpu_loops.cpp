#include "ops/kernels/cpu_loops.h"

#include "engine/core/stream.h"
#include "engine/graph/op.h"

namespace soybean {

void for_each_block(Grid grid, FunctionRef<void(Range, Range)> visit) {
  constexpr int64_t kBlockElements = 2048;
  const int64_t rows = std::max<int64_t>(kBlockElements / grid.columns, 1);
  const int64_t across = divide_up(grid.columns, kBlockElements);
  parallel_for_balanced(divide_up(grid.rows, rows) * across, kBlockElements, [&](Range blocks) {
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const int64_t row = block / across * rows;
      const int64_t column = block % across * kBlockElements;
      visit({row, std::min(row + rows, grid.rows)}, {column, std::min(column + kBlockElements, grid.columns)});
    }
  });
}

std::unique_ptr<Kernel> through_float32(std::unique_ptr<Kernel> kernel, const Tile& tile, size_t inputs,
                                        size_t outputs) {
  if (tile.type == ElementType::Float32) return kernel;
  int64_t bytes = round_up(kernel->workspace_bytes(), kAlignment);
  std::vector<int64_t> offsets;
  for (size_t i = 0; i < inputs + outputs; ++i) {
    offsets.push_back(bytes);
    bytes += round_up((i < inputs ? tile.inputs[i] : tile.outputs[i - inputs]).volume() * kElementBytes, kAlignment);
  }
  const auto body = [=, inner = std::shared_ptr<Kernel>(std::move(kernel))](const KernelArgs& args) {
    const auto wide = [&](size_t i) { return reinterpret_cast<float*>(args.workspace + offsets[i]); };
    KernelArgs converted = args;
    for (int i = 0; i < static_cast<int>(inputs); ++i) {
      converted.inputs[i] = wide(i);
      if (!tile.inputs[i].empty())
        args.stream->apply(BoxOp::run(wide(i), tile.inputs[i].volume(), args.input(i, tile.type)));
    }
    for (size_t i = 0; i < outputs; ++i) converted.outputs[i] = wide(inputs + i);
    inner->run(converted);
    for (int i = 0; i < static_cast<int>(outputs); ++i)
      args.stream->apply(BoxOp::run(args.output(i, tile.type), tile.outputs[i].volume(), wide(inputs + i)));
  };
  return make_kernel(body, bytes);
}

}  // namespace soybean
