#include <cmath>
#include <numeric>

#include "engine/core/error.h"
#include "engine/core/host_tensor.h"
#include "engine/core/random.h"
#include "engine/core/text.h"
#include "engine/graph/window.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"

namespace soybean {
namespace {

TEST_CASE("a range's parts are consecutive and nearly equal", "[engine]") {
  CHECK(Range{10, 15}.part(0, 3) == Range{10, 12});
  CHECK(Range{10, 15}.part(2, 3) == Range{14, 15});
  CHECK(Range{0, 2}.part(2, 3).empty());
}

TEST_CASE("images are stored channels-last", "[engine]") {
  const Box box(Shape{2, 3, 4, 5});
  CHECK(box.dim_strides() == DimArray{60, 1, 15, 3});
  CHECK(box.is_run({{1, 2}, {0, 3}, {1, 3}, {0, 5}}));
  CHECK_FALSE(box.is_run({{1, 2}, {0, 2}, {1, 3}, {0, 5}}));

  HostTensor whole({1, 2, 1, 3});
  std::iota(whole.values.begin(), whole.values.end(), 0.0F);
  std::vector<float> tile(4);
  whole.read_tile({{0, 1}, {0, 2}, {0, 1}, {1, 3}}, tile.data());
  CHECK(tile == std::vector<float>{1, 4, 2, 5});
}

TEST_CASE("a window's tiles hold their halos and cover the input", "[engine]") {
  const Window alexnet{11, 4, 2};
  CHECK(alexnet.outputs(224) == 55);
  CHECK(alexnet.inputs_of({0, 28}, 224) == Range{0, 117});
  CHECK(alexnet.inputs_of({28, 55}, 224) == Range{110, 224});
  const Window skipping{1, 3};
  CHECK(skipping.inputs_of({0, 1}, 8) == Range{0, 3});
  CHECK(skipping.inputs_of({1, 3}, 8) == Range{3, 8});
}

TEST_CASE("normal draws have the right moments, and forks are unrelated", "[engine]") {
  const std::vector<float> a = gaussian({100'001}, 1).values;
  std::vector<float> b(a.size());
  Random(1).fork(0).fill_normal(b);
  const auto count = static_cast<double>(a.size());
  CHECK(std::abs(std::accumulate(a.begin(), a.end(), 0.0) / count) < 0.01);
  CHECK(std::abs(norm(a) / std::sqrt(count) - 1) < 0.01);
  CHECK(std::abs(std::inner_product(a.begin(), a.end(), b.begin(), 0.0) / count) < 0.01);
}

TEST_CASE("a permutation holds each number once", "[engine]") {
  std::vector<int64_t> order = Random(2).permutation(100);
  CHECK_FALSE(std::is_sorted(order.begin(), order.end()));
  std::sort(order.begin(), order.end());
  for (int64_t i = 0; i < 100; ++i) CHECK(order[i] == i);
}

TEST_CASE("a comparison names the worst tensor, and NaN is worst of all", "[engine]") {
  const NamedTensors reference = {{"a", gaussian({50}, 1)}, {"b", gaussian({50}, 2)}};
  NamedTensors tested = reference;
  CHECK(compare(tested, reference).front().error == 0);
  for (float& value : tested["b"].values) value *= 1.01F;
  CHECK(compare(tested, reference).front().name == "b");
  CHECK(std::abs(compare(tested, reference).front().error - 0.01) < 1e-5);
  tested["a"].values[3] = NAN;
  CHECK(compare(tested, reference).front().name == "a");
}

TEST_CASE("in bfloat16 a finite value stays finite", "[engine]") {
  const auto rounded = [](float value) { return static_cast<float>(BFloat16(value)); };
  CHECK(rounded(std::numeric_limits<float>::lowest()) == -0x1.fep127F);
  CHECK(rounded(0x1.ffp126F) == 0x1p127F);
  CHECK(rounded(-INFINITY) == -INFINITY);
  CHECK(std::isnan(rounded(NAN)));
}

TEST_CASE("text for people", "[engine]") {
  CHECK(format_count(61'100'840) == "61,100,840");
  CHECK(format_bytes(3 << 19) == "1.5 MiB");
  CHECK(printable("a\x1b[2J\n") == "a\\x1b[2J\\x0a");
  CHECK(suggest("kernal", {"stride", "kernel"}) == "did you mean 'kernel'?");
  CHECK(suggest("zebra", {"stride", "kernel"}) == "choose from stride, kernel");
  CHECK_FALSE(is_plain_text("caf\xe9"));
}

}  // namespace
}  // namespace soybean
