#include "data/formats/image_list.h"

#include <algorithm>
#include <atomic>
#include <fstream>
#include <future>

#include "data/formats/pixel_data.h"
#include "data/image/image_file.h"
#include "engine/core/file.h"
#include "engine/core/log.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

class ImageData final : public Dataset {
 public:
  ImageData(std::string source, std::shared_ptr<const ImageList> images, const DataRequest& request, Answers answers)
      : source_(std::move(source)),
        images_(std::move(images)),
        input_(request.input),
        settings_(request.preprocessing),
        answers_(std::move(answers)) {}

  int64_t size() const override { return images_->size(); }
  std::string source() const override { return source_; }
  int64_t label(int64_t sample) const override {
    return answers_.labels.empty() ? images_->label(sample) : answers_.labels[images_->label(sample)];
  }
  std::span<const float> target(int64_t sample) const override { return answers_.target(images_->label(sample)); }
  std::string path(int64_t sample) const override { return images_->path(sample); }
  bool needs_loader() const override { return true; }
  std::optional<PixelScale> pixel_scale() const override { return settings_.pixel_scale(input_[0]); }
  std::string mark(int64_t sample) const override {
    std::string end(64, '\0');
    std::ifstream file(images_->path(sample), std::ios::binary | std::ios::ate);
    file.seekg(std::max<int64_t>(static_cast<int64_t>(file.tellg()) - std::ssize(end), 0))
        .read(end.data(), std::ssize(end));
    return end;
  }

  void read(int64_t sample, const Box& box, const std::optional<Random>& augmentation, float* tile) const override {
    const std::string path = images_->path(sample);
    try {
      const EncodedImage image(read_image_file(path));
      const auto decode = [&](const ImagePart& part) {
        const PixelView view = image.decode(part);
        if (view.doubt != nullptr && !has_doubted_.exchange(true))
          log_warning(fmt::format("{}, and perhaps others like it, {}.", path, view.doubt));
        return view;
      };
      preprocess({image.header(), decode, image.codec().most_shrink}, settings_, input_, augmentation, box, tile);
    } catch (const BadImage& error) {
      throw InputError(
          "cannot use the image {}: {}. Replace it, or pass --skip-bad-images, with which a run that trains on it must "
          "start afresh.",
          path, error.what());
    }
  }

 private:
  std::string source_;
  std::shared_ptr<const ImageList> images_;
  Shape input_;
  Preprocessing settings_;
  Answers answers_;
  mutable std::atomic<bool> has_doubted_ = false;
};

/// Why the file is bad; empty if it is not.
std::string find_fault(const std::string& path, bool thorough) {
  try {
    check_image_file(path, thorough);
    return "";
  } catch (const BadImage& error) {
    return error.what();
  }
}

/// A flag for each image. Each rank checks its share.
std::vector<std::byte> find_bad_images(const ImageList& images, const DataRequest& request) {
  Job& job = *request.job;
  job.require_same("the data", plural(images.size(), "image file"));
  const int64_t share = divide_up(images.size(), job.size());
  std::vector<std::byte> bad(share * job.size());
  std::atomic<int64_t> next = job.rank() * share;
  const int64_t end = std::min(next + share, images.size());
  const auto check_some = [&] {
    for (int64_t i = next++; i < end; i = next++) {
      if (!find_fault(images.path(i), request.skip_bad_images).empty()) bad[i] = std::byte{1};
    }
  };
  std::vector<std::future<void>> threads;
  while (std::ssize(threads) < request.threads) threads.push_back(std::async(std::launch::async, check_some));
  for (std::future<void>& thread : threads) thread.get();
  job.all_gather(bad, "checking the images");
  return bad;
}

}  // namespace

std::vector<std::filesystem::directory_entry> visible_entries(const std::filesystem::path& folder) {
  std::vector<std::filesystem::directory_entry> entries;
  std::error_code error;
  for (auto entry = std::filesystem::directory_iterator(folder, error);
       !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
    const std::string name = entry->path().filename();
    // The last two hold thumbnails, on Synology's disks, and deleted files, on Windows.
    if (name.starts_with('.') || name == "__MACOSX" || name == "lost+found" || name == "@eaDir" ||
        name == "$RECYCLE.BIN")
      continue;
    entries.push_back(*entry);
  }
  if (error) throw InputError("cannot read the folder {}: {}", folder.string(), error.message());
  std::sort(entries.begin(), entries.end(),
            [](const auto& a, const auto& b) { return a.path().native() < b.path().native(); });
  return entries;
}

