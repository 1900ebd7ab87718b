#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "data/open_data.h"

namespace soybean {

/// Image files with their labels. It holds only their names, end to end.
class ImageList {
 public:
  /// Names are stored without `prefix`, which they all start with.
  explicit ImageList(std::string prefix = "") : prefix_(std::move(prefix)) {}

  int64_t size() const { return std::ssize(labels_); }
  std::string path(int64_t i) const { return prefix_ + names_.substr(starts_[i], starts_[i + 1] - starts_[i]); }
  int label(int64_t i) const { return labels_[i]; }

  /// About what was met in folders and left out: links to nothing, and files that may be samples of some other format.
  std::vector<std::string> warnings() const;

  void add(const std::string& path, int label);
  /// Adds the images in a folder and those below it, in order of name, following links.
  void add_folder(const std::filesystem::path& folder, int label);

  /// Notes a file or link that is no image.
  void leave_out(const std::filesystem::directory_entry& entry);
  /// Throws InputError for the first bad image, or under `skip_bad_images` drops all that are and returns their files.
  std::vector<std::string> check(const DataRequest& request);

 private:
  void add_below(const std::filesystem::path& folder, int label, std::vector<std::filesystem::path>& above);

  std::string prefix_;
  std::string names_;
  std::vector<int64_t> starts_ = {0};
  std::vector<int> labels_;
  std::vector<std::string> dangling_;
  std::vector<std::string> unread_;
};

/// The files and folders in a folder, in order of name, without the hidden ones and those that systems leave behind.
std::vector<std::filesystem::directory_entry> visible_entries(const std::filesystem::path& folder);

std::vector<std::filesystem::path> visible_folders(const std::filesystem::path& folder);

/// Whether it is a link to nothing, as to a disk that is not mounted.
bool is_dangling(const std::filesystem::directory_entry& entry);

/// Checks a list that is not empty, and makes it the training part. Throws InputError if no image is left.
DataParts open_images(const std::string& source, const std::shared_ptr<ImageList>& images, const DataRequest& request,
                      Answers answers = {});

/// Decodes each image when it is read. Label i of the list stands for answer i, if there are any.
std::unique_ptr<Dataset> make_image_data(std::string source, std::shared_ptr<const ImageList> images,
                                         const DataRequest& request, Answers answers = {});

}  // namespace soybean
