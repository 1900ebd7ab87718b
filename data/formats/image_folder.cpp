#include <map>

#include "data/formats/folder_layout.h"
#include "data/formats/formats.h"
#include "data/formats/image_list.h"
#include "data/formats/names.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

namespace fs = std::filesystem;

bool uses_tables(const FolderLayout& layout) {
  const auto is_flat = [](const fs::path& folder) { return FolderLayout(folder).lacks_classes(); };
  const auto is_flat_split = [&](const fs::path& folder) {
    return split_named(folder.filename().string()) != DataSplit::None && is_flat(folder);
  };
  return !layout.tables.empty() &&
         (layout.lacks_classes() || (layout.folders.size() == 1 && is_flat(layout.folders.front())) ||
          std::ranges::all_of(layout.folders, is_flat_split));
}

/// Through any folders that only wrap it.
FolderLayout unwrap(const fs::path& folder, const DataRequest& request) {
  FolderLayout layout(folder);
  for (int depth = 0; depth < 8 && !uses_tables(layout); ++depth) {
    const std::optional<fs::path> inner = layout.wrapped(request.known_classes);
    if (!inner) break;
    layout = FolderLayout(*inner);
  }
  return layout;
}

/// A folder for each class, as the training part; or nothing if they hold no images.
std::optional<DataParts> open_classes(const fs::path& root, const std::vector<fs::path>& folders,
                                      const DataRequest& request) {
  // UTF-8's byte order is that of its code points, by which Python sorts.
  const auto images = std::make_shared<ImageList>(root / "");
  for (int label = 0; label < std::ssize(folders); ++label) images->add_folder(folders[label], label);
  if (images->size() == 0) return std::nullopt;
  for (const fs::directory_entry& entry : visible_entries(root)) {
    if (is_dangling(entry)) images->leave_out(entry);
  }
  DataParts parts = open_images(root, images, request);

  std::vector<int64_t> labels(folders.size(), -1);
  for (int64_t i = 0; i < images->size(); ++i) labels[images->label(i)] = 0;
  std::map<std::string, int64_t> places;
  for (size_t i = 0; i < folders.size(); ++i) {
    if (labels[i] < 0) {
      parts.warnings.push_back(fmt::format("{} has no images, so it is not a class", folders[i].string()));
      continue;
    }
    const auto [place, is_new] = places.try_emplace(class_name(folders[i]), std::ssize(parts.classes));
    if (is_new) parts.classes.push_back(place->first);
    labels[i] = place->second;
  }
  parts.train = make_image_data(root, images, request, {std::move(labels)});
  return parts;
}

using Opener = FunctionRef<std::optional<DataParts>(const fs::path&, const DataRequest&)>;

/// The first of `candidates` that has labels, with its samples as the held-out part. One for testing may lack them.
DataParts open_held_out(const std::vector<fs::path>& candidates, const DataRequest& request, Opener open) {
  std::vector<std::string> warnings;
  DataParts parts;
  for (const fs::path& path : candidates) {
    const bool is_test = split_named(path.filename().string()) == DataSplit::Test;
    if (std::optional<DataParts> found = open(path, request)) {
      parts = std::move(*found);
      if (parts.train) parts.held_out = std::move(parts.train);
      parts.is_test = is_test;
      break;
    }
    if (!is_test)
      throw InputError(
          "{} has no sub-folders of images, and no other labels. Make one for each class, or replace it with --val or "
          "--val-fraction.",
          path.string());
    warnings.push_back(fmt::format("{} has no labels, so it is not scored", path.string()));
  }
  parts.warnings.insert(parts.warnings.end(), warnings.begin(), warnings.end());
  return parts;
}

/// `train_classes` gives the training part's without opening it, or none.
DataParts open_splits(const FolderLayout::Splits& splits, DataRequest request, Opener open,
                      FunctionRef<std::vector<std::string>()> train_classes) {
  DataParts val;
  if (request.parts == DataRequest::Parts::Scored || splits.train.empty()) {
    // Where the weights have no names, the labels are those that training would have given.
    std::vector<std::string> names = train_classes();
    request.known_classes.insert(request.known_classes.end(), names.begin(), names.end());
    val = open_held_out(splits.held_out, request, open);
    if (val.held_out) {
      for (const std::string& name : val.classes) {
        if (std::ranges::count(names, name) == 0) names.push_back(name);
      }
      val.held_out = match_classes(std::move(val.held_out), val.classes, names, "");
      val.classes = std::move(names);
      return val;
    }
    if (splits.train.empty()) throw InputError("{}", val.warnings.at(0));
  }
  std::optional<DataParts> parts = open(splits.train, request);
  if (!parts)
    throw InputError(
        "{} has no sub-folders of images, and no other labels. Make one for each class, or list the labels in a CSV "
        "file.",
        splits.train.string());
  if (request.parts == DataRequest::Parts::Both && !parts->held_out) {
    request.known_classes = parts->classes;
    val = open_held_out(splits.held_out, request, open);
    if (val.held_out)
      parts->held_out = match_classes(std::move(val.held_out), val.classes, parts->classes, splits.train.string());
    parts->is_test = val.is_test;
  }
  parts->add_notes_of(val);
  return std::move(*parts);
}

