#include "data/open_data.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "engine/core/error.h"

namespace soybean {

namespace {

/// Whether it has one of UTF-8's combining marks from U+0300 to U+033F, which are the common ones.
bool has_loose_accent(const std::string& name) { return name.find('\xcc') != std::string::npos; }

}  // namespace

DataParts open_data(const std::filesystem::path& path, const DataRequest& request) {
  std::error_code error;
  if (std::filesystem::is_directory(path, error)) {
    for (const auto open : {open_cifar_folder, open_idx_folder, open_image_folder}) {
      if (std::optional<DataParts> parts = open(path, request)) return std::move(*parts);
    }
    throw InputError(
        "{} has no IDX files, no CIFAR-10 batches and no sub-folders of images. For images, make one folder for each "
        "class.",
        path.string());
  }
  if (!std::filesystem::exists(path, error)) {
    throw InputError(
        "there is no data at {}; give a folder of images, IDX files or CIFAR-10 batches, a safetensors file or "
        "'synthetic'",
        path.string());
  }
  if (path.filename().string().find("-ubyte") != std::string::npos) {
    throw InputError("{} is one IDX file; give the folder that holds the images and their labels", path.string());
  }
  return {open_tensor_data(path, request.input, request.channels_last), nullptr};
}

std::unique_ptr<Dataset> match_classes(std::unique_ptr<Dataset> data, const std::vector<std::string>& own,
                                       const std::vector<std::string>& known, std::string_view owner) {
  if (own.empty() || known.empty() || own == known) return data;
  std::map<std::string_view, int64_t> places;
  for (int64_t label = 0; label < std::ssize(known); ++label) places.emplace(known[label], label);
  std::vector<int64_t> labels;
  for (const std::string& name : own) labels.push_back(places.contains(name) ? places[name] : -1);
  for (int64_t sample = 0; sample < data->size(); ++sample) {
    if (labels[data->label(sample)] >= 0) continue;
    const std::string& name = own[data->label(sample)];
    throw InputError("{} has the class '{}', which is not a class of {}; {}{}", data->source(), name, owner,
                     suggest(name, known),
                     has_loose_accent(name) != std::ranges::any_of(known, has_loose_accent)
                         ? ". Names that look the same may differ: macOS stores an accent apart from its letter"
                         : "");
  }
  std::vector<int64_t> samples(data->size());
  std::iota(samples.begin(), samples.end(), 0);
  return make_subset(std::move(data), std::move(samples), std::move(labels));
}

void hold_out(DataParts& parts, double fraction) {
  const std::shared_ptr<const Dataset> all = std::move(parts.train);
  std::map<int64_t, std::vector<int64_t>> by_label;
  for (const int64_t sample : Random(0).fork("held out").permutation(all->size()))
    by_label[all->label(sample)].push_back(sample);
  std::vector<int64_t> kept;
  std::vector<int64_t> held;
  for (const auto& [label, samples] : by_label) {
    // Rounding the running total keeps the whole fraction right, however small the classes. Each keeps a sample.
    const int64_t due =
        std::llround(fraction * static_cast<double>(kept.size() + held.size() + samples.size())) - std::ssize(held);
    const auto cut = samples.begin() + std::clamp<int64_t>(due, 0, std::ssize(samples) - 1);
    held.insert(held.end(), samples.begin(), cut);
    kept.insert(kept.end(), cut, samples.end());
  }
  if (held.empty())
    throw InputError("--val-fraction {} holds out none of the {} samples of {}; raise it", fraction, all->size(),
                     all->source());
  std::sort(kept.begin(), kept.end());
  std::sort(held.begin(), held.end());
  parts.train = make_subset(all, std::move(kept));
  parts.held_out = make_subset(all, std::move(held));
}

}  // namespace soybean
