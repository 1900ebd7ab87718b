#include "data/formats/image_finder.h"

#include <algorithm>
#include <functional>

#include "data/formats/image_list.h"
#include "data/image/image_file.h"
#include "engine/core/text.h"

namespace soybean {

std::optional<std::string> ImageFinder::find(std::string name, DataSplit split) {
  if (name.empty()) return std::nullopt;
  std::error_code ignored;
  if (is_regular_file(folder_ / name, ignored) && is_meant_as_image(folder_ / name)) return folder_ / name;
  std::ranges::replace(name, '\\', '/');
  const std::filesystem::path wanted = std::filesystem::path(composed(name)).lexically_normal();

  if (!by_stem_) {
    const std::filesystem::path root = folder_.empty() ? "." : folder_;
    ImageList images;
    images.add_folder(root, 0);
    by_stem_.emplace();
    for (int64_t i = 0; i < images.size(); ++i) {
      const std::filesystem::path path = std::filesystem::path(images.path(i)).lexically_relative(root);
      by_stem_->emplace(composed(path.stem().string()), path);
    }
  }
  const bool is_whole = has_image_extension(wanted);
  const std::string ending = "/" + wanted.string();
  std::vector<std::filesystem::path> found;
  for (auto [entry, end] = by_stem_->equal_range(is_whole ? wanted.stem() : wanted.filename()); entry != end; ++entry) {
    const std::filesystem::path& path = entry->second;
    const std::string own = "/" + composed((is_whole ? path : path.parent_path() / path.stem()).string());
    // The table may have been written from a folder further up, or on another machine.
    const bool fits = own.ends_with(ending) || ending.ends_with(own);
    // Test images are often numbered as the training ones are.
    const bool is_other = split == DataSplit::Train && split_named(path.parent_path().string()) == DataSplit::Test &&
                          !wanted.has_parent_path();
    if (fits && !is_other) found.push_back(path);
  }
  const auto in_split = [&](const std::filesystem::path& path) {
    return split_named(path.parent_path().string()) == std::max(split, DataSplit::Train);
  };
  if (std::ranges::any_of(found, in_split)) std::erase_if(found, std::not_fn(in_split));
  if (found.size() > 1)
    throw InputError("'{}' may be {} or {}; write its folder and extension too", name, found[0].string(),
                     found[1].string());
  return found.empty() ? std::nullopt : std::optional<std::string>(folder_ / found.front());
}

}  // namespace soybean
