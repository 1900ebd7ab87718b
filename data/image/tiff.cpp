#include <dlfcn.h>
#include <tiffio.h>
#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <memory>

#include "data/image/codec.h"

// libtiff is opened at the first TIFF file. A wheel holds all that we link, and libtiff often links libjbig, which is
// under the GPL.
#define SOYBEAN_TIFF(function)                                                                 \
  [] {                                                                                         \
    static const auto found = reinterpret_cast<decltype(&(function))>(tiff_symbol(#function)); \
    return found;                                                                              \
  }()

namespace soybean {
namespace {

void* tiff_symbol(const char* name) {
  void* library = dlopen(SOYBEAN_TIFF_FILE, RTLD_LAZY | RTLD_LOCAL);
  void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
  if (symbol != nullptr) return symbol;
  // Not a BadImage, since the file is not at fault and must not be skipped.
  throw InputError(
      "TIFF images need libtiff 4.5 or later, which cannot be opened: {}. Install it, as with `apt install libtiff6`, "
      "or add the folder of {} to LD_LIBRARY_PATH.",
      dlerror(), SOYBEAN_TIFF_FILE);
}

/// The first page of a file.
class TiffReader {
 public:
  explicit TiffReader(ByteSpan file) : file_(file) {
    const std::unique_ptr<TIFFOpenOptions, void (*)(TIFFOpenOptions*)> options(SOYBEAN_TIFF(TIFFOpenOptionsAlloc)(),
                                                                               SOYBEAN_TIFF(TIFFOpenOptionsFree));
    SOYBEAN_TIFF(TIFFOpenOptionsSetMaxSingleMemAlloc)(options.get(), 8 * kMaxImagePixels);
    SOYBEAN_TIFF(TIFFOpenOptionsSetErrorHandlerExtR)(options.get(), keep_error, this);
    const auto ignore = [](TIFF*, void*, const char*, const char*, va_list) { return 1; };
    SOYBEAN_TIFF(TIFFOpenOptionsSetWarningHandlerExtR)(options.get(), ignore, nullptr);
    tiff_.reset(SOYBEAN_TIFF(TIFFClientOpenExt)(
        "TIFF", "rm", this, take, [](thandle_t, void*, tmsize_t) { return tmsize_t{0}; }, seek,
        [](thandle_t) { return 0; },
        [](thandle_t self) { return toff_t{static_cast<TiffReader*>(self)->file_.size()}; }, nullptr, nullptr,
        options.get()));
    if (!tiff_) fail();
  }
  TiffReader(const TiffReader&) = delete;
  TiffReader& operator=(const TiffReader&) = delete;
  ~TiffReader() = default;

  ImageHeader header() const {
    return {field<uint32_t>(TIFFTAG_IMAGELENGTH), field<uint32_t>(TIFFTAG_IMAGEWIDTH),
            std::clamp<int>(field<uint16_t>(TIFFTAG_ORIENTATION), 1, 8)};
  }

  PixelView decode(const ImagePart& part, std::vector<uint8_t>& pixels) {
    const ImageHeader size = header();
    const int channels = field<uint16_t>(TIFFTAG_SAMPLESPERPIXEL);
    const auto colours = field<uint16_t>(TIFFTAG_PHOTOMETRIC);
    const bool is_grey = colours == PHOTOMETRIC_MINISBLACK || colours == PHOTOMETRIC_MINISWHITE;
    const auto format = field<uint16_t>(TIFFTAG_SAMPLEFORMAT);
    if (format != SAMPLEFORMAT_UINT && format != SAMPLEFORMAT_VOID)
      throw BadImage("it is a TIFF of signed or floating-point numbers; save such data as .npy or .npz");
    if (channels > (is_grey ? 2 : 4))
      throw BadImage("it is a TIFF of {} channels; save such data as .npy or .npz", channels);

    if (field<uint16_t>(TIFFTAG_BITSPERSAMPLE) == 16 &&
        (colours == PHOTOMETRIC_MINISBLACK || (colours == PHOTOMETRIC_RGB && channels >= 3)) &&
        (channels == 1 || field<uint16_t>(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_CONTIG)) {
      read_as_stored(size, 2 * int64_t{channels}, pixels);
      return view_decoded(pixels, size, channels, true, part);
    }
    // Told these, libtiff leaves the rows in their order, and does not multiply the colours by alpha.
    SOYBEAN_TIFF(TIFFSetField)(tiff_.get(), TIFFTAG_ORIENTATION, ORIENTATION_TOPLEFT);
    if (const uint16_t alpha = EXTRASAMPLE_ASSOCALPHA;
        channels == (is_grey ? 2 : 4) && colours != PHOTOMETRIC_SEPARATED)
      SOYBEAN_TIFF(TIFFSetField)(tiff_.get(), TIFFTAG_EXTRASAMPLES, 1, &alpha);
    pixels.resize(std::max<size_t>(pixels.size(), 4 * size.height * size.width));
    if (SOYBEAN_TIFF(TIFFReadRGBAImageOriented)(tiff_.get(), size.width, size.height,
                                                reinterpret_cast<uint32_t*>(pixels.data()), ORIENTATION_TOPLEFT,
                                                1) == 0)
      fail();
    return view_decoded(pixels, size, 4, false, part);
  }

 private:
  template <typename T>
  T field(uint32_t tag) const {
    T value = 0;
    SOYBEAN_TIFF(TIFFGetFieldDefaulted)(tiff_.get(), tag, &value);
    return value;
  }

  /// libtiff's own conversion keeps only 8 bits. A strip is a tile as wide as the image.
  void read_as_stored(const ImageHeader& size, int64_t pixel_bytes, std::vector<uint8_t>& pixels) {
    const bool is_tiled = SOYBEAN_TIFF(TIFFIsTiled)(tiff_.get()) != 0;
    const int64_t height = is_tiled ? field<uint32_t>(TIFFTAG_TILELENGTH)
                                    : std::min<int64_t>(field<uint32_t>(TIFFTAG_ROWSPERSTRIP), size.height);
    const int64_t width = is_tiled ? field<uint32_t>(TIFFTAG_TILEWIDTH) : size.width;
    if (height < 1 || width < 1 || height > kMaxImagePixels / width) throw BadImage("it is damaged");
    std::vector<uint8_t> tile(height * width * pixel_bytes);
    pixels.resize(std::max<size_t>(pixels.size(), size.height * size.width * pixel_bytes));
    const auto read = is_tiled ? SOYBEAN_TIFF(TIFFReadEncodedTile) : SOYBEAN_TIFF(TIFFReadEncodedStrip);
    uint32_t number = 0;
    for (int64_t top = 0; top < size.height; top += height) {
      for (int64_t left = 0; left < size.width; left += width) {
        if (read(tiff_.get(), number++, tile.data(), std::ssize(tile)) < 0) fail();
        for (int64_t row = 0; row < std::min(height, size.height - top); ++row)
          std::copy_n(&tile[row * width * pixel_bytes], std::min(width, size.width - left) * pixel_bytes,
                      &pixels[((top + row) * size.width + left) * pixel_bytes]);
      }
    }
  }

  static tmsize_t take(thandle_t self, void* target, tmsize_t count) {
    TiffReader& reader = *static_cast<TiffReader*>(self);
    const ByteSpan rest = reader.file_.subspan(std::min<toff_t>(reader.place_, reader.file_.size()));
    count = std::min<tmsize_t>(count, std::ssize(rest));
    std::copy_n(rest.begin(), count, static_cast<uint8_t*>(target));
    reader.place_ += count;
    return count;
  }

  static toff_t seek(thandle_t self, toff_t offset, int from) {
    TiffReader& reader = *static_cast<TiffReader*>(self);
    return reader.place_ = offset + (from == SEEK_SET ? 0 : from == SEEK_CUR ? reader.place_ : reader.file_.size());
  }

  static int keep_error(TIFF* /*tiff*/, void* self, const char* /*module*/, const char* format, va_list arguments) {
    auto& message = static_cast<TiffReader*>(self)->message_;
    std::vsnprintf(message.data(), message.size(), format, arguments);
    return 1;
  }

  [[noreturn]] void fail() const {
    throw BadImage("it is truncated, damaged or of a kind that libtiff cannot read ({})", message_.data());
  }

  ByteSpan file_;
  toff_t place_ = 0;
  std::array<char, 128> message_{};
  std::unique_ptr<TIFF, void (*)(TIFF*)> tiff_{nullptr, SOYBEAN_TIFF(TIFFClose)};
};

}  // namespace

const Codec kTiffCodec = {nullptr, [](ByteSpan file) { return TiffReader(file).header(); },
                          [](ByteSpan file, const ImagePart& part, std::vector<uint8_t>& pixels) {
                            return TiffReader(file).decode(part, pixels);
                          }};

}  // namespace soybean
