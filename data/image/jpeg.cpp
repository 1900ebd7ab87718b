#include <array>
#include <csetjmp>
#include <cstdio>

// libjpeg's headers need <cstdio>, and each other, first.
#include <jpeglib.h>
//
#include <jerror.h>

#include "data/image/codec.h"

namespace soybean {
namespace {

/// Encoders write about ten. Each is a pass over the whole image, so a small file of thousands could take hours.
constexpr int kMaxScans = 500;

class JpegReader {
 public:
  explicit JpegReader(ByteSpan file) {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = fail;
    // Like other readers, we put up with stray bytes and the like, but not with pixels made up for a missing end.
    errors_.emit_message = [](j_common_ptr info, int level) {
      const bool ends_early =
          static_cast<JpegReader*>(info->client_data)->strict_ && info->err->msg_code == JWRN_HIT_MARKER;
      if (level < 0 && (ends_early || info->err->msg_code == JWRN_JPEG_EOF)) fail(info);
    };
    progress_.progress_monitor = [](j_common_ptr info) {
      if (reinterpret_cast<j_decompress_ptr>(info)->input_scan_number > kMaxScans) fail(info);
    };
    guarded([&] {
      jpeg_create_decompress(&info_);
      info_.progress = &progress_;
      jpeg_mem_src(&info_, file.data(), file.size());
      jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xffff);
      jpeg_read_header(&info_, TRUE);
    });
  }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&info_); }

  ImageHeader header() const {
    for (jpeg_saved_marker_ptr marker = info_.marker_list; marker != nullptr; marker = marker->next) {
      const ByteSpan data(marker->data, marker->data_length);
      if (has_text(data, 0, "Exif")) return {info_.image_height, info_.image_width, exif_orientation(data)};
    }
    return {info_.image_height, info_.image_width};
  }

  // Rows above the part are only entropy-decoded, as are the columns beside it. Rows below it are not read at all.
  PixelView decode(const ImagePart& part, std::vector<uint8_t>& pixels) {
    strict_ = part.strict;
    const int stored = info_.num_components;
    info_.out_color_space = stored == 1 ? JCS_GRAYSCALE : stored == 4 ? JCS_CMYK : JCS_RGB;
    info_.scale_denom = part.shrink;
    guarded([&] { jpeg_start_decompress(&info_); });
    // Colour is interpolated from its neighbours, so the outermost columns of a crop differ from the whole image's.
    const Range columns = intersect({part.columns.begin - 4, part.columns.end + 4}, {0, info_.output_width});
    auto left = static_cast<JDIMENSION>(columns.begin);
    auto width = static_cast<JDIMENSION>(columns.size());
    guarded([&] { jpeg_crop_scanline(&info_, &left, &width); });
    const int64_t stride = int64_t{width} * info_.output_components;
    pixels.resize(std::max<size_t>(pixels.size(), part.rows.size() * stride));
    guarded([&] {
      if (part.rows.begin > 0) jpeg_skip_scanlines(&info_, part.rows.begin);
      for (int64_t row = 0; row < part.rows.size(); ++row) {
        JSAMPROW line = &pixels[row * stride];
        jpeg_read_scanlines(&info_, &line, 1);
        if (stored == 4) inks_to_rgb(line, width);
      }
      if (strict_) jpeg_finish_decompress(&info_);
    });
    const int channels = stored == 1 ? 1 : 3;
    return {&pixels[(part.columns.begin - left) * channels], stride, channels};
  }

 private:
  /// JPEG files store inks inverted, as Photoshop does.
  static void inks_to_rgb(uint8_t* line, int64_t width) {
    for (int64_t x = 0; x < width; ++x) {
      const int light = line[4 * x + 3];
      for (int c = 0; c < 3; ++c) line[3 * x + c] = static_cast<uint8_t>((line[4 * x + c] * light + 127) / 255);
    }
  }

  [[noreturn]] static void fail(j_common_ptr info) {
    std::longjmp(static_cast<JpegReader*>(info->client_data)->jump_, 1);
  }

  /// `calls` must hold nothing that has a destructor.
  template <typename Calls>
  void guarded(const Calls& calls) {
    if (setjmp(jump_) == 0) return calls();
    std::array<char, JMSG_LENGTH_MAX> text{};
    errors_.format_message(reinterpret_cast<j_common_ptr>(&info_), text.data());
    const bool endless = info_.input_scan_number > kMaxScans;
    // The constructor may be the one that throws. Destroying twice is harmless.
    jpeg_destroy_decompress(&info_);
    if (endless) throw BadImage("it has over {} scans", kMaxScans);
    throw errors_.msg_code == JWRN_JPEG_EOF || errors_.msg_code == JWRN_HIT_MARKER
        ? BadImage("it is truncated")
        : BadImage("it is damaged ({})", text.data());
  }

  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf jump_{};
  bool strict_ = false;
};

}  // namespace

const Codec kJpegCodec = {
    [](ByteSpan /*head*/, ByteSpan tail, int64_t /*size*/) { return has_text(tail, tail.size() - 2, "\xff\xd9"); },
    [](ByteSpan file) { return JpegReader(file).header(); },
    [](ByteSpan file, const ImagePart& part, std::vector<uint8_t>& pixels) {
      return JpegReader(file).decode(part, pixels);
    },
    8};

}  // namespace soybean
