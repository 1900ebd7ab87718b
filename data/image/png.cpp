#include <png.h>

#include <array>
#include <csetjmp>
#include <cstring>

#include "data/image/codec.h"

namespace soybean {
namespace {

ImageHeader png_header(ByteSpan file) {
  if (!has_text(file, 12, "IHDR")) throw BadImage("it is truncated or damaged");
  ImageHeader header{number_at(file, 20, 4, true), number_at(file, 16, 4, true)};
  // Each chunk is a length, a name, its data and a checksum. The orientation may come after the pixels.
  for (int64_t at = 8; at + 12 <= std::ssize(file);) {
    const int64_t length = std::min(number_at(file, at, 4, true), std::ssize(file) - at - 12);
    if (has_text(file, at + 4, "eXIf")) header.orientation = exif_orientation(file.subspan(at + 8, length));
    at += length + 12;
  }
  return header;
}

class PngReader {
 public:
  explicit PngReader(ByteSpan file)
      : rest_(file),
        png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail, [](png_structp, png_const_charp) {})),
        info_(png_create_info_struct(png_)) {
    if (info_ == nullptr) throw std::bad_alloc();
  }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  PixelView decode(const ImagePart& part, std::vector<uint8_t>& pixels) {
    if (setjmp(png_jmpbuf(png_)) != 0)
      throw truncated_ ? BadImage("it is truncated") : BadImage("it is damaged ({})", message_.data());
    png_set_read_fn(png_, this, take);
    // Profiles, gamma and text are ignored, as they are by Pillow, so they need not be unpacked.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_read_info(png_, info_);
    png_set_expand(png_);
    png_set_swap(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    const size_t stride = png_get_rowbytes(png_, info_);
    const size_t height = png_get_image_height(png_, info_);
    pixels.resize(std::max(pixels.size(), height * stride));
    for (size_t row = 0; row < passes * height; ++row) png_read_row(png_, &pixels[row % height * stride], nullptr);
    return view_decoded(pixels, {static_cast<int64_t>(height), png_get_image_width(png_, info_)},
                        png_get_channels(png_, info_), png_get_bit_depth(png_, info_) == 16, part);
  }

 private:
  static void take(png_structp png, png_bytep target, size_t count) {
    PngReader& reader = *static_cast<PngReader*>(png_get_io_ptr(png));
    reader.truncated_ = count > reader.rest_.size();
    if (reader.truncated_) png_error(png, "");
    std::memcpy(target, reader.rest_.data(), count);
    reader.rest_ = reader.rest_.subspan(count);
  }

  [[noreturn]] static void fail(png_structp png, png_const_charp text) {
    auto& message = static_cast<PngReader*>(png_get_error_ptr(png))->message_;
    std::string_view(text).copy(message.data(), message.size() - 1);
    png_longjmp(png, 1);
  }

  ByteSpan rest_;
  bool truncated_ = false;
  std::array<char, 128> message_{};
  png_structp png_;
  png_infop info_;
};

}  // namespace

const Codec kPngCodec = {
    [](ByteSpan /*head*/, ByteSpan tail, int64_t /*size*/) { return has_text(tail, tail.size() - 8, "IEND"); },
    png_header,
    [](ByteSpan file, const ImagePart& part, std::vector<uint8_t>& pixels) {
      return PngReader(file).decode(part, pixels);
    }};

}  // namespace soybean
