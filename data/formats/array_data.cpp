#include "data/formats/array_data.h"

#include <cmath>

#include "data/formats/pixel_data.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

class ArrayData final : public Dataset {
 public:
  ArrayData(std::string source, StoredArray x, Answers answers, const DataRequest& request, bool channels_last)
      : source_(std::move(source)),
        x_(std::move(x)),
        answers_(std::move(answers)),
        input_(request.input),
        channels_last_(channels_last) {
    // As an image of one pixel, a vector needs no case of its own.
    input_.resize(3, 1);
    for (int64_t c = 0; c < input_[0] && x_.type == "U8"; ++c)
      normalisers_.push_back(request.preprocessing.normaliser(c));
  }

  int64_t size() const override { return x_.shape[0]; }
  std::string source() const override { return source_; }
  int64_t label(int64_t sample) const override { return answers_.labels[sample]; }
  std::span<const float> target(int64_t sample) const override { return answers_.target(sample); }
  std::string mark(int64_t sample) const override { return x_.bytes_of(sample); }

  void read(int64_t sample, const Box& box, const std::optional<Random>& /*augmentation*/, float* tile) const override {
    thread_local std::vector<float> values;
    const Range rows = box.rank() == 4 ? box[2] : Range{0, 1};
    const Range columns = box.rank() == 4 ? box[3] : Range{0, 1};
    values.resize(volume(input_));
    // Only the tile's part of the outermost stored dimension is widened.
    const Range outer = channels_last_ ? rows : box[1];
    const int64_t inner = std::ssize(values) / input_[channels_last_ ? 1 : 0];
    x_.read(sample * std::ssize(values) + outer.begin * inner,
            std::span(values).subspan(outer.begin * inner, outer.size() * inner));
    for (int64_t h = rows.begin; h < rows.end; ++h) {
      for (int64_t w = columns.begin; w < columns.end; ++w) {
        for (int64_t c = box[1].begin; c < box[1].end; ++c) {
          const float value =
              values[channels_last_ ? (h * input_[2] + w) * input_[0] + c : (c * input_[1] + h) * input_[2] + w];
          *tile++ = normalisers_.empty() ? value : normalisers_[c][0] * value + normalisers_[c][1];
        }
      }
    }
  }

 private:
  std::string source_;
  StoredArray x_;
  Answers answers_;
  Shape input_;
  bool channels_last_;
  /// Only for bytes.
  std::vector<std::array<float, 2>> normalisers_;
};

Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

Answers read_target_array(const StoredArray& y, const DataRequest& request) {
  // --classes auto may yet change the size of a vector.
  if (request.output.size() > 1 ? without_ones(y.sample_shape()) != without_ones(request.output)
                                : without_ones(y.sample_shape()).size() > 1)
    throw InputError("{} has shape {}, but the model gives {} for each sample", y.source, to_string(y.shape),
                     to_string(request.output));
  Answers answers{std::vector<int64_t>(y.shape[0]), std::vector<float>(volume(y.shape))};
  y.read(0, answers.targets);
  const bool are_chances = request.answers == DataRequest::Answers::Chances;
  const auto bad = std::ranges::find_if_not(
      answers.targets, [&](float value) { return are_chances ? value >= 0 && value <= 1 : std::isfinite(value); });
  if (bad == answers.targets.end()) return answers;
  throw InputError("{}: sample {} has the target {}, which must be {}", y.source,
                   (bad - answers.targets.begin()) / volume(y.sample_shape()), *bad,
                   are_chances ? "from 0 to 1 under bce" : "finite");
}

/// One number for each sample, or a row of zeros with one 1.
int64_t label_in(const StoredArray& y, int64_t sample, int64_t width) {
  if (width == 1) {
    const long double label = y.at(sample);
    if (label == std::floor(label) && label >= INT64_MIN && label <= INT64_MAX) return static_cast<int64_t>(label);
    throw InputError(
        "{}: sample {} has the label {}, which is not a class's number. For a regression, set train.loss to mse or l1.",
        y.source, sample, static_cast<double>(label));
  }
  std::vector<float> row(width);
  y.read(sample * width, row);
  if (std::ranges::count(row, 0.0F) == width - 1 && std::ranges::count(row, 1.0F) == 1)
    return std::ranges::find(row, 1.0F) - row.begin();
  throw InputError(
      "{} has shape {}, but sample {} is neither one label nor one-hot. For several labels to a sample, set train.loss "
      "to bce; for a regression, to mse or l1.",
      y.source, to_string(y.shape), sample);
}

