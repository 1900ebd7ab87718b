#include <cmath>

#include "engine/core/random.h"
#include "engine/device/cpu/cpu_device.h"
#include "ops/conv/winograd_plan.h"
#include "tests/ops/conv_check.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"

namespace soybean {
namespace {

void run_on_cpu(Kernel& kernel, const Operands& operands) {
  const std::unique_ptr<Device> device = make_cpu_device(3);
  std::vector<float> workspace(kernel.workspace_bytes() / kElementBytes, NAN);
  kernel.run({operands, reinterpret_cast<std::byte*>(workspace.data()), {}, &device->stream(Lane::Compute)});
}

template <typename Make>
void check_kernel(const ConvProblem& problem, Make make) {
  check_conv_kernel(problem, [&](const ConvTile& tile, const std::vector<float>& a, const std::vector<float>& b,
                                 std::vector<float>& c) {
    run_on_cpu(*make(tile), {{a.data(), b.data()}, {c.data()}});
  });
}

constexpr Windows square(int64_t size, int64_t padding) { return {{{size, 1, padding}, {size, 1, padding}}}; }

std::vector<ConvProblem> awkward_problems(int64_t size) {
  const int64_t half = size / 2;
  return {
      {{1, 1, 1, 1}, 1, square(size, half)},
      {{7, 9, 13, 13}, 19, square(size, half)},
      {{5, 8, 7, 9}, 8, square(size, 0)},
      {{3, 3, 2, 5}, 4, square(size, size + 1)},
      {{2, 18, 6, 5}, 22, square(size, half), 2},
      {{4, 10, 14, 9}, 9, square(size, half), 1, Range{0, 5}},
      {{3, 10, 14, 9}, 9, square(size, half), 1, Range{4, 5}, Range{3, 9}},
      {{2, 11, 9, 11}, 8, {{{size, 1, 0}, {size, 1, size - 1}}}, 1, Range{2, 5}},
      {{1, 256, 6, 7}, 16, square(size, half)},
  };
}

TEST_CASE("every Winograd kernel is within 2e-5 on awkward shapes, however it is blocked", "[fast-conv]") {
  for (const auto& [size, patch] : {std::pair<int64_t, int64_t>{3, 4}, {3, 6}, {5, 4}}) {
    for (const auto& blocks : {std::pair{1, 1}, {3, 1}, {1, 2}, {2, 2}}) {
      CAPTURE(patch, blocks.first, blocks.second);
      for (const ConvProblem& problem : awkward_problems(size)) {
        check_kernel(problem, [&, patch = patch](const ConvTile& tile) {
          WinogradPlan plan(tile, patch);
          plan.patch_blocks = std::min<int64_t>(blocks.first, plan.patches());
          plan.channel_blocks = blocks.second;
          return winograd_conv(plan);
        });
      }
    }
  }
}

TEST_CASE("the unfolding kernel is within 2e-5 on awkward shapes, and over several chunks", "[fast-conv]") {
  std::vector<ConvProblem> problems = awkward_problems(3);
  std::ranges::copy(awkward_problems(1), std::back_inserter(problems));
  problems.push_back({{3, 3, 95, 90}, 4, {{{11, 4, 2}, {11, 4, 2}}}});
  problems.push_back({{2, 5, 7, 6}, 4, {{{1, 2, 0}, {1, 2, 0}}}});
  for (const ConvProblem& problem : problems)
    check_kernel(problem, [](const ConvTile& tile) { return unfolding_conv(tile); });
}

TEST_CASE("the direct kernel is within 2e-5 for any window and groups, on whole images and on parts", "[fast-conv]") {
  for (uint64_t seed = 0; seed < 80; ++seed) {
    uint64_t draws = 0;
    const auto draw = [&](int64_t least, int64_t most) {
      return least + static_cast<int64_t>(Random(seed).bits(draws++) % (most - least + 1));
    };
    const bool is_depthwise = seed < 40;
    const int64_t groups = is_depthwise ? draw(2, 40) : draw(1, 6);
    const auto channels = [&] { return groups * (is_depthwise ? 1 : draw(1, seed % 2 == 0 ? 5 : 18)); };
    ConvProblem problem{{draw(1, 3), channels(), 0, 0}, channels(), {}, groups};
    for (size_t dim = 0; dim < 2; ++dim) {
      Window& window = problem.windows[dim];
      window = {.size = draw(1, 7), .stride = draw(1, 3), .padding = draw(0, 3), .dilation = draw(1, 2)};
      problem.x[dim + 2] = window.span() + draw(3, 20);
    }
    if (seed % 3 == 0) problem.rows = Range{1, problem.windows[0].outputs(problem.x[2])};
    if (seed % 4 == 0) problem.columns = Range{1, 2};
    if (seed == 1) problem.x[0] = 40;
    CAPTURE(seed);
    check_kernel(problem, [](const ConvTile& tile) { return direct_conv(tile); });
  }
  for (const int64_t groups : {16, 256})
    check_kernel({{2, 256, 3, 37}, 256, square(3, 1), groups}, [](const ConvTile& tile) { return direct_conv(tile); });
}

TEST_CASE("a large window with a stride gives the same by its phases", "[fast-conv]") {
  for (const ConvProblem& problem : std::vector<ConvProblem>{
           {{3, 3, 95, 90}, 32, {{{11, 4, 2}, {11, 4, 2}}}},
           {{2, 6, 61, 58}, 48, {{{9, 2, 3}, {13, 3, 7}}}, 1, Range{5, 27}, Range{1, 19}},
       }) {
    check_kernel(problem, [](const ConvTile& tile) {
      const std::optional<WinogradPlan> plan = choose_winograd_by_phases(tile);
      REQUIRE(plan.has_value() == (tile.pass != ConvPass::InputGradient));
      return plan ? winograd_conv_by_phases(tile, *plan) : unfolding_conv(tile);
    });
  }
}

ConvTile whole_tile(ConvPass pass, const Shape& x, int64_t outputs, const Windows& windows) {
  const Box f(Shape{outputs, x[1], windows[0].size, windows[1].size});
  const Box y(Shape{x[0], outputs, windows[0].outputs(x[2]), windows[1].outputs(x[3])});
  return {pass, windows, pass == ConvPass::Forward ? Tile{{Box(x), f}, {y}, {}} : Tile{{y, f}, {Box(x)}, {}}};
}

TEST_CASE("a fused chain gives what a pass afterwards would", "[fast-conv]") {
  using enum ChainStep::Kind;
  using Make = std::unique_ptr<Kernel> (*)(const ConvTile&, const Chain&);
  const Make winograd = [](const ConvTile& tile, const Chain& chain) { return winograd_conv({tile, 4}, chain); };
  const HostTensor images = gaussian({9, 22, 13, 9}, 1);
  const HostTensor filters = gaussian({22, 22, 3, 3}, 2);
  const std::array extras = {gaussian(images.shape, 3), gaussian(images.shape, 4)};
  const Chain none{{}, 0, 2};
  const std::array chains = {none.then({Bias}).then({Add}).then({Clip, 0, 2}),
                             none.then({Mask, -1, 1}).then({Multiply})};
  for (const auto& [make, size, groups] : {std::tuple<Make, int64_t, int64_t>{winograd, 3, 2},
                                           {unfolding_conv, 3, 2},
                                           {unfolding_conv, 1, 2},
                                           {direct_conv, 3, 11},
                                           {direct_conv, 3, 22}}) {
    for (size_t kind = 0; kind < 4; ++kind) {
      CAPTURE(size, groups, kind);
      ConvTile tile =
          whole_tile(kind < 2 ? ConvPass::Forward : ConvPass::InputGradient, images.shape, 22, square(size, size / 2));
      tile.groups = groups;
      tile.inputs = tile.outputs = 22 / groups;
      const auto results = [&, make = make](const Chain& chain) {
        std::vector<float> values(images.values.size(), NAN);
        run_on_cpu(*make(tile, chain),
                   {{images.values.data(), filters.values.data(), extras[0].values.data(), extras[1].values.data()},
                    {values.data()}});
        return values;
      };
      const Chain& chain = chains[kind % 2];
      std::vector<double> expected;
      for (float value : results({})) {
        for (int i = 0; i < chain.length; ++i)
          value = chain.steps[i].apply(
              value, extras[i % 2].values[chain.steps[i].kind == Bias ? expected.size() % 22 : expected.size()]);
        expected.push_back(value);
      }
      CHECK(relative_error(results(chain), expected) < 1e-6);
    }
  }
}

TEST_CASE("the rule takes Winograd's algorithm only where it applies and pays", "[fast-conv]") {
  const auto chosen = [](const Shape& x, int64_t outputs, const Windows& windows) {
    return choose_winograd(whole_tile(ConvPass::Forward, x, outputs, windows)).has_value();
  };
  CHECK(chosen({4, 256, 56, 56}, 256, square(3, 1)));
  CHECK(chosen({16, 64, 27, 27}, 192, square(5, 2)));
  CHECK(chosen({3, 17, 12, 10}, 20, square(3, 1)));
  CHECK_FALSE(chosen({4, 3, 224, 224}, 64, square(3, 1)));
  CHECK_FALSE(chosen({1, 512, 2, 2}, 512, square(3, 1)));
  CHECK_FALSE(chosen({4, 64, 56, 56}, 64, {{{3, 2, 1}, {3, 2, 1}}}));
}

}  // namespace
}  // namespace soybean
