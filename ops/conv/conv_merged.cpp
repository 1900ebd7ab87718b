#include <algorithm>

#include "engine/core/alignment.h"
#include "engine/device/device.h"
#include "ops/conv/conv_tile.h"

namespace soybean {

ConvTile with_merged_groups(ConvTile tile) {
  // Fewer channels than this leave most of each vector, and of each product's registers, empty.
  constexpr int64_t kMostChannels = 32;
  if (tile.is_depthwise()) return tile;
  int64_t together = std::clamp<int64_t>(kMostChannels / std::min(tile.inputs, tile.outputs), 1, tile.groups);
  while (tile.groups % together != 0) --together;
  tile.groups /= together;
  tile.inputs *= together;
  tile.outputs *= together;
  return tile;
}

std::unique_ptr<Kernel> through_merged_groups(const ConvTile& tile, std::unique_ptr<Kernel> merged) {
  const ConvTile wide = with_merged_groups(tile);
  if (wide.groups == tile.groups) return merged;
  const int64_t filter_bytes = round_up(wide.filters() * kElementBytes, kAlignment);
  const int64_t bytes = filter_bytes + merged->workspace_bytes();
  // Calls `copy(own, merged)` with the places of each run of a group's input channels.
  const auto for_each_run = [=](auto copy) {
    const int64_t area = tile.rows.size * tile.columns.size;
    for (int64_t k = 0; k < tile.groups * tile.outputs; ++k) {
      for (int64_t run = k * area; run < (k + 1) * area; ++run)
        copy(run * tile.inputs, run * wide.inputs + k % wide.outputs / tile.outputs * tile.inputs);
    }
  };
  const auto body = [=, inner = std::shared_ptr<Kernel>(std::move(merged))](const KernelArgs& args) {
    auto* filters = reinterpret_cast<float*>(args.workspace);
    KernelArgs own = args;
    own.workspace += filter_bytes;
    if (tile.pass == ConvPass::FilterGradient) {
      own.outputs[0] = filters;
      inner->run(own);
      return for_each_run(
          [&](int64_t to, int64_t from) { std::copy_n(filters + from, tile.inputs, args.outputs[0] + to); });
    }
    std::fill_n(filters, wide.filters(), 0.0F);
    for_each_run([&](int64_t from, int64_t to) { std::copy_n(args.inputs[1] + from, tile.inputs, filters + to); });
    own.inputs[1] = filters;
    inner->run(own);
  };
  return make_kernel(body, bytes);
}

}  // namespace soybean
