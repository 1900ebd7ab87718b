#include <gif_lib.h>
#include <algorithm>
#include <array>
#include <memory>

#include "data/image/codec.h"

namespace soybean {
namespace {

ImageHeader gif_header(ByteSpan file) { return {number_at(file, 8, 2), number_at(file, 6, 2)}; }

/// The first frame of a file. giflib's DGifSlurp would decode them all.
class GifReader {
 public:
  explicit GifReader(ByteSpan file) : header_(gif_header(file)), rest_(file), gif_(DGifOpen(this, take, nullptr)) {}
  GifReader(const GifReader&) = delete;
  GifReader& operator=(const GifReader&) = delete;
  ~GifReader() { DGifCloseFile(gif_, nullptr); }

  PixelView decode(const ImagePart& part, std::vector<uint8_t>& pixels) {
    require(gif_ != nullptr);
    find_frame();
    const GifImageDesc& frame = gif_->Image;
    const ColorMapObject* palette = frame.ColorMap != nullptr ? frame.ColorMap : gif_->SColorMap;
    require(palette != nullptr && frame.Width > 0 && frame.Left + frame.Width <= header_.width &&
            frame.Top + frame.Height <= header_.height);
    pixels.assign(4 * header_.height * header_.width, 0);
    std::vector<GifPixelType> line(frame.Width);
    // An interlaced frame has its rows in four passes, each with a first row and a step.
    using Passes = std::vector<std::array<int, 2>>;
    for (const auto& [first, step] : frame.Interlace ? Passes{{0, 8}, {4, 8}, {2, 4}, {1, 2}} : Passes{{0, 1}}) {
      for (int row = first; row < frame.Height; row += step) {
        require(DGifGetLine(gif_, line.data(), frame.Width) == GIF_OK);
        uint8_t* pixel = &pixels[4 * ((frame.Top + row) * header_.width + frame.Left)];
        for (const GifPixelType index : line) {
          const GifColorType colour = index < palette->ColorCount ? palette->Colors[index] : GifColorType();
          const std::array<uint8_t, 4> levels = {colour.Red, colour.Green, colour.Blue,
                                                 static_cast<uint8_t>(index == control_.TransparentColor ? 0 : 255)};
          pixel = std::copy(levels.begin(), levels.end(), pixel);
        }
      }
    }
    return view_decoded(pixels, header_, 4, false, part);
  }

 private:
  void find_frame() {
    GifRecordType record = UNDEFINED_RECORD_TYPE;
    while (DGifGetRecordType(gif_, &record) == GIF_OK && record == EXTENSION_RECORD_TYPE) {
      int code = 0;
      GifByteType* block = nullptr;
      require(DGifGetExtension(gif_, &code, &block) == GIF_OK);
      if (code == GRAPHICS_EXT_FUNC_CODE && block != nullptr) DGifExtensionToGCB(block[0], block + 1, &control_);
      while (block != nullptr) require(DGifGetExtensionNext(gif_, &block) == GIF_OK);
    }
    require(record == IMAGE_DESC_RECORD_TYPE && DGifGetImageDesc(gif_) == GIF_OK);
  }

  void require(bool holds) const {
    if (!holds) throw BadImage("it is {}", rest_.empty() ? "truncated" : "damaged");
  }

  static int take(GifFileType* gif, GifByteType* target, int count) {
    ByteSpan& rest = static_cast<GifReader*>(gif->UserData)->rest_;
    count = static_cast<int>(std::min<int64_t>(count, std::ssize(rest)));
    std::copy_n(rest.begin(), count, target);
    rest = rest.subspan(count);
    return count;
  }

  ImageHeader header_;
  ByteSpan rest_;
  GraphicsControlBlock control_{0, false, 0, NO_TRANSPARENT_COLOR};
  GifFileType* gif_;
};

}  // namespace

const Codec kGifCodec = {[](ByteSpan /*head*/, ByteSpan tail, int64_t /*size*/) {
                           return has_text(tail, tail.size() - 2, {"\0;", 2});
                         },
                         gif_header,
                         [](ByteSpan file, const ImagePart& part, std::vector<uint8_t>& pixels) {
                           return GifReader(file).decode(part, pixels);
                         }};

}  // namespace soybean
