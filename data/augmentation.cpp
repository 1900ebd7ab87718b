#include "data/augmentation.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

namespace soybean {
namespace {

float grey_of(const float* pixel, int64_t channels) {
  return channels == 3 ? 0.2989F * pixel[0] + 0.587F * pixel[1] + 0.114F * pixel[2] : pixel[0];
}

/// Multiplies each value's distance from `centre(pixel)` by `factor`.
template <typename Centre>
void stretch(Picture& picture, float factor, Centre centre) {
  for (size_t at = 0; at < picture.values.size(); at += picture.channels) {
    float* pixel = &picture.values[at];
    const float rest = (1 - factor) * centre(pixel);
    for (int64_t c = 0; c < picture.channels; ++c) pixel[c] = std::clamp(factor * pixel[c] + rest, 0.0F, 1.0F);
  }
}

float mean_grey(const Picture& picture) {
  double sum = 0;
  for (size_t at = 0; at < picture.values.size(); at += picture.channels)
    sum += grey_of(&picture.values[at], picture.channels);
  return static_cast<float>(sum / static_cast<double>(picture.height * picture.width));
}

void turn_hue(Picture& picture, float turns) {
  for (size_t at = 0; at < picture.values.size(); at += 3) {
    float* rgb = &picture.values[at];
    const int top = static_cast<int>(std::max_element(rgb, rgb + 3) - rgb);
    const float most = rgb[top];
    const float range = most - std::min({rgb[0], rgb[1], rgb[2]});
    if (range == 0) continue;
    // The hue is in sixths of a circle, with red at 0, green at 2 and blue at 4.
    const float hue = static_cast<float>(2 * top) + (rgb[(top + 1) % 3] - rgb[(top + 2) % 3]) / range + 6 * turns;
    for (int c = 0; c < 3; ++c) {
      const float away = hue - static_cast<float>(2 * c);
      rgb[c] = most - range * std::clamp(std::abs(away - 6 * std::floor(away / 6 + 0.5F)) - 1, 0.0F, 1.0F);
    }
  }
}

}  // namespace

void jitter_colours(Picture& picture, const ColourJitter& jitter, const Random& random) {
  const std::array strengths = {jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue};
  for (const int64_t step : random.fork("order").permutation(4)) {
    if (strengths[step] == 0 || (step >= 2 && picture.channels != 3)) continue;
    const float change = static_cast<float>(strengths[step]) * (2 * random.uniform(step) - 1);
    if (step == 0) stretch(picture, 1 + change, [](const float*) { return 0.0F; });
    if (step == 1) stretch(picture, 1 + change, [mean = mean_grey(picture)](const float*) { return mean; });
    if (step == 2) stretch(picture, 1 + change, [](const float* pixel) { return grey_of(pixel, 3); });
    if (step == 3) turn_hue(picture, change);
  }
}

void rotate_picture(Picture& picture, double degrees) {
  thread_local std::vector<float> turned;
  turned.assign(picture.values.size(), 0);
  const double cosine = std::cos(degrees * std::numbers::pi / 180);
  const double sine = std::sin(degrees * std::numbers::pi / 180);
  const double middle_row = static_cast<double>(picture.height - 1) / 2;
  const double middle_column = static_cast<double>(picture.width - 1) / 2;
  float* pixel = turned.data();
  const auto add = [&](int64_t row, int64_t column, double weight) {
    if (row < 0 || row >= picture.height || column < 0 || column >= picture.width) return;
    const float* source = &picture.values[(row * picture.width + column) * picture.channels];
    for (int64_t c = 0; c < picture.channels; ++c) pixel[c] += static_cast<float>(weight) * source[c];
  };
  for (int64_t row = 0; row < picture.height; ++row) {
    for (int64_t column = 0; column < picture.width; ++column, pixel += picture.channels) {
      const double down = static_cast<double>(row) - middle_row;
      const double right = static_cast<double>(column) - middle_column;
      const double y = middle_row + cosine * down + sine * right;
      const double x = middle_column + cosine * right - sine * down;
      const auto top = static_cast<int64_t>(std::floor(y));
      const auto left = static_cast<int64_t>(std::floor(x));
      const double below = y - static_cast<double>(top);
      const double beside = x - static_cast<double>(left);
      add(top, left, (1 - below) * (1 - beside));
      add(top, left + 1, (1 - below) * beside);
      add(top + 1, left, below * (1 - beside));
      add(top + 1, left + 1, below * beside);
    }
  }
  picture.values.swap(turned);
}

void erase_rectangle(Picture& picture, std::span<const double> colour, const Random& random) {
  for (uint64_t draw = 0; draw < 40; draw += 4) {
    const double area = static_cast<double>(picture.height * picture.width) * (0.02 + 0.31 * random.uniform(draw));
    const double aspect = 0.3 * std::pow(11, random.uniform(draw + 1));
    const int64_t height = std::llround(std::sqrt(area * aspect));
    const int64_t width = std::llround(std::sqrt(area / aspect));
    if (height >= picture.height || width >= picture.width) continue;
    const int64_t top = random.below(draw + 2, picture.height - height + 1);
    const int64_t left = random.below(draw + 3, picture.width - width + 1);
    for (int64_t row = top; row < top + height; ++row) {
      float* first = &picture.values[(row * picture.width + left) * picture.channels];
      for (int64_t i = 0; i < width * picture.channels; ++i) first[i] = static_cast<float>(colour[i % colour.size()]);
    }
    return;
  }
}

}  // namespace soybean
