#include <cmath>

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
  problems.push_back({{3, 3, 95, 90}, 4, {{{11, 4, 2}, {11, 4, 2}}}});
  for (const ConvProblem& problem : problems)
    check_kernel(problem, [](const ConvTile& tile) { return unfolding_conv(tile); });
}

ConvTile whole_tile(ConvPass pass, const Shape& x, int64_t outputs, const Windows& windows) {
  const Box f(Shape{outputs, x[1], windows[0].size, windows[1].size});
  const Box y(Shape{x[0], outputs, windows[0].outputs(x[2]), windows[1].outputs(x[3])});
  return {pass, windows, pass == ConvPass::Forward ? Tile{{Box(x), f}, {y}, {}} : Tile{{y, f}, {Box(x)}, {}}};
}

TEST_CASE("a fused epilogue gives what a pass afterwards would", "[fast-conv]") {
  for (const Epilogue epilogue : {Epilogue{true, true, false}, Epilogue{false, false, true}}) {
    const ConvTile tile =
        whole_tile(epilogue.mask ? ConvPass::InputGradient : ConvPass::Forward, {9, 11, 13, 9}, 11, square(3, 1));
    const HostTensor images = gaussian({9, 11, 13, 9}, 1);
    const HostTensor filters = gaussian({tile.filters()}, 2);
    const HostTensor extra = gaussian(images.shape, 3);
    for (const bool winograd : {true, false}) {
      const auto results = [&](Epilogue fused) {
        std::vector<float> values(images.values.size(), NAN);
        run_on_cpu(*(winograd ? winograd_conv({tile, 4}, fused) : unfolding_conv(tile, fused)),
                   {{images.values.data(), filters.values.data(), extra.values.data()}, {values.data()}});
        return values;
      };
      const std::vector<float> plain = results({});
      std::vector<double> expected;
      for (size_t i = 0; i < plain.size(); ++i) {
        expected.push_back(epilogue.mask ? (extra.values[i] > 0 ? plain[i] : 0)
                                         : std::max(plain[i] + extra.values[i % 11], 0.0F));
      }
      CHECK(relative_error(results(epilogue), expected) < 1e-6);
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
