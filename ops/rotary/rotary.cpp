#include "ops/rotary/rotary.h"

#include <algorithm>
#include <tuple>

#include "engine/core/error.h"
#include "ops/kernels/loops.h"
#include "ops/rotary/rotary_body.h"

namespace soybean::ops {

namespace {

/// The cosines, and then the sines. They take a CPU longer than the turning does, and one layer's serve the next.
const float* host_table(const TurnTableBody& table, Grid turns, const KernelArgs& args) {
  thread_local std::tuple<decltype(table.frequencies), int64_t, int64_t, int64_t> latest;
  thread_local std::vector<float> values;
  const std::tuple wanted(table.frequencies, table.first_position, turns.rows, turns.columns);
  if (std::exchange(latest, wanted) == wanted) return values.data();
  values.resize(2 * turns.elements());
  Loops().run_elementwise(table, turns, ElementType::Float32, {{}, {values.data(), values.data() + turns.elements()}},
                          args);
  return values.data();
}

std::unique_ptr<Kernel> rotary_kernel(const std::vector<double>& frequencies, const Tile& tile, Loops loops) {
  const Box& x = tile.inputs[0];
  const int64_t pairs = std::ssize(frequencies);
  TurnTableBody table{{}, x[1].begin};
  std::ranges::copy(frequencies, table.frequencies.begin());
  const Grid turns = checked_grid(x.size(1), pairs);
  const Grid heads = checked_grid(x.volume() / (2 * pairs), pairs);
  const TurnBody body{Divisor(x.size(2) / (2 * pairs)), Divisor(x.size(1)), pairs};
  if (loops.gpu() == nullptr) {
    return make_kernel([=, type = tile.type](const KernelArgs& args) {
      const float* cosines = host_table(table, turns, args);
      loops.run_elementwise(body, heads, type, {{args.inputs[0], cosines, cosines + turns.elements()}, args.outputs},
                            args);
    });
  }
  WorkspaceLayout layout;
  const auto cosines = layout.add(turns.elements());
  const auto sines = layout.add(turns.elements());
  const auto run = [=, type = tile.type](const KernelArgs& args) {
    loops.run_elementwise(table, turns, ElementType::Float32, {{}, {cosines.in(args), sines.in(args)}}, args);
    loops.run_elementwise(body, heads, type, {{args.inputs[0], cosines.in(args), sines.in(args)}, args.outputs}, args);
  };
  return make_kernel(run, layout.bytes());
}

Signature signature_of_turn(std::string_view text, int64_t width) {
  return Signature(text)
      .extent("d", width)
      .role("t", IndexRole::Sequence)
      .role("h", IndexRole::Head)
      .in_place("y", "x")
      .any_float()
      .flops(3);
}

Tensor turn_by_tables(Tensor x, Tensor cosines, Tensor sines, bool is_gradient) {
  const int64_t width = cosines.shape().back();
  Signature signature = signature_of_turn("x[n,t,(h,d)], cosines[n,t,d], sines[n,t,d] -> y[n,t,(h,d)]", width);
  signature.whole("d").type("cosines", ElementType::Float32).type("sines", ElementType::Float32);
  const auto kernel = [=](const Tile& tile, Loops loops) {
    const Box& box = tile.inputs[0];
    const TurnByTablesBody body{Divisor(box.size(2) / width), width / 2, is_gradient};
    return loops.elementwise(body, checked_grid(box.volume() / width, width / 2), tile.type);
  };
  const auto gradient = [=](const GradientArgs& args) -> Tensors {
    const std::array in = args.inputs<3>();
    return {turn_by_tables(args.dy(), in[1], in[2], !is_gradient), {}, {}};
  };
  return apply_loops("rotary", signature, {x, cosines, sines}, kernel, gradient).front();
}

}  // namespace

Tensor rotary_by_tables(Tensor x, Tensor cosines, Tensor sines) {
  if (cosines.shape().size() != 3 || cosines.shape().back() % 2 != 0)
    throw InputError("rotary: its tables cannot have shape {}", to_string(cosines.shape()));
  return turn_by_tables(x, cosines, sines, false);
}

Tensor rotary(Tensor x, const std::vector<double>& frequencies) {
  if (frequencies.empty() || frequencies.size() > kMostFrequencies)
    throw InputError("rotary: a head must have 2 to {} elements, not {}", 2 * kMostFrequencies, 2 * frequencies.size());
  const Signature signature = signature_of_turn("x[n,t,(h,d)] -> y[n,t,(h,d)]", 2 * std::ssize(frequencies));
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
