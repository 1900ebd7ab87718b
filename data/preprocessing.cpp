#include "data/preprocessing.h"

#include <array>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "engine/core/simd.h"

namespace soybean {
namespace {

/// A decoder may shrink an image for us, as long as our own filter still has this much to do. The result then stays
/// well within a level of 255 of what the whole image gives.
constexpr double kLeastScaleAfterShrinking = 3;

/// Along one axis of the upright image: the pixels `source` are resized to `resized`, and the output starts at
/// `offset` of those.
struct Axis {
  Range source;
  int64_t resized = 0;
  int64_t offset = 0;

  double scale() const { return static_cast<double>(source.size()) / static_cast<double>(resized); }
};

/// The stored pixels and weights of each output pixel along one axis: a triangle as wide as the scale.
class Taps {
 public:
  /// `outputs` are some of `extent`, which `flip` reverses. The stored axis has `stored` pixels before shrinking, and
  /// runs against the upright one if `mirrored`.
  void compute(Axis axis, Range outputs, int64_t extent, bool flip, int64_t stored, bool mirrored, int shrink) {
    if (mirrored) {
      axis = {
          {stored - axis.source.end, stored - axis.source.begin}, axis.resized, axis.resized - extent - axis.offset};
      flip = !flip;
    }
    const double scale = axis.scale() / shrink;
    const double support = std::max(scale, 1.0);
    const Range source = {axis.source.begin / shrink, divide_up(axis.source.end, shrink)};
    const double lead = static_cast<double>(axis.source.begin % shrink) / shrink;
    width_ = static_cast<int64_t>(std::ceil(support)) * 2 + 1;
    span_ = {source.end, source.begin};
    pixels_.clear();
    weights_.assign(outputs.size() * width_, 0);
    longest_ = 0;
    for (int64_t i = 0; i < outputs.size(); ++i) {
      const int64_t place = flip ? extent - 1 - (outputs.begin + i) : outputs.begin + i;
      const double centre = lead + (static_cast<double>(place + axis.offset) + 0.5) * scale;
      const Range reach =
          intersect({std::llround(centre - support), std::llround(centre + support)}, {0, source.size()});
      float* weights = &weights_[i * width_];
      float sum = 0;
      for (int64_t j = 0; j < reach.size(); ++j) {
        const double distance = std::abs(static_cast<double>(reach.begin + j) + 0.5 - centre);
        sum += weights[j] = static_cast<float>(std::max(0.0, 1 - distance / support));
      }
      for (int64_t j = 0; j < reach.size(); ++j) weights[j] /= sum;
      pixels_.push_back({source.begin + reach.begin, source.begin + reach.end});
      longest_ = std::max(longest_, reach.size());
      span_ = {std::min(span_.begin, pixels_.back().begin), std::max(span_.end, pixels_.back().end)};
    }
    for (Range& range : pixels_) range = {range.begin - span_.begin, range.end - span_.begin};
  }

  int64_t outputs() const { return std::ssize(pixels_); }
  /// All the pixels that are read.
  Range span() const { return span_; }
  /// Each output's pixels, counted from the start of the span.
  const Range* pixels() const { return pixels_.data(); }
  /// `width()` weights for each output. Those past its pixels are zero, and at most `longest()` are not.
  const float* weights() const { return weights_.data(); }
  int64_t width() const { return width_; }
  int64_t longest() const { return longest_; }

