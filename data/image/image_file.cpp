#include "data/image/image_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "engine/core/file.h"
#include "engine/core/file_kind.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

#ifdef SOYBEAN_WITH_JPEG
constexpr const Codec* kJpegIfBuilt = &kJpegCodec;
#else
constexpr const Codec* kJpegIfBuilt = nullptr;
#endif
#ifdef SOYBEAN_WITH_PNG
constexpr const Codec* kPngIfBuilt = &kPngCodec;
#else
constexpr const Codec* kPngIfBuilt = nullptr;
#endif
#ifdef SOYBEAN_WITH_WEBP
constexpr const Codec* kWebpIfBuilt = &kWebpCodec;
#else
constexpr const Codec* kWebpIfBuilt = nullptr;
#endif

#ifdef SOYBEAN_WITH_TIFF
constexpr const Codec* kTiffIfBuilt = &kTiffCodec;
#else
constexpr const Codec* kTiffIfBuilt = nullptr;
#endif
#ifdef SOYBEAN_WITH_GIF
constexpr const Codec* kGifIfBuilt = &kGifCodec;
#else
constexpr const Codec* kGifIfBuilt = nullptr;
#endif

struct ImageFormat {
  const char* name;
  bool (*matches)(ByteSpan head);
  /// Null in a build without `package`.
  const Codec* codec;
  const char* package;
};

bool is_bmp(ByteSpan head) {
  constexpr std::array<int64_t, 7> kInfoSizes = {12, 40, 52, 56, 64, 108, 124};
  return has_text(head, 0, "BM") && head.size() >= 18 && std::ranges::count(kInfoSizes, number_at(head, 14, 4)) > 0;
}

/// In either byte order, and as BigTIFF.
bool is_tiff(ByteSpan head) {
  return std::ranges::any_of(std::array{"II*\0", "MM\0*", "II+\0", "MM\0+"}, [&](const char* start) {
    return has_text(head, 0, {start, 4});
  });
}

bool is_pnm(ByteSpan head) {
  if (head.size() < 4 || head[0] != 'P' || head[1] < '1' || head[1] > '6' || std::isspace(head[2]) == 0) return false;
  return std::isdigit(head[3]) != 0 || std::isspace(head[3]) != 0 || head[3] == '#';
}

/// Most start as a TIFF does, whose first page is only a thumbnail.
constexpr std::string_view kCameraExtensions = ".dng .cr2 .nef .arw";

constexpr std::array kImageFormats = {
    ImageFormat{"JPEG", [](ByteSpan head) { return has_text(head, 0, "\xff\xd8\xff"); }, kJpegIfBuilt, "libjpeg-dev"},
    ImageFormat{"PNG", [](ByteSpan head) { return has_text(head, 0, "\x89PNG\r\n\x1a\n"); }, kPngIfBuilt, "libpng-dev"},
    ImageFormat{"WebP", [](ByteSpan head) { return has_text(head, 0, "RIFF") && has_text(head, 8, "WEBP"); },
                kWebpIfBuilt, "libwebp-dev"},
    ImageFormat{"BMP", is_bmp, &kBmpCodec, ""},
    ImageFormat{"TIFF", is_tiff, kTiffIfBuilt, "libtiff-dev"},
    ImageFormat{"GIF", [](ByteSpan head) { return has_text(head, 0, "GIF87a") || has_text(head, 0, "GIF89a"); },
                kGifIfBuilt, "libgif-dev"},
    ImageFormat{"PNM", is_pnm, &kPnmCodec, ""}};

const Codec& find_codec(ByteSpan file) {
  if (file.empty()) throw BadImage("it is empty");
  for (const ImageFormat& format : kImageFormats) {
    if (!format.matches(file)) continue;
    if (format.codec != nullptr) return *format.codec;
    throw InputError("this build cannot read {} files; install {} and build again", format.name, format.package);
  }
  const std::optional<FileKind> kind =
      kind_of_content({reinterpret_cast<const char*>(file.data()), std::min<size_t>(file.size(), 512)});
  throw BadImage("it is not a JPEG, PNG, WebP, BMP, TIFF, GIF or PNM image{}", kind ? ", but " + kind->noun : "");
}

