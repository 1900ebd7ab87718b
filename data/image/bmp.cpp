#include <algorithm>
#include <array>

#include "data/image/codec.h"

namespace soybean {
namespace {

class BmpReader {
 public:
  explicit BmpReader(ByteSpan file)
      : file_(file), start_(number_at(file, 10, 4)), info_bytes_(number_at(file, kInfo, 4)) {
    if (info_bytes_ == kOldInfoBytes) {
      header_ = {number_at(file, 20, 2), number_at(file, 18, 2)};
      bits_ = number_at(file, 24, 2);
    } else {
      const int64_t height = static_cast<int32_t>(number_at(file, 22, 4));
      top_down_ = height < 0;
      header_ = {std::abs(height), static_cast<int32_t>(number_at(file, 18, 4))};
      bits_ = number_at(file, 28, 2);
      compression_ = number_at(file, 30, 4);
    }
    const bool indexed = bits_ == 1 || bits_ == 2 || bits_ == 4 || bits_ == 8;
    const bool known = compression_ == Plain ? indexed || bits_ == 16 || bits_ == 24 || bits_ == 32
                       : has_masks()         ? bits_ == 16 || bits_ == 32
                                     : (compression_ == Rle8 && bits_ == 8) || (compression_ == Rle4 && bits_ == 4);
    if (!known)
      throw BadImage("it is a BMP with {} bits per pixel and compression {}, which is not supported", bits_,
                     compression_);
  }

  const ImageHeader& header() const { return header_; }

  PixelView decode(const ImagePart& part, std::vector<uint8_t>& pixels) {
    const bool runs = compression_ == Rle8 || compression_ == Rle4;
    const int64_t stride = round_up(header_.width * bits_, 32) / 8;
    // Some writers leave out the last row's padding.
    const int64_t end = start_ + (header_.height - 1) * stride + divide_up(header_.width * bits_, 8);
    if (!runs && end > std::ssize(file_)) throw BadImage("it is truncated");
    bits_ <= 8 ? read_palette() : read_masks();
    pixels.assign(header_.height * header_.width * 3, 0);
    pixels_ = pixels.data();
    if (runs) decode_runs();
    for (int64_t row = 0; row < header_.height && !runs; ++row) {
      for (int64_t x = 0; x < header_.width; ++x) put(row, x, value_at(start_ + row * stride, x));
    }
    return PixelView::of(pixels_, header_.width, 3, part);
  }

 private:
  enum Compression { Plain = 0, Rle8 = 1, Rle4 = 2, Masks = 3, AlphaMasks = 6 };
  static constexpr int64_t kInfo = 14;
  static constexpr int64_t kOldInfoBytes = 12;

  bool has_masks() const { return compression_ == Masks || compression_ == AlphaMasks; }

  void read_palette() {
    const int64_t first = kInfo + info_bytes_;
    const int64_t size = info_bytes_ == kOldInfoBytes ? 3 : 4;
    for (int64_t i = 0; i < std::min(int64_t{1} << bits_, (start_ - first) / size); ++i)
      palette_[i] = number_at(file_, first + i * size, 3);
  }

  void read_masks() {
    if (bits_ == 16) masks_ = {0x7c00, 0x03e0, 0x001f};
    for (int c = 0; c < 3 && has_masks(); ++c) masks_[c] = number_at(file_, 54 + 4 * c, 4);
  }

  /// Pixel `x` of those packed from byte `first` on.
  uint32_t value_at(int64_t first, int64_t x) const {
    if (bits_ >= 8) return number_at(file_, first + x * bits_ / 8, static_cast<int>(bits_ / 8));
    return (number_at(file_, first + x * bits_ / 8, 1) >> (8 - bits_ - x * bits_ % 8)) & ((1 << bits_) - 1);
  }

  void put(int64_t row, int64_t x, uint32_t value) {
    if (row >= header_.height || x >= header_.width) return;
    uint8_t* pixel = pixels_ + ((top_down_ ? row : header_.height - 1 - row) * header_.width + x) * 3;
    const uint64_t colour = bits_ <= 8 ? palette_[value] : value;
    for (int c = 0; c < 3; ++c)
      pixel[c] = masks_[c] == 0 ? 0 : static_cast<uint8_t>((colour & masks_[c]) * 255 / masks_[c]);
  }

  /// Pairs of a count and a value. A count of zero ends a row or the image, moves on, or starts literal pixels.
  void decode_runs() {
    for (int64_t at = start_, row = 0, x = 0; row < header_.height;) {
      const int64_t count = number_at(file_, at, 1);
      const int64_t code = number_at(file_, at + 1, 1);
      at += 2;
      if (count > 0) {
        for (int64_t i = 0; i < count; ++i) put(row, x++, value_at(at - 1, i % (8 / bits_)));
      } else if (code == 0) {
        ++row;
        x = 0;
      } else if (code == 1) {
        return;
      } else if (code == 2) {
        x += number_at(file_, at++, 1);
        row += number_at(file_, at++, 1);
      } else {
        for (int64_t i = 0; i < code; ++i) put(row, x++, value_at(at, i));
        at += round_up(code * bits_, 16) / 8;
      }
    }
  }

  ByteSpan file_;
  int64_t start_;
  int64_t info_bytes_;
  ImageHeader header_;
  bool top_down_ = false;
  int64_t bits_ = 0;
  int64_t compression_ = Plain;
  std::array<uint32_t, 256> palette_{};
  /// Of red, green and blue, in a pixel or a palette's entry.
  std::array<uint32_t, 3> masks_ = {0xff0000, 0xff00, 0xff};
  uint8_t* pixels_ = nullptr;
};

}  // namespace

const Codec kBmpCodec = {[](ByteSpan head, ByteSpan /*tail*/, int64_t size) { return number_at(head, 2, 4) == size; },
                         [](ByteSpan file) { return BmpReader(file).header(); },
                         [](ByteSpan file, const ImagePart& part, std::vector<uint8_t>& pixels) {
                           return BmpReader(file).decode(part, pixels);
                         }};

}  // namespace soybean