 private:
  int64_t width_ = 0;
  int64_t longest_ = 0;
  Range span_;
  std::vector<Range> pixels_;
  std::vector<float> weights_;
};

/// A part with 8% to all of the area and an aspect of 3/4 to 4/3, or the most central such part after ten tries.
std::pair<Range, Range> random_crop(int64_t image_height, int64_t image_width, const Random& random) {
  constexpr double kWidest = 4.0 / 3;
  const auto area = static_cast<double>(image_height * image_width);
  for (uint64_t draw = 0; draw < 40; draw += 4) {
    const double target = area * (0.08 + 0.92 * random.uniform(draw));
    const double aspect = std::pow(kWidest, 2 * random.uniform(draw + 1) - 1);
    const int64_t height = std::llround(std::sqrt(target / aspect));
    const int64_t width = std::llround(std::sqrt(target * aspect));
    if (height < 1 || height > image_height || width < 1 || width > image_width) continue;
    const int64_t top = random.below(draw + 2, image_height - height + 1);
    const int64_t left = random.below(draw + 3, image_width - width + 1);
    return {{top, top + height}, {left, left + width}};
  }
  const auto centred = [&](int64_t extent, int64_t other) {
    const int64_t size = std::min<int64_t>(extent, std::llround(static_cast<double>(other) * kWidest));
    return Range{(extent - size) / 2, (extent - size) / 2 + size};
  };
  return {centred(image_height, image_width), centred(image_width, image_height)};
}

Axis centre_axis(int64_t extent, int64_t short_side, int64_t resize, int64_t output) {
  const int64_t resized = resize > 0 ? resize * extent / short_side : output;
  // Halves round to even, as in torchvision.
  return {{0, extent}, resized, std::llrint(static_cast<double>(resized - output) / 2)};
}

/// Red, green and blue, and a lane that is not used.
using Colour = float __attribute__((vector_size(16)));

/// One row of the result, before its columns are resampled.
template <typename Level>
void blend_rows(const Level* first, int64_t stride, const float* weights, int64_t taps, int64_t length, float* line) {
  if (taps % 2 == 1) {
    vectorised({0, length}, [=, weight = weights[0]](int64_t x) { line[x] = weight * static_cast<float>(first[x]); });
  } else {
    std::fill_n(line, length, 0.0F);
  }
  for (int64_t tap = taps % 2; tap < taps; tap += 2) {
    vectorised({0, length}, [=, a = weights[tap], b = weights[tap + 1], source = first + tap * stride](int64_t x) {
      line[x] += a * static_cast<float>(source[x]) + b * static_cast<float>(source[stride + x]);
    });
  }
}

/// Calls `write(i, j, colour)` for each output of `rows` and of `columns`. Grey is in the first lane.
template <typename Write>
void resample(const PixelView& view, const Taps& rows, const Taps& columns, const Write& writer) {
  thread_local std::vector<float> buffer;
  const int64_t length = columns.span().size() * view.channels;
  buffer.assign(length + (columns.longest() + 1) * sizeof(Colour) / sizeof(float), 0);
  // Every column takes as many taps as the longest, since a count that varies is mispredicted. Local copies tell the
  // compiler that no store changes them.
  const auto run = [&](auto taps) {
    with_best_instructions([&] {
      const Write write = writer;
      float* line = buffer.data();
      const Range* reaches = columns.pixels();
      const int64_t channels = view.channels;
      const int64_t width = columns.width();
      for (int64_t i = 0; i < rows.outputs(); ++i) {
        const Range reach = rows.pixels()[i];
        const auto blend = [&](const auto* corner) {
          blend_rows(corner + reach.begin * view.row_stride, view.row_stride, rows.weights() + i * rows.width(),
                     reach.size(), length, line);
        };
        view.is_wide ? blend(reinterpret_cast<const uint16_t*>(view.corner)) : blend(view.corner);
        const float* weights = columns.weights();
        for (int64_t j = 0, count = columns.outputs(); j < count; ++j, weights += width) {
          const float* first = line + reaches[j].begin * channels;
          Colour sum{};
          for (int64_t tap = 0; tap < taps; ++tap) {
            Colour pixel;
            std::memcpy(&pixel, first + tap * channels, sizeof pixel);
            sum += weights[tap] * pixel;
          }
          write(i, j, sum);
        }
      }
    });
  };
  switch (columns.longest()) {
    case 2:
      return run(std::integral_constant<int64_t, 2>());
    case 3:
      return run(std::integral_constant<int64_t, 3>());
    case 4:
      return run(std::integral_constant<int64_t, 4>());
    default:
      return run(columns.longest());
  }
}

// The pixels are resampled as they are stored. Turning them upright is only a matter of which taps each axis has and
// where each result goes.
void resize_image(const ImageSource& image, const Preprocessing& settings, const Shape& input,
                  const std::optional<Random>& augmentation, const Box& box, float* tile) {
  const ImageHeader& stored = image.header;
  const bool turned = stored.orientation >= 5;
  const bool rows_mirrored =
      stored.orientation == 3 || stored.orientation == 4 || stored.orientation == 6 || stored.orientation == 7;
  const bool columns_mirrored = stored.orientation == 2 || stored.orientation == 3 || stored.orientation >= 7;
  const int64_t height = turned ? stored.width : stored.height;
  const int64_t width = turned ? stored.height : stored.width;

  Axis vertical = centre_axis(height, std::min(height, width), settings.resize, input[1]);
  Axis horizontal = centre_axis(width, std::min(height, width), settings.resize, input[2]);
  if (augmentation && settings.random_resized_crop) {
    const auto [crop_rows, crop_columns] = random_crop(height, width, augmentation->fork("crop"));
    vertical = {crop_rows, input[1]};
    horizontal = {crop_columns, input[2]};
  }
  const bool flip = augmentation && settings.flip && augmentation->fork("flip").uniform(0) < 0.5F;
  int shrink = image.most_shrink;
  while (shrink > 1 && std::min(vertical.scale(), horizontal.scale()) < kLeastScaleAfterShrinking * shrink) shrink /= 2;

  // These keep their memory from one image to the next.
  thread_local Taps rows;
  thread_local Taps columns;
  thread_local std::vector<std::array<float, 2>> normalisers;
  (turned ? columns : rows)
      .compute(vertical, box[2], input[1], false, height, turned ? columns_mirrored : rows_mirrored, shrink);
  (turned ? rows : columns)
      .compute(horizontal, box[3], input[2], flip, width, turned ? rows_mirrored : columns_mirrored, shrink);

  const PixelView view = image.pixels({rows.span(), columns.span(), shrink});
  normalisers.clear();
  for (int64_t c = box[1].begin; c < box[1].end; ++c)
    normalisers.emplace_back(settings.normaliser(c))[0] /= view.is_wide ? 257 : 1;
  const int64_t channels = box.size(1);
  const int64_t row_step = turned ? channels : box.size(3) * channels;
  const int64_t column_step = turned ? box.size(3) * channels : channels;
  SOYBEAN_ASSERT(view.channels == 1 || input[0] == 1 || input[0] == 3);
  if (view.channels == 1 || channels < 3) {
    const bool blends = view.channels > 1 && input[0] == 1;
    const int64_t lane_step = view.channels == 1 ? 0 : 1;
    return resample(view, rows, columns,
                    [=, scales = normalisers.data(), first = box[1].begin](int64_t i, int64_t j, Colour colour) {
                      if (blends) colour[0] = 0.299F * colour[0] + 0.587F * colour[1] + 0.114F * colour[2];
                      float* pixel = tile + i * row_step + j * column_step;
                      for (int64_t c = 0; c < channels; ++c)
                        pixel[c] = scales[c][0] * colour[(first + c) * lane_step] + scales[c][1];
                    });
  }
  const Colour gain = {normalisers[0][0], normalisers[1][0], normalisers[2][0]};
  const Colour bias = {normalisers[0][1], normalisers[1][1], normalisers[2][1]};
  resample(view, rows, columns, [=](int64_t i, int64_t j, const Colour& colour) {
    const Colour pixel = gain * colour + bias;
    std::memcpy(tile + i * row_step + j * column_step, &pixel, 3 * sizeof(float));
  });
}

}  // namespace

std::array<float, 2> Preprocessing::normaliser(int64_t channel) const {
  const double spread = deviation[channel % deviation.size()];
  return {static_cast<float>(1 / (255 * spread)), static_cast<float>(-mean[channel % mean.size()] / spread)};
}

std::optional<PixelScale> Preprocessing::pixel_scale(int64_t channels) const {
  if (channels > PixelScale::kMostChannels) return std::nullopt;
  PixelScale scale;
  for (int64_t c = 0; c < channels; ++c) {
    scale.gain[c] = normaliser(c)[0];
    scale.bias[c] = normaliser(c)[1];
  }
  return scale;
}

void preprocess(const ImageSource& image, const Preprocessing& settings, const Shape& input,
                const std::optional<Random>& augmentation, const Box& box, float* tile) {
  const bool erases = augmentation && augmentation->fork("erasing").uniform(0) < settings.erasing;
  if (!augmentation || (!settings.jitter.is_on() && settings.rotation == 0 && !erases))
    return resize_image(image, settings, input, augmentation, box, tile);

  thread_local Picture picture;
  picture = {input[1], input[2], input[0], std::move(picture.values)};
  picture.values.resize(volume(input));
  const Box whole(Shape{1, input[0], input[1], input[2]});
  resize_image(image, {{0}, {1}, settings.resize, settings.random_resized_crop, settings.flip}, input, augmentation,
               whole, picture.values.data());
  jitter_colours(picture, settings.jitter, augmentation->fork("jitter"));
  if (settings.rotation > 0)
    rotate_picture(picture, settings.rotation * (2 * augmentation->fork("rotation").uniform(0) - 1));
  if (erases) erase_rectangle(picture, settings.mean, augmentation->fork("rectangle"));
  for (int64_t c = 0; c < picture.channels; ++c) {
    const auto [gain, bias] = settings.normaliser(c);
    for (size_t i = c; i < picture.values.size(); i += picture.channels)
      picture.values[i] = 255 * gain * picture.values[i] + bias;
  }
  copy_tile(whole, picture.values.data(), box, tile);
}

}  // namespace soybean