class OpenFile {
 public:
  explicit OpenFile(const std::string& path) : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_ < 0) throw BadImage("it cannot be read ({})", last_system_error());
  }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() { close(descriptor_); }

  int64_t size() const {
    struct stat status = {};
    if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) throw BadImage("it is not a plain file");
    if (status.st_size > kMaxImageFileBytes)
      throw BadImage("it is larger than the limit of {}", format_bytes(kMaxImageFileBytes));
    return status.st_size;
  }

  /// As much of `target` as there is from `offset` on.
  ByteSpan read(std::span<uint8_t> target, int64_t offset = 0) const {
    size_t have = 0;
    while (have < target.size()) {
      const ssize_t got =
          pread(descriptor_, target.data() + have, target.size() - have, offset + static_cast<int64_t>(have));
      if (got == 0) break;
      if (got < 0 && errno != EINTR) throw BadImage("it cannot be read ({})", last_system_error());
      have += std::max<ssize_t>(got, 0);
    }
    return target.first(have);
  }

 private:
  int descriptor_;
};

bool ends_look_right(const std::string& path) {
  const OpenFile file(path);
  const int64_t size = file.size();
  // Room for the header after a camera's thumbnail.
  thread_local std::vector<uint8_t> head(size_t{80} << 10U);
  std::array<uint8_t, 16> tail{};
  try {
    const ByteSpan start = file.read(head);
    return find_codec(start).looks_whole != nullptr &&
           EncodedImage(start).codec().looks_whole(
               start, file.read(tail, std::max<int64_t>(size - std::ssize(tail), 0)), size);
  } catch (const BadImage&) {
    return false;
  }
}

}  // namespace

EncodedImage::EncodedImage(ByteSpan file) : file_(file), codec_(find_codec(file)), header_(codec_.header(file)) {
  if (header_.height < 1 || header_.width < 1) throw BadImage("it has no pixels");
  if (header_.height > kMaxImagePixels / header_.width) {
    throw BadImage("it has {} x {} pixels, and the limit is {}", header_.width, header_.height,
                   format_count(kMaxImagePixels));
  }
}

PixelView EncodedImage::decode(const ImagePart& part) const {
  thread_local std::vector<uint8_t> pixels;
  return codec_.decode(file_, part, pixels);
}

ByteSpan read_image_file(const std::string& path) {
  thread_local std::vector<uint8_t> bytes;
  const OpenFile file(path);
  const auto size = static_cast<size_t>(file.size());
  bytes.resize(std::max(bytes.size(), size));
  return file.read({bytes.data(), size});
}

bool has_image_extension(const std::string& path) {
  // With formats that we do not read, so that nobody's photos are left out without a word.
  return has_extension(path, ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm .pbm .pnm") ||
         has_extension(path, ".heic .heif .avif .jxl .jp2") || has_extension(path, kCameraExtensions);
}

bool is_meant_as_image(const std::string& path) {
  if (has_image_extension(path)) return true;
  try {
    std::array<uint8_t, 32> buffer{};
    const OpenFile file(path);
    file.size();
    const ByteSpan head = file.read(buffer);
    return std::ranges::any_of(kImageFormats, [&](const ImageFormat& format) { return format.matches(head); });
  } catch (const BadImage&) {
    return false;
  }
}

void check_image_file(const std::string& path, bool thorough) {
  if (has_extension(path, kCameraExtensions)) throw BadImage("it is a camera's raw file");
  if (!thorough && ends_look_right(path)) return;
  const EncodedImage image(read_image_file(path));
  const int shrink = image.codec().most_shrink;
  image.decode(
      {{0, divide_up(image.header().height, shrink)}, {0, divide_up(image.header().width, shrink)}, shrink, true});
}

std::vector<std::string> image_formats() {
  std::vector<std::string> names;
  for (const ImageFormat& format : kImageFormats) {
    if (format.codec != nullptr) names.emplace_back(format.name);
  }
  return names;
}

}  // namespace soybean
