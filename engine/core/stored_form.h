#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#include "engine/core/element_type.h"

namespace soybean {

/// What the 4-bit code of an NF4 weight stands for, as a share of its block's scale (Dettmers et al., 2023).
SOYBEAN_PORTABLE constexpr std::array<float, 16> nf4_levels() {
  return {-1.0F,      -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
          0.0795803F, 0.1609302F,  0.2461123F,   0.33791524F, 0.44070983F,  0.562617F,    0.72295684F,   1.0F};
}

/// How the elements of a frozen matrix lie in memory, row after row: as a floating type, or as NF4.
///
/// NF4 is held as int32 *words*, in blocks. A block's first word is its float32 scale, and each of the others has the
/// codes of 8 elements, the first in its lowest bits. A row has a whole number of blocks, so a matrix [k, c] is a
/// tensor [k, c / block, words], which splits and travels as any other does.
struct StoredForm {
  /// Int32 for NF4.
  ElementType type = ElementType::Float32;
  /// For NF4, the logarithm to base 2 of the elements in a block, which are at most 64.
  int block_bits = 0;

  static StoredForm nf4(int64_t block) {
    StoredForm form{ElementType::Int32};
    while (form.block() < block) ++form.block_bits;
    return form;
  }

  SOYBEAN_PORTABLE bool is_nf4() const { return type == ElementType::Int32; }
  SOYBEAN_PORTABLE int64_t block() const { return int64_t{1} << block_bits; }
  SOYBEAN_PORTABLE int64_t block_words() const { return 1 + (block() + 7) / 8; }

  /// The bytes before an element, or before its block.
  SOYBEAN_PORTABLE int64_t bytes_before(int64_t element) const {
    return is_nf4() ? (element >> block_bits) * block_words() * 4 : element * element_bytes(type);
  }

  SOYBEAN_PORTABLE float value(const void* first, int64_t element) const {
    if (type == ElementType::Float32) return static_cast<const float*>(first)[element];
    if (type == ElementType::BFloat16) return static_cast<float>(static_cast<const BFloat16*>(first)[element]);
    if (type == ElementType::Float16) return static_cast<float>(static_cast<const Float16*>(first)[element]);
    const uint32_t* words = static_cast<const uint32_t*>(first) + (element >> block_bits) * block_words();
    const auto place = static_cast<uint32_t>(element & (block() - 1));
    return scale_of(words) * level(words[1 + place / 8] >> (place % 8 * 4));
  }

  SOYBEAN_PORTABLE static float scale_of(const uint32_t* block) {
    float scale = 0;
    memcpy(&scale, block, sizeof scale);
    return scale;
  }

  /// That of the lowest 4 bits. It chooses by halves, since a GPU would keep an indexed table in slow memory.
  SOYBEAN_PORTABLE static float level(uint32_t code) {
    constexpr std::array<float, 16> kLevels = nf4_levels();
    const auto pair = [=](float low, float high) { return (code & 1U) != 0 ? high : low; };
    const auto four = [=](float low, float high) { return (code & 2U) != 0 ? high : low; };
    const float first = four(pair(kLevels[0], kLevels[1]), pair(kLevels[2], kLevels[3]));
    const float second = four(pair(kLevels[4], kLevels[5]), pair(kLevels[6], kLevels[7]));
    const float third = four(pair(kLevels[8], kLevels[9]), pair(kLevels[10], kLevels[11]));
    const float last = four(pair(kLevels[12], kLevels[13]), pair(kLevels[14], kLevels[15]));
    return (code & 8U) != 0 ? ((code & 4U) != 0 ? last : third) : (code & 4U) != 0 ? second : first;
  }
};

}  // namespace soybean
