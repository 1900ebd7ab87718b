#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "engine/core/box.h"
#include "engine/core/error.h"

namespace soybean {

using ByteSpan = std::span<const uint8_t>;

inline constexpr int64_t kMaxImagePixels = int64_t{1} << 28;

/// A file that is no image that we can read: one that --skip-bad-images passes over.
class BadImage : public InputError {
 public:
  using InputError::InputError;
};

struct ImageHeader {
  /// As the pixels are stored.
  int64_t height = 0;
  int64_t width = 0;
  /// EXIF's, from 1 (upright) to 8.
  int orientation = 1;
};

/// The part of a stored image that is wanted, counted in pixels of the image shrunk `shrink` times.
struct ImagePart {
  Range rows;
  Range columns;
  int shrink = 1;
  /// Whether to refuse pixels that a decoder makes up, as viewers do, for data that ends early. The part is then all.
  bool strict = false;
};

/// Borrowed pixels, grey or RGB, starting at the corner of a part.
struct PixelView {
  const uint8_t* corner = nullptr;
  /// In levels.
  int64_t row_stride = 0;
  int channels = 1;
  /// Whether levels have 16 bits, in the host's byte order, and not 8.
  bool is_wide = false;
  /// Why the picture may not be what its owner expects, to follow the file's name; or null.
  const char* doubt = nullptr;

  /// Of `part`, where `pixels` is the whole image.
  static PixelView of(const uint8_t* pixels, int64_t width, int channels, const ImagePart& part) {
    return {pixels + (part.rows.begin * width + part.columns.begin) * channels, width * channels, channels};
  }
};

/// The view of a whole decoded image of one to four `channels`. It takes any alpha out of `pixels`.
PixelView view_decoded(std::vector<uint8_t>& pixels, const ImageHeader& header, int channels, bool is_wide,
                       const ImagePart& part);

/// One file format. Its functions throw BadImage, and any number of threads may call them.
struct Codec {
  /// From the first and last few bytes, and the size. False, or no function, means only that the file must be decoded
  /// to tell.
  bool (*looks_whole)(ByteSpan head, ByteSpan tail, int64_t size);
  /// Works on the start of a file too, if the header is in it.
  ImageHeader (*header)(ByteSpan file);
  /// Decodes at least `part` into `pixels`, without alpha. The header must be within the limits.
  PixelView (*decode)(ByteSpan file, const ImagePart& part, std::vector<uint8_t>& pixels);
  /// The largest power of two that `decode` can shrink by.
  int most_shrink = 1;
};

// The first five exist only in a build with their library.
extern const Codec kJpegCodec;
extern const Codec kPngCodec;
extern const Codec kWebpCodec;
extern const Codec kTiffCodec;
extern const Codec kGifCodec;
extern const Codec kBmpCodec;
extern const Codec kPnmCodec;

inline bool has_text(ByteSpan bytes, size_t at, std::string_view text) {
  return at <= bytes.size() &&
         std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size()).substr(at).starts_with(text);
}

/// The unsigned number in `size` bytes, up to four. Throws BadImage past the end.
inline int64_t number_at(ByteSpan bytes, int64_t at, int size, bool big_endian = false) {
  if (at + size > std::ssize(bytes)) throw BadImage("it is truncated");
  int64_t value = 0;
  for (int i = 0; i < size; ++i) value = value * 256 + bytes[at + (big_endian ? i : size - 1 - i)];
  return value;
}

/// From a block of EXIF data, with or without its "Exif" prefix; 1 if it has none or is damaged.
int exif_orientation(ByteSpan exif);

}  // namespace soybean
