#include "ops/rotary/rotary.h"

#include <algorithm>

#include "engine/core/error.h"
#include "ops/kernels/loops.h"
#include "ops/rotary/rotary_body.h"

namespace soybean::ops {

namespace {

std::unique_ptr<Kernel> rotary_kernel(const std::vector<double>& frequencies, const Tile& tile, Loops loops) {
  const Box& x = tile.inputs[0];
  const int64_t pairs = std::ssize(frequencies);
  TurnTableBody table{{}, x[1].begin};
  std::ranges::copy(frequencies, table.frequencies.begin());
  const Grid turns = checked_grid(x.size(1), pairs);
  const Grid heads = checked_grid(x.volume() / (2 * pairs), pairs);
  const TurnBody body{Divisor(x.size(2) / (2 * pairs)), Divisor(x.size(1)), pairs};
  WorkspaceLayout layout;
  const auto cosines = layout.add(turns.elements());
  const auto sines = layout.add(turns.elements());
  const auto run = [=, type = tile.type](const KernelArgs& args) {
    loops.run_elementwise(table, turns, ElementType::Float32, {{}, {cosines.in(args), sines.in(args)}}, args);
    loops.run_elementwise(body, heads, type, {{args.inputs[0], cosines.in(args), sines.in(args)}, args.outputs}, args);
  };
  return make_kernel(run, layout.bytes());
}

}  // namespace

Tensor rotary(Tensor x, const std::vector<double>& frequencies) {
  if (frequencies.empty() || frequencies.size() > kMostFrequencies)
    throw InputError("rotary: a head must have 2 to {} elements, not {}", 2 * kMostFrequencies, 2 * frequencies.size());
  const Signature signature = Signature("x[n,t,(h,d)] -> y[n,t,(h,d)]")
                                  .extent("d", 2 * std::ssize(frequencies))
                                  .role("t", IndexRole::Sequence)
                                  .role("h", IndexRole::Head)
                                  .in_place("y", "x")
                                  .any_float()
                                  .flops(3);
  const auto gradient = [frequencies](const GradientArgs& args) -> Tensors {
    std::vector<double> backwards = frequencies;
    for (double& frequency : backwards) frequency = -frequency;
    return {rotary(args.dy(), backwards)};
  };
  return apply_loops(
             "rotary", signature, {x},
             [frequencies](const Tile& tile, Loops loops) { return rotary_kernel(frequencies, tile, loops); }, gradient)
      .front();
}

}  // namespace soybean::ops
