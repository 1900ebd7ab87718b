#pragma once

#include <string>
#include <vector>

#include "data/image/codec.h"

namespace soybean {

inline constexpr int64_t kMaxImageFileBytes = int64_t{2} << 30U;

/// An image file in memory, recognised by its content. Throws BadImage.
class EncodedImage {
 public:
  /// Reads the header, and holds it against the limit. `file` must outlive it.
  explicit EncodedImage(ByteSpan file);

  const ImageHeader& header() const { return header_; }
  const Codec& codec() const { return codec_; }
  /// The result lasts until this thread's next call.
  PixelView decode(const ImagePart& part) const;

 private:
  ByteSpan file_;
  const Codec& codec_;
  ImageHeader header_;
};

/// The bytes of a file, which last until this thread's next call. Throws BadImage.
ByteSpan read_image_file(const std::string& path);

bool has_image_extension(const std::string& path);
/// Whether a file is meant as an image: by its extension, or else by its first bytes.
bool is_meant_as_image(const std::string& path);

/// Throws BadImage unless the file is a whole image. Unless `thorough`, one whose two ends are right is not decoded.
void check_image_file(const std::string& path, bool thorough);

/// The formats that this build reads.
std::vector<std::string> image_formats();

}  // namespace soybean
