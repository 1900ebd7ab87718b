#include <algorithm>
#include <cmath>

#include "data/formats/array_data.h"
#include "data/formats/formats.h"
#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {

namespace {

class NamedArrays final : public Dataset {
 public:
  NamedArrays(std::string source, StoredArrays arrays, Answers answers)
      : source_(std::move(source)), arrays_(std::move(arrays)), answers_(std::move(answers)) {}

  int64_t size() const override { return std::ssize(answers_.labels); }
  std::string source() const override { return source_; }
  int64_t label(int64_t sample) const override { return answers_.labels[sample]; }
  std::span<const float> target(int64_t sample) const override { return answers_.target(sample); }
  std::string mark(int64_t sample) const override { return arrays_.begin()->second.bytes_of(sample); }

  void read_field(int64_t sample, const std::string& name, std::span<float> values) const override {
    const auto found = arrays_.find(name);
    found != arrays_.end() ? found->second.read(sample * std::ssize(values), values)
                           : Dataset::read_field(sample, name, values);
  }

 private:
  std::string source_;
  StoredArrays arrays_;
  Answers answers_;
};

void check_field(const StoredArray& array, const Field& field, const StoredArray& first) {
  if (array.shape.empty() || array.shape[0] < 1 || array.sample_shape() != field.shape)
    throw InputError("{} has shape {}, but the model takes samples of shape {} there", array.source,
                     to_string(array.shape), to_string(field.shape));
  if (array.shape[0] != first.shape[0])
    throw InputError("{} has {}, and {} has {}", array.source, plural(array.shape[0], "sample"), first.source,
                     first.shape[0]);
  // Whole numbers pass through float32.
  const int64_t limit = field.limit > 0 ? field.limit : 1 << 24;
  const int64_t least = field.limit > 0 ? 0 : -limit;
  for (int64_t i = 0, count = field.is_whole ? volume(array.shape) : 0; i < count; ++i) {
    const long double value = array.at(i);
    if (value >= least && value < limit && value == std::floor(value)) continue;
    throw InputError("{}: row {} has {}, which must be a whole number from {} to {}", array.source,
                     i / volume(field.shape), static_cast<double>(value), least, limit - 1);
  }
}

}  // namespace

DataParts open_named_arrays(const std::filesystem::path& path, const DataRequest& request) {
  const StoredArrays all = read_arrays(path);
  const auto find = [&](const std::string& name, const char* other = nullptr) -> const StoredArray& {
    if (all.contains(name) || (other != nullptr && all.contains(other)))
      return all.at(all.contains(name) ? name : other);
    std::vector<std::string> names;
    for (const auto& [own, array] : all) names.push_back(own);
    throw InputError("{} has no tensor '{}'; the data needs one for each of the model's inputs, and y. It has {}.",
                     path.string(), name, names.empty() ? "none" : join_some(names));
  };
  StoredArrays arrays;
  const char* lone_name = request.fields.size() == 1 ? "x" : nullptr;
  const StoredArray& first = find(request.fields.front().name, lone_name);
  for (const Field& field : request.fields) check_field(arrays[field.name] = find(field.name, lone_name), field, first);
  Answers answers = request.answers == DataRequest::Answers::None
                        ? Answers{std::vector<int64_t>(first.shape[0])}
                        : read_answers(find("y", kLabelsField), first, request);
  return {std::make_unique<NamedArrays>(path, std::move(arrays), std::move(answers)), nullptr};
}

}  // namespace soybean
