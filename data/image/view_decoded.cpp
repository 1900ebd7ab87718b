#include <algorithm>
#include <limits>

#include "data/image/codec.h"

namespace soybean {
namespace {

/// Whether all pixels have one colour, and differ only in their last channel.
template <typename Level>
bool is_only_alpha(std::span<const Level> levels, int channels) {
  bool varies = false;
  for (size_t at = 0; at < levels.size(); at += channels) {
    if (!std::equal(&levels[at], &levels[at + channels - 1], levels.begin())) return false;
    varies = varies || levels[at + channels - 1] != levels[channels - 1];
  }
  return varies;
}

/// Returns the doubt, if there is one.
template <typename Level>
const char* drop_alpha(std::span<Level> levels, int channels) {
  constexpr uint64_t kFull = std::numeric_limits<Level>::max();
  const int colours = channels - 1;
  const bool blends = is_only_alpha<Level>(levels, channels);
  const uint64_t background = *std::min_element(&levels[0], &levels[colours]) > kFull / 2 ? 0 : kFull;
  for (size_t pixel = 0; pixel < levels.size() / channels; ++pixel) {
    const uint64_t alpha = levels[pixel * channels + colours];
    for (int c = 0; c < colours; ++c) {
      const Level level = levels[pixel * channels + c];
      levels[pixel * colours + c] =
          blends ? static_cast<Level>((level * alpha + background * (kFull - alpha) + kFull / 2) / kFull) : level;
    }
  }
  return blends ? "has its picture only in its alpha channel, so it is read as if it lay on white, or on black if it "
                  "is light"
                : nullptr;
}

}  // namespace

PixelView view_decoded(std::vector<uint8_t>& pixels, const ImageHeader& header, int channels, bool is_wide,
                       const ImagePart& part) {
  const auto area = static_cast<size_t>(header.height * header.width);
  auto* wide = reinterpret_cast<uint16_t*>(pixels.data());
  const char* doubt = nullptr;
  if (channels % 2 == 0) {
    doubt = is_wide ? drop_alpha(std::span(wide, area * channels), channels)
                    : drop_alpha(std::span(pixels.data(), area * channels), channels);
    --channels;
  }
  if (const int most = is_wide ? *std::max_element(wide, wide + area * channels) : 0; most > 0 && most < 1 << 12) {
    doubt =
        "is a 16-bit image that uses at most 12 of its bits, so it is nearly black: a level counts as itself / 65535. "
        "Set data.mean and data.std to suit, and on GPUs pass --precision fp32, since images go to those in 8 bits";
  }
  const int64_t corner = (part.rows.begin * header.width + part.columns.begin) * channels;
  return {&pixels[is_wide ? 2 * corner : corner], header.width * channels, channels, is_wide, doubt};
}

}  // namespace soybean