/// For bytes that are grey or RGB images of any size, with their channels first or last.
std::optional<PixelArrays> as_pixels(const StoredArray& x, const DataRequest& request) {
  Shape sample = x.sample_shape();
  const Shape& input = request.input;
  if (x.type != "U8" || (input.size() == 3 && sample.size() == 3 && input[0] != 1 && input[0] != 3 && sample == input))
    return std::nullopt;
  if (sample.size() == 1 && input.size() == 3 && input[0] == 1 && sample[0] == volume(input))
    sample = {input[1], input[2]};
  if (sample.size() == 2) sample.push_back(1);
  if (sample.size() != 3) return std::nullopt;
  const auto is_channels = [](int64_t extent) { return extent == 1 || extent == 3; };
  const bool is_last = is_channels(sample[2]) && (x.shape.size() < 4 || sample != input || request.channels_last);
  if (!is_last && !is_channels(sample[0])) return std::nullopt;
  if (!is_last) sample = {sample[1], sample[2], sample[0]};

  PixelArrays arrays{
      x.source, "", sample[0], sample[1], static_cast<int>(sample[2]), std::vector<uint8_t>(volume(x.shape)), {}};
  const auto* levels = reinterpret_cast<const uint8_t*>(x.data.get());
  const int64_t area = sample[0] * sample[1];
  if (is_last) std::copy_n(levels, arrays.pixels.size(), arrays.pixels.begin());
  for (int64_t plane = 0; plane < x.shape[0] * sample[2] && !is_last; ++plane) {
    uint8_t* first = &arrays.pixels[plane / sample[2] * area * sample[2] + plane % sample[2]];
    for (int64_t i = 0; i < area; ++i) first[i * sample[2]] = levels[plane * area + i];
  }
  return arrays;
}

}  // namespace

Answers read_answers(const StoredArray& y, const StoredArray& x, const DataRequest& request) {
  const int64_t width = volume(y.sample_shape());
  if (y.shape.empty() || y.shape[0] != x.shape[0] || width == 0)
    throw InputError("{} has shape {}, but {} of shape {} needs one label per sample", y.source, to_string(y.shape),
                     x.source, to_string(x.shape));
  const bool are_chances =
      request.answers == DataRequest::Answers::Chances && (width > 1 || (y.is_real() && volume(request.output) == 1));
  if (are_chances || request.answers == DataRequest::Answers::Numbers) return read_target_array(y, request);
  Answers answers;
  for (int64_t sample = 0; sample < y.shape[0]; ++sample) answers.labels.push_back(label_in(y, sample, width));
  return answers;
}

std::unique_ptr<Dataset> make_array_data(const StoredArray& x, const std::optional<StoredArray>& y,
                                         const DataRequest& request, const std::string& source) {
  if (x.shape.empty() || volume(x.shape) * x.element_bytes() == 0)
    throw InputError("{} has shape {}, which is empty: it has no samples", x.source, to_string(x.shape));
  Answers answers = y && request.answers != DataRequest::Answers::None ? read_answers(*y, x, request)
                                                                       : Answers{std::vector<int64_t>(x.shape[0])};
  if (std::optional<PixelArrays> pixels = as_pixels(x, request)) {
    pixels->label_source = source;
    pixels->answers = std::move(answers);
    return make_pixel_data(std::move(*pixels), request);
  }
  const Shape sample = x.sample_shape();
  const Shape& input = request.input;
  const bool channels_last =
      input.size() == 3 &&
      ((sample == Shape{input[1], input[2], input[0]} && (request.channels_last || sample != input)) ||
       (input[0] == 1 && sample == Shape{input[1], input[2]}));
  if (sample != input && !channels_last && !(sample.empty() && input == Shape{1}))
    throw InputError("{} has shape {}, but the model takes samples of shape {}", x.source, to_string(x.shape),
                     to_string(input));
  return std::make_unique<ArrayData>(source, x, std::move(answers), request, channels_last);
}

}  // namespace soybean
