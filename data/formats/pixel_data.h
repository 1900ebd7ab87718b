#pragma once

#include <memory>
#include <string>
#include <vector>

#include "data/open_data.h"

namespace soybean {

/// Images of one size, held in memory.
struct PixelArrays {
  /// Where the images and the labels came from, for messages.
  std::string image_source;
  std::string label_source;
  int64_t height = 0;
  int64_t width = 0;
  int channels = 1;
  /// [n, h, w, c]
  std::vector<uint8_t> pixels;
  Answers answers;
};

/// A model that takes vectors gets the pixels as they are, in the order (c, h, w). Throws InputError if the model's
/// input does not suit the images.
std::unique_ptr<Dataset> make_pixel_data(PixelArrays arrays, const DataRequest& request);

/// Throws InputError unless the model takes images of one or three channels.
void require_colour_input(const std::string& source, const Shape& input);

}  // namespace soybean
