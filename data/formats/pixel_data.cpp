#include "data/formats/pixel_data.h"

namespace soybean {
namespace {

class PixelData final : public Dataset {
 public:
  PixelData(PixelArrays arrays, const DataRequest& request)
      : arrays_(std::move(arrays)), input_(request.input), settings_(request.preprocessing) {}

  int64_t size() const override { return std::ssize(arrays_.answers.labels); }
  std::string source() const override { return arrays_.label_source; }
  int64_t label(int64_t sample) const override { return arrays_.answers.labels[sample]; }
  std::span<const float> target(int64_t sample) const override { return arrays_.answers.target(sample); }
  bool needs_loader() const override { return input_.size() == 3; }
  std::optional<PixelScale> pixel_scale() const override { return settings_.pixel_scale(input_[0]); }
  std::string mark(int64_t sample) const override {
    const int64_t bytes = std::ssize(arrays_.pixels) / size();
    return {arrays_.pixels.begin() + sample * bytes, arrays_.pixels.begin() + (sample + 1) * bytes};
  }

  void read(int64_t sample, const Box& box, const std::optional<Random>& augmentation, float* tile) const override {
    const int64_t area = arrays_.height * arrays_.width;
    const uint8_t* pixels = &arrays_.pixels[sample * area * arrays_.channels];
    if (input_.size() == 3) {
      const auto view = [&](const ImagePart& part) {
        return PixelView::of(pixels, arrays_.width, arrays_.channels, part);
      };
      return preprocess({{arrays_.height, arrays_.width}, view}, settings_, input_, augmentation, box, tile);
    }
    for (int64_t i = box[1].begin; i < box[1].end; ++i) {
      const uint8_t level = pixels[i % area * arrays_.channels + i / area];
      *tile++ = static_cast<float>((level / 255.0 - settings_.mean[0]) / settings_.deviation[0]);
    }
  }

 private:
  PixelArrays arrays_;
  Shape input_;
  Preprocessing settings_;
};

}  // namespace

std::unique_ptr<Dataset> make_pixel_data(PixelArrays arrays, const DataRequest& request) {
  const Shape& input = request.input;
  if (input.size() == 1 && input[0] != arrays.channels * arrays.height * arrays.width) {
    throw InputError("{} has images of {} x {}{}, but the model takes samples of shape {}", arrays.image_source,
                     arrays.height, arrays.width, arrays.channels > 1 ? " x 3" : "", to_string(input));
  }
  if (input.size() == 3 && arrays.channels > 1) require_colour_input(arrays.image_source, input);
  return std::make_unique<PixelData>(std::move(arrays), request);
}

void require_colour_input(const std::string& source, const Shape& input) {
  if (input.size() == 3 && (input[0] == 1 || input[0] == 3)) return;
  throw InputError("{} has images, which need an input of [3, h, w] or [1, h, w], but the model takes {}", source,
                   to_string(input));
}

}  // namespace soybean
