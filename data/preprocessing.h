#pragma once

#include <optional>
#include <vector>

#include "data/augmentation.h"
#include "data/image/codec.h"
#include "data/mixing.h"
#include "engine/core/box.h"
#include "engine/core/function_ref.h"
#include "engine/core/pixel_scale.h"
#include "engine/core/random.h"

namespace soybean {

/// How an image becomes a model's input: a model file's `data:`.
struct Preprocessing {
  /// The mean and deviation of pixels scaled to [0, 1]; one value, or one per channel.
  std::vector<double> mean = {0};
  std::vector<double> deviation = {1};
  /// The short side before a centre crop; with 0 the image is resized to the input.
  int64_t resize = 0;
  /// Augmentation in training, as torchvision's RandomResizedCrop and RandomHorizontalFlip do it.
  bool random_resized_crop = false;
  bool flip = false;
  /// Then, in this order: colour jitter, rotation by up to so many degrees either way, and erasing with this chance.
  ColourJitter jitter = {};
  double rotation = 0;
  double erasing = 0;
  /// `make_mixed_data` applies the mixing, and `preprocess` does not.
  Mixing mixing = {};

  /// The factor and the offset that turn a channel's level into its value.
  std::array<float, 2> normaliser(int64_t channel) const;
  /// The normalisers of all channels, or nothing if there are too many channels.
  std::optional<PixelScale> pixel_scale(int64_t channels) const;
};

/// An image whose pixels are asked for once it is known which are needed.
struct ImageSource {
  ImageHeader header;
  FunctionRef<PixelView(const ImagePart&)> pixels;
  int most_shrink = 1;
};

/// Writes the tile `box` of the input [1, c, h, w] of shape `input` that the upright image gives. Resizing is bilinear
/// with antialiasing. Grey goes into every channel; colour needs three, or one for its brightness.
void preprocess(const ImageSource& image, const Preprocessing& settings, const Shape& input,
                const std::optional<Random>& augmentation, const Box& box, float* tile);

}  // namespace soybean
