#include <cstring>

#include "data/open_data.h"
#include "data/safetensors.h"
#include "engine/core/error.h"

namespace soybean {
namespace {

class TensorData final : public Dataset {
 public:
  TensorData(const std::filesystem::path& path, const Shape& input, bool channels_last)
      : file_(path), x_(entry("x", "F32")), y_(entry("y", "I64")), input_(input) {
    const Shape sample(x_.shape.begin() + (x_.shape.empty() ? 0 : 1), x_.shape.end());
    const bool image = input.size() == 3;
    channels_last_ = image && ((channels_last && sample == Shape{input[1], input[2], input[0]}) ||
                               (input[0] == 1 && sample == Shape{input[1], input[2]}));
    if (sample != input && !channels_last_) {
      throw InputError("{}: x has shape {}, but the model takes samples of shape {}", source(), to_string(x_.shape),
                       to_string(input));
    }
    if (y_.shape != Shape{x_.shape[0]}) {
      throw InputError("{}: y has shape {}, but x of shape {} needs one label per sample", source(),
                       to_string(y_.shape), to_string(x_.shape));
    }
    if (size() == 0) throw InputError("{} has no samples", source());
    // As an image of one pixel, a vector needs no case of its own.
    input_.resize(3, 1);
  }

  int64_t size() const override { return x_.shape[0]; }
  std::string source() const override { return file_.path(); }
  std::string mark(int64_t sample) const override {
    const int64_t bytes = volume(input_) * kElementBytes;
    return {reinterpret_cast<const char*>(x_.data) + sample * bytes, static_cast<size_t>(bytes)};
  }

  int64_t label(int64_t sample) const override {
    int64_t value = 0;
    std::memcpy(&value, y_.data + sample * sizeof value, sizeof value);
    return value;
  }

  void read(int64_t sample, const Box& box, const std::optional<Random>& /*augmentation*/, float* tile) const override {
    const Range rows = box.rank() == 4 ? box[2] : Range{0, 1};
    const Range columns = box.rank() == 4 ? box[3] : Range{0, 1};
    for (int64_t h = rows.begin; h < rows.end; ++h) {
      for (int64_t w = columns.begin; w < columns.end; ++w) {
        for (int64_t c = box[1].begin; c < box[1].end; ++c) {
          const int64_t at = channels_last_ ? ((sample * input_[1] + h) * input_[2] + w) * input_[0] + c
                                            : ((sample * input_[0] + c) * input_[1] + h) * input_[2] + w;
          std::memcpy(tile++, x_.data + at * kElementBytes, kElementBytes);
        }
      }
    }
  }

 private:
  SafetensorsFile::Entry entry(const std::string& name, const std::string& dtype) const {
    const auto found = file_.entries().find(name);
    if (found == file_.entries().end()) {
      throw InputError("{} has no tensor '{}'; data needs x (F32, the samples) and y (I64, their labels)", source(),
                       name);
    }
    if (found->second.dtype != dtype) {
      throw InputError("{}: {} has type {}; save it as {}", source(), name, found->second.dtype, dtype);
    }
    return found->second;
  }

  SafetensorsFile file_;
  SafetensorsFile::Entry x_;
  SafetensorsFile::Entry y_;
  Shape input_;
  bool channels_last_ = false;
};

}  // namespace

std::unique_ptr<Dataset> open_tensor_data(const std::filesystem::path& path, const Shape& input, bool channels_last) {
  return std::make_unique<TensorData>(path, input, channels_last);
}

}  // namespace soybean
