#include <cctype>

#include "data/image/codec.h"

namespace soybean {
namespace {

/// PBM, PGM and PPM, as text or bytes. stb_image reads only some of them, and ignores a file's largest level.
class PnmReader {
 public:
  explicit PnmReader(ByteSpan file) : file_(file), kind_((file[1] - '1') % 3), is_text_(file[1] < '4') {
    header_.width = number();
    header_.height = number();
    most_ = kind_ == Bits ? 1 : number();
    if (most_ < 1 || most_ > 0xffff) throw BadImage("it is damaged");
    ++at_;
  }

  const ImageHeader& header() const { return header_; }
  bool fits_in(int64_t size) const { return !is_text_ && at_ + header_.height * row_bytes() <= size; }

  PixelView decode(const ImagePart& part, std::vector<uint8_t>& pixels) {
    const int64_t length = header_.width * channels();
    if (is_text_ ? header_.height * length > std::ssize(file_) : !fits_in(std::ssize(file_)))
      throw BadImage("it is truncated");
    const bool is_wide = most_ > 0xff;
    pixels.resize(std::max<size_t>(pixels.size(), header_.height * length * (is_wide ? 2 : 1)));
    for (int64_t i = 0; i < header_.height * length; ++i) {
      const int64_t value =
          std::min(is_text_ ? number(kind_ == Bits ? 1 : kMostDigits) : stored(i / length, i % length), most_);
      const int64_t level = ((kind_ == Bits ? 1 - value : value) * (is_wide ? 0xffff : 0xff) + most_ / 2) / most_;
      if (is_wide) {
        reinterpret_cast<uint16_t*>(pixels.data())[i] = static_cast<uint16_t>(level);
      } else {
        pixels[i] = static_cast<uint8_t>(level);
      }
    }
    return view_decoded(pixels, header_, channels(), is_wide, part);
  }

 private:
  enum Kind { Bits, Levels, Triples };
  static constexpr int kMostDigits = 9;

  int channels() const { return kind_ == Triples ? 3 : 1; }
  int level_bytes() const { return most_ > 0xff ? 2 : 1; }
  int64_t row_bytes() const {
    return kind_ == Bits ? divide_up(header_.width, 8) : header_.width * channels() * level_bytes();
  }

  int64_t stored(int64_t row, int64_t i) const {
    const int64_t first = at_ + row * row_bytes();
    return kind_ == Bits ? number_at(file_, first + i / 8, 1) >> (7 - i % 8) & 1
                         : number_at(file_, first + i * level_bytes(), level_bytes(), true);
  }

  /// The next in decimal, after any spaces and comments.
  int64_t number(int most_digits = kMostDigits) {
    for (bool in_comment = false;; ++at_) {
      const auto c = static_cast<int>(number_at(file_, at_, 1));
      in_comment = c == '#' || (in_comment && c != '\n' && c != '\r');
      if (!in_comment && std::isspace(c) == 0) break;
    }
    if (std::isdigit(file_[at_]) == 0) throw BadImage("it is damaged");
    int64_t value = 0;
    for (int digits = 0; digits < most_digits && at_ < std::ssize(file_) && std::isdigit(file_[at_]) != 0; ++digits)
      value = 10 * value + file_[at_++] - '0';
    return value;
  }

  ByteSpan file_;
  int kind_;
  bool is_text_;
  int64_t at_ = 2;
  ImageHeader header_;
  int64_t most_ = 1;
};

}  // namespace

const Codec kPnmCodec = {[](ByteSpan head, ByteSpan /*tail*/, int64_t size) { return PnmReader(head).fits_in(size); },
                         [](ByteSpan file) { return PnmReader(file).header(); },
                         [](ByteSpan file, const ImagePart& part, std::vector<uint8_t>& pixels) {
                           return PnmReader(file).decode(part, pixels);
                         }};

}  // namespace soybean
