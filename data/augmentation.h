#pragma once

#include <span>
#include <vector>

#include "engine/core/random.h"

namespace soybean {

// Random changes to an image that has the model's size, as torchvision's transforms make them.

/// An image, channels-last, with values from 0 to 1. Three channels are red, green and blue.
struct Picture {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  std::vector<float> values = {};
};

/// Brightness, contrast and saturation are multiplied by a factor within that much of 1. Hue turns by up to that much
/// of a circle.
struct ColourJitter {
  double brightness = 0;
  double contrast = 0;
  double saturation = 0;
  double hue = 0;

  bool is_on() const { return brightness > 0 || contrast > 0 || saturation > 0 || hue > 0; }
};

/// Makes the four changes in a random order.
void jitter_colours(Picture& picture, const ColourJitter& jitter, const Random& random);

/// Rotates anticlockwise about the centre, with bilinear sampling. The corners that come into view are black.
void rotate_picture(Picture& picture, double degrees);

/// Fills a rectangle of 2% to 33% of the area, and an aspect of 0.3 to 3.3, with `colour`: one value, or one for each
/// channel.
void erase_rectangle(Picture& picture, std::span<const double> colour, const Random& random);

}  // namespace soybean