std::vector<std::filesystem::path> visible_folders(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> folders;
  for (const std::filesystem::directory_entry& entry : visible_entries(folder)) {
    if (std::error_code ignored; entry.is_directory(ignored)) folders.push_back(entry.path());
  }
  return folders;
}

bool is_dangling(const std::filesystem::directory_entry& entry) {
  std::error_code ignored;
  return entry.is_symlink(ignored) && !entry.exists(ignored);
}

void ImageList::add(const std::string& path, int label) {
  names_.append(path, prefix_.size());
  starts_.push_back(std::ssize(names_));
  labels_.push_back(label);
}

void ImageList::leave_out(const std::filesystem::directory_entry& entry) {
  if (is_dangling(entry)) return dangling_.push_back(entry.path());
  // Notes and annotations often lie among images.
  if (!has_extension(entry.path(), ".txt .md .json .jsonl .xml .xmp .csv .tsv .yaml .yml .db .ini .log .py .ipynb"))
    unread_.push_back(entry.path());
}

std::vector<std::string> ImageList::warnings() const {
  std::vector<std::string> lines;
  if (!dangling_.empty()) lines.push_back("these links lead to nothing, and are left out: " + join_some(dangling_));
  if (!unread_.empty())
    lines.push_back(fmt::format("left out {} of no image format that can be read: {}",
                                plural(std::ssize(unread_), "file"), join_some(unread_)));
  return lines;
}

void ImageList::add_folder(const std::filesystem::path& folder, int label) {
  // A link back to the whole data set would put every image into this class.
  std::vector<std::filesystem::path> above;
  if (!prefix_.empty()) above.emplace_back(prefix_);
  add_below(folder, label, above);
}

void ImageList::add_below(const std::filesystem::path& folder, int label, std::vector<std::filesystem::path>& above) {
  std::error_code ignored;
  if (std::any_of(above.begin(), above.end(), [&](const auto& outer) { return equivalent(outer, folder, ignored); }))
    return;
  above.push_back(folder);
  std::vector<std::filesystem::path> inner;
  for (const std::filesystem::directory_entry& entry : visible_entries(folder)) {
    if (entry.is_directory(ignored)) {
      inner.push_back(entry.path());
    } else if (is_meant_as_image(entry.path())) {
      add(entry.path(), label);
    } else {
      leave_out(entry);
    }
  }
  for (const std::filesystem::path& path : inner) add_below(path, label, above);
  above.pop_back();
}

std::vector<std::string> ImageList::check(const DataRequest& request) {
  const std::vector<std::byte> bad = find_bad_images(*this, request);
  std::vector<std::string> skipped;
  for (int64_t i = 0; i < size(); ++i) {
    if (bad[i] != std::byte{0}) skipped.push_back(path(i));
  }
  if (skipped.empty()) return skipped;
  if (!request.skip_bad_images) {
    const std::string fault = find_fault(skipped.front(), true);
    throw InputError(
        "cannot use the image {}: {}{}. Mend or remove it, or pass --skip-bad-images.", skipped.front(),
        fault.empty() ? "another rank cannot read it" : fault,
        skipped.size() > 1 ? fmt::format(" (the first of {} bad images)", format_count(std::ssize(skipped))) : "");
  }
  ImageList good(prefix_);
  for (int64_t i = 0; i < size(); ++i) {
    if (bad[i] == std::byte{0}) good.add(path(i), label(i));
  }
  good.dangling_ = std::move(dangling_);
  good.unread_ = std::move(unread_);
  *this = std::move(good);
  return skipped;
}

std::unique_ptr<Dataset> make_image_data(std::string source, std::shared_ptr<const ImageList> images,
                                         const DataRequest& request, Answers answers) {
  require_colour_input(source, request.input);
  return std::make_unique<ImageData>(std::move(source), std::move(images), request, std::move(answers));
}

DataParts open_images(const std::string& source, const std::shared_ptr<ImageList>& images, const DataRequest& request,
                      Answers answers) {
  DataParts parts;
  parts.skipped = images->check(request);
  if (images->size() == 0) throw InputError("all the images in {} are bad, such as {}", source, parts.skipped.front());
  parts.warnings = images->warnings();
  parts.train = make_image_data(source, images, request, std::move(answers));
  return parts;
}

}  // namespace soybean