std::optional<DataParts> open_tables(const FolderLayout& layout, const DataRequest& request) {
  if (layout.tables.size() == 1) return open_label_table(layout.tables.front(), request);
  std::map<DataSplit, std::vector<fs::path>> tables;
  for (const fs::path& table : layout.tables) tables[split_named(table.filename().string())].push_back(table);
  const std::vector<fs::path>& trains = tables[tables.contains(DataSplit::Train) ? DataSplit::Train : DataSplit::None];
  if (trains.size() > 1)
    throw InputError("{} and {} may both have the labels; give one of them as --data", trains[0].string(),
                     trains[1].string());
  FolderLayout::Splits splits{trains.empty() ? "" : trains.front(), tables[DataSplit::Validation]};
  std::ranges::copy(tables[DataSplit::Test], std::back_inserter(splits.held_out));
  return open_splits(
      splits, request, [](const fs::path& table, const DataRequest& wanted) { return open_label_table(table, wanted); },
      [] { return std::vector<std::string>(); });
}

/// One split's samples, or nothing if they have no labels and need them.
std::optional<DataParts> open_part(const FolderLayout& layout, const DataRequest& request) {
  if (uses_tables(layout)) return open_tables(layout, request);
  const auto is_known = [&](const fs::path& folder) {
    return std::ranges::count(request.known_classes, class_name(folder)) > 0;
  };
  if (layout.lacks_classes() && std::ranges::none_of(layout.folders, is_known)) {
    if (request.answers != DataRequest::Answers::None) return std::nullopt;
    const auto images = std::make_shared<ImageList>();
    images->add_folder(layout.path, 0);
    return images->size() > 0 ? std::optional(open_images(layout.path, images, request)) : std::nullopt;
  }
  std::vector<std::string> warnings;
  std::optional<DataParts> parts = open_classes(layout.path, layout.class_folders(warnings), request);
  if (parts) parts->warnings.insert(parts->warnings.end(), warnings.begin(), warnings.end());
  return parts;
}

}  // namespace

std::optional<DataParts> open_image_folder(const fs::path& folder, const DataRequest& request) {
  const FolderLayout layout = unwrap(folder, request);
  std::optional<FolderLayout::Splits> splits = uses_tables(layout) ? std::nullopt : layout.splits();
  if (!splits) return open_part(layout, request);
  const auto train_classes = [&] {
    std::vector<std::string> names;
    if (splits->train.empty()) return names;
    const FolderLayout train = unwrap(splits->train, request);
    std::vector<std::string> ignored;
    for (const fs::path& path : train.lacks_classes() ? std::vector<fs::path>() : train.class_folders(ignored)) {
      if (std::ranges::count(train.folders, path) > 0 && std::ranges::count(names, class_name(path)) == 0)
        names.push_back(class_name(path));
    }
    return names;
  };
  for (fs::path& part : splits->held_out) {
    // A split's labels may be in a table beside it, as Test.csv is beside Test/.
    const auto table =
        std::ranges::find_if(layout.tables, [&](const fs::path& file) { return file.stem() == part.filename(); });
    if (table != layout.tables.end() && FolderLayout(part).lacks_classes()) part = *table;
  }
  const auto open = [](const fs::path& part, const DataRequest& wanted) {
    return is_directory(part) ? open_part(unwrap(part, wanted), wanted) : open_label_table(part, wanted);
  };
  DataParts parts = open_splits(*splits, request, open, train_classes);
  if (!splits->left_out.empty())
    parts.warnings.push_back(
        "these folders have images, but are neither the training nor the held-out part, and are left out: " +
        join_some({splits->left_out.begin(), splits->left_out.end()}));
  return parts;
}

}  // namespace soybean
