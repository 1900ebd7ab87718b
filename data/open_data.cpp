#include "data/open_data.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include <set>
#include "data/formats/formats.h"
#include "data/formats/idx_file.h"
#include "data/formats/image_list.h"
#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/file_kind.h"
#include "engine/core/text.h"

namespace soybean {

namespace {

/// Looks down through folders that hold nothing but one more, as archives and torchvision make them.
std::optional<DataParts> open_packed_folder(std::filesystem::path folder, const DataRequest& request) {
  for (int depth = 0; depth < 4; ++depth) {
    for (const auto open : {open_cifar_folder, open_idx_folder, open_array_folder}) {
      if (std::optional<DataParts> parts = open(folder, request)) return parts;
    }
    std::vector<std::filesystem::path> inner = visible_folders(folder);
    if (std::ranges::count(inner, folder / "raw") > 0) inner = {folder / "raw"};
    if (inner.size() != 1) break;
    folder = inner.front();
  }
  return std::nullopt;
}

DataParts open_folder(const std::filesystem::path& folder, const DataRequest& request) {
  if (std::optional<DataParts> parts = open_packed_folder(folder, request)) return std::move(*parts);
  if (std::optional<DataParts> parts = open_image_folder(folder, request)) return std::move(*parts);
  ImageList all;
  all.add_folder(folder, 0);
  if (all.size() > 0) {
    throw InputError(
        "{} has images, but no sub-folders of images that are classes. Make one folder for each class, or list the "
        "labels in a CSV file beside the images.",
        folder.string());
  }
  throw InputError(
      "{} has no IDX files, no CIFAR batches, no .npy files and no sub-folders of images{}. For images, make one "
      "folder for each class.",
      folder.string(), all.warnings().empty() ? "" : fmt::format(" ({})", fmt::join(all.warnings(), "; ")));
}

std::unique_ptr<Dataset> relabelled(std::unique_ptr<Dataset> data, std::vector<int64_t> labels) {
  std::vector<int64_t> samples(data->size());
  std::iota(samples.begin(), samples.end(), 0);
  return make_subset(std::move(data), std::move(samples), std::move(labels));
}

std::unique_ptr<Dataset> match_numbers(std::unique_ptr<Dataset> data, const std::vector<std::string>& known) {
  const std::vector<int64_t> numbers = numbers_in(known);
  if (numbers.empty() || !data->target(0).empty() || std::ranges::max(numbers) >= (1 << 24)) return data;
  std::vector<int64_t> labels(std::ranges::max(numbers) + 1, -1);
  for (int64_t place = 0; place < std::ssize(numbers); ++place) labels[numbers[place]] = place;
  for (int64_t sample = 0; sample < data->size(); ++sample) {
    const int64_t label = data->label(sample);
    if (label < 0 || label >= std::ssize(labels) || labels[label] < 0) return data;
  }
  return relabelled(std::move(data), std::move(labels));
}

/// Puts the targets of `data`, whose names are `own`, in the order of `known`.
std::unique_ptr<Dataset> match_targets(std::unique_ptr<Dataset> data, const std::vector<std::string>& own,
                                       const std::vector<std::string>& known, std::string_view owner) {
  std::vector<int64_t> order;
  for (const std::string& name : known) {
    if (order.emplace_back(std::ranges::find(own, name) - own.begin()) == std::ssize(own))
      throw InputError("{} has no column '{}', which is an output of {}; it has {}", data->source(), name, owner,
                       join_some(own));
  }
  return choose_targets(std::move(data), order);
}

}  // namespace

DataParts open_data(const std::filesystem::path& path, const DataRequest& request) {
  if (request.tokens) return open_tokens(path, *request.tokens);
  if (!request.fields.empty()) return open_named_arrays(path, request);
  std::error_code error;
  if (std::filesystem::is_directory(path, error)) return open_folder(path, request);
  if (!std::filesystem::exists(path, error)) {
    throw InputError(
        "there is no data at {}; give a folder of images, IDX files or CIFAR batches, a CSV of labels, a file of "
        "arrays or 'synthetic'",
        path.string());
  }
  if (is_named_as_idx(path)) return open_idx_set(path, request);
  if (!has_extension(path, ".csv .tsv .txt")) return open_array_file(path, request);
  if (std::optional<DataParts> parts = open_label_table(path, request)) return std::move(*parts);
  throw InputError("{} names images, but has no labels for them", path.string());
}

std::vector<int64_t> numbers_in(const std::vector<std::string>& names) {
  std::vector<int64_t> numbers;
  for (const std::string& name : names) {
    if (name.find_first_not_of("0123456789") != std::string::npos ||
        numbers.emplace_back(parse_integer(name).value_or(-1)) < 0)
      return {};
  }
  return std::set(numbers.begin(), numbers.end()).size() == numbers.size() ? numbers : std::vector<int64_t>();
}

std::unique_ptr<Dataset> match_classes(std::unique_ptr<Dataset> data, const std::vector<std::string>& own,
                                       const std::vector<std::string>& known, std::string_view owner) {
  if (known.empty() || own == known || data->size() == Dataset::kEndless) return data;
  if (own.empty()) return match_numbers(std::move(data), known);
  if (!data->target(0).empty()) return match_targets(std::move(data), own, known, owner);
  std::map<std::string_view, int64_t> places;
  for (int64_t label = 0; label < std::ssize(known); ++label) places.emplace(known[label], label);
  std::vector<int64_t> labels;
  for (const std::string& name : own) labels.push_back(places.contains(name) ? places[name] : -1);
  for (int64_t sample = 0; sample < data->size(); ++sample) {
    if (labels[data->label(sample)] >= 0) continue;
    const std::string& name = own[data->label(sample)];
    throw InputError("{} has the class '{}', which is not a class of {}; {}", data->source(), name, owner,
                     suggest(name, known));
  }
  return relabelled(std::move(data), std::move(labels));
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
  parts.is_test = false;
  parts.train = make_subset(all, std::move(kept));
  parts.held_out = make_subset(all, std::move(held));
}

}  // namespace soybean
