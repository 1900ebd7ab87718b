#include <cmath>
#include <numeric>

#include "data/augmentation.h"
#include "data/formats/pixel_data.h"
#include "tests/support/catch.h"

namespace soybean {
namespace {

Picture noisy_picture(int64_t height, int64_t width) {
  Picture picture{height, width, 3, std::vector<float>(3 * height * width)};
  for (size_t i = 0; i < picture.values.size(); ++i) picture.values[i] = 0.3F + 0.2F * Random(1).uniform(i);
  return picture;
}

TEST_CASE("a quarter turn takes the right edge to the top, and a smaller one leaves black corners", "[data]") {
  const Picture upright = noisy_picture(9, 9);
  Picture turned = upright;
  rotate_picture(turned, 90);
  for (int64_t i = 0; i < std::ssize(turned.values); ++i)
    REQUIRE(std::abs(turned.values[i] - upright.values[(i / 3 % 9 * 9 + 8 - i / 27) * 3 + i % 3]) < 1e-6);
  rotate_picture(turned, 45);
  CHECK(turned.values.front() == 0);
  CHECK(std::abs(turned.values[120] - upright.values[120]) < 1e-6);
}

TEST_CASE("each kind of colour jitter changes what it should, within its strength", "[data]") {
  const Picture plain = noisy_picture(4, 4);
  const auto grey = [](const Picture& picture) {
    return 0.2989 * picture.values[0] + 0.587 * picture.values[1] + 0.114 * picture.values[2];
  };
  std::vector<double> factors;
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const auto jittered = [&](const ColourJitter& jitter, Picture picture) {
      jitter_colours(picture, jitter, Random(seed));
      return picture;
    };
    const Picture brighter = jittered({0.4}, plain);
    CHECK(std::abs(factors.emplace_back(brighter.values[0] / plain.values[0]) - brighter.values[7] / plain.values[7]) <
          1e-5);
    const Picture stretched = jittered({0, 0.4}, plain);
    const double factor = (stretched.values[0] - stretched.values[7]) / (plain.values[0] - plain.values[7]);
    CHECK(std::abs(factor - 1) <= 0.4001);
    CHECK(stretched.values != plain.values);
    CHECK(std::abs(grey(jittered({0, 0, 0.4}, plain)) - grey(plain)) < 1e-4);
    // Red that turns by up to a sixth of the circle gains only green, or only blue.
    const std::vector<float> red = jittered({0, 0, 0, 1.0 / 6}, {1, 1, 3, {1, 0, 0}}).values;
    CHECK(red[0] == 1);
    CHECK(std::abs(red[1] - red[2] - (2 * Random(seed).uniform(3) - 1)) < 1e-5);
    CHECK(red[1] * red[2] == 0);
  }
  CHECK((std::ranges::min(factors) >= 0.6 && std::ranges::min(factors) < 0.65));
  CHECK((std::ranges::max(factors) <= 1.4 && std::ranges::max(factors) > 1.35));
}

/// Grey images of one level each: sample i has 50 * i.
std::unique_ptr<Dataset> flat_images(const Preprocessing& settings) {
  PixelArrays arrays{"", "", 20, 20, 1, {}, {{0, 1, 2, 3, 4}}};
  for (int i = 0; i < 5 * 400; ++i) arrays.pixels.push_back(i / 400 * 50);
  return make_mixed_data(make_pixel_data(std::move(arrays), {{1, 20, 20}, settings}), settings.mixing, {1, 20, 20});
}

std::vector<float> pixels_of(const Dataset& data, const Box& box, uint64_t seed) {
  std::vector<float> tile(box.volume());
  data.read(3, box, Random(seed), tile.data());
  return tile;
}

TEST_CASE("erasing zeroes a part of the stated size, as often as it is told", "[data]") {
  const std::unique_ptr<Dataset> data = flat_images({.mean = {0.5}, .erasing = 0.25});
  int erased = 0;
  for (uint64_t seed = 0; seed < 400; ++seed) {
    const auto zeros = std::ranges::count_if(pixels_of(*data, Box(Shape{1, 1, 20, 20}), seed),
                                             [](float x) { return std::abs(x) < 1e-6; });
    erased += zeros > 0 ? 1 : 0;
    CHECK((zeros == 0 || (zeros >= 5 && zeros <= 150)));
  }
  CHECK(std::abs(erased - 100) < 30);
}

TEST_CASE("mixup and cutmix give each sample the share of the pixels that its label gets, in any tile", "[data]") {
  for (const Mixing mixing : {Mixing{1, 0}, Mixing{0, 1}, Mixing{0.2, 1}}) {
    const std::unique_ptr<Dataset> data = flat_images({.mixing = mixing});
    double shares = 0;
    for (uint64_t seed = 0; seed < 200; ++seed) {
      Box box(Shape{1, 1, 20, 20});
      const std::vector<float> whole = pixels_of(*data, box, seed);
      const Blend blend = data->blend(3, Random(seed));
      const double level = 255 * std::accumulate(whole.begin(), whole.end(), 0.0) / 400;
      CHECK(std::abs(level - 50 * (3 * blend.share + static_cast<double>(blend.partner) * (1 - blend.share))) < 1e-3);
      box[2] = {7, 12};
      CHECK(pixels_of(*data, box, seed) == std::vector(whole.begin() + 140, whole.begin() + 240));
      shares += blend.share / 200;
    }
    CHECK((shares > 0.4 && shares < 0.8));
  }
}

}  // namespace

}  // namespace soybean
