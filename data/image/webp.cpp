#include <webp/decode.h>

#include "data/image/codec.h"

namespace soybean {
namespace {

bool webp_looks_whole(ByteSpan head, ByteSpan /*tail*/, int64_t size) { return number_at(head, 4, 4) + 8 <= size; }

ImageHeader webp_header(ByteSpan file) {
  WebPBitstreamFeatures features{};
  if (WebPGetFeatures(file.data(), file.size(), &features) != VP8_STATUS_OK)
    throw BadImage("it is truncated or damaged");
  if (features.has_animation != 0) throw BadImage("it is an animation");
  ImageHeader header{features.height, features.width};
  // Each chunk is a name, a length, and its data padded to an even size.
  for (int64_t at = 12; at + 8 <= std::ssize(file);) {
    const int64_t length = std::min(number_at(file, at + 4, 4), std::ssize(file) - at - 8);
    if (has_text(file, at, "EXIF")) header.orientation = exif_orientation(file.subspan(at + 8, length));
    at += 8 + round_up(length, 2);
  }
  return header;
}

PixelView decode_webp(ByteSpan file, const ImagePart& part, std::vector<uint8_t>& pixels) {
  const ImageHeader header = webp_header(file);
  WebPBitstreamFeatures features{};
  WebPGetFeatures(file.data(), file.size(), &features);
  const int channels = features.has_alpha != 0 ? 4 : 3;
  pixels.resize(std::max<size_t>(pixels.size(), header.height * header.width * channels));
  const auto decode = channels == 4 ? WebPDecodeRGBAInto : WebPDecodeRGBInto;
  if (decode(file.data(), file.size(), pixels.data(), pixels.size(), static_cast<int>(channels * header.width)) ==
      nullptr) {
    throw BadImage("it is {}", webp_looks_whole(file, {}, std::ssize(file)) ? "damaged" : "truncated");
  }
  return view_decoded(pixels, header, channels, false, part);
}

}  // namespace

const Codec kWebpCodec = {webp_looks_whole, webp_header, decode_webp};

}  // namespace soybean
