#include "data/image/codec.h"

namespace soybean {

int exif_orientation(ByteSpan exif) {
  constexpr int64_t kOrientationTag = 0x0112;
  constexpr int64_t kEntryBytes = 12;
  constexpr int64_t kLongType = 4;
  if (has_text(exif, 0, {"Exif\0\0", 6})) exif = exif.subspan(6);
  const bool big = has_text(exif, 0, "MM");
  if (!big && !has_text(exif, 0, "II")) return 1;
  try {
    const int64_t directory = number_at(exif, 4, 4, big);
    for (int64_t i = 0, count = number_at(exif, directory, 2, big); i < count; ++i) {
      const int64_t entry = directory + 2 + i * kEntryBytes;
      if (number_at(exif, entry, 2, big) != kOrientationTag) continue;
      const int64_t value = number_at(exif, entry + 8, number_at(exif, entry + 2, 2, big) == kLongType ? 4 : 2, big);
      return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
    }
  } catch (const BadImage&) {
    // Viewers show such a picture as it is stored.
    return 1;
  }
  return 1;
}

}  // namespace soybean
