#include "engine/runtime/weight_source.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>

#include "engine/core/box_op.h"
#include "engine/core/error.h"
#include "engine/core/parallel.h"
#include "engine/core/simd.h"
#include "engine/device/cpu/cpu_stream.h"

namespace soybean {
namespace {

constexpr int64_t kScaledRun = 64;

/// Fills a box of words, whose tensor has whole blocks along its last dimension. `read(element, codes)` gives the codes
/// of the block that starts at that element of all the values, and returns its scale.
template <typename Read>
void fill_words(const Shape& shape, const Box& box, StoredForm form, uint32_t* tile, Read read) {
  const int64_t size = form.block_words();
  SOYBEAN_ASSERT(shape.back() % size == 0 && box.order() == StorageOrder::RowMajor);
  const Range columns = box[box.rank() - 1];
  const auto fill_row = [&](int64_t row, uint32_t* to) {
    int64_t first = columns.begin;
    int64_t stride = shape.back();
    for (int dim = box.rank() - 2; dim >= 0; row /= box.size(dim), stride *= shape[dim--])
      first += (box[dim].begin + row % box.size(dim)) * stride;
    for (int64_t block = first / size; block * size < first + columns.size(); ++block) {
      std::array<uint32_t, kScaledRun> codes{};
      std::array<uint32_t, 1 + kScaledRun / 8> words{};
      words[0] = std::bit_cast<uint32_t>(read(block * form.block(), codes.data()));
      for (size_t word = 0; word < kScaledRun / 8; ++word) {
#pragma GCC unroll 8
        for (size_t i = 0; i < 8; ++i) words[1 + word] |= codes[8 * word + i] << (4 * i);
      }
      const Range own = intersect({first - block * size, first + columns.size() - block * size}, {0, size});
      to = std::copy(words.begin() + own.begin, words.begin() + own.end, to);
    }
  };
  if (box.empty()) return;
  parallel_for(box.volume() / columns.size(), 8 * columns.size(), [&](Range rows) {
    with_best_instructions([&] {
      for (int64_t row = rows.begin; row < rows.end; ++row) fill_row(row, tile + row * columns.size());
    });
  });
}

/// Sets `codes` for `count` of a run's values, and returns the run's scale, which is NaN unless all are finite.
float quantise_run(const std::array<float, kScaledRun>& run, int64_t first, int64_t count, uint32_t* codes) {
  constexpr std::array<float, 16> kLevels = nf4_levels();
  // The bits of floats that have no sign are in the order of their values, with infinity and NaN last.
  uint32_t most = 0;
  for (const float value : run) most = std::max(most, std::bit_cast<uint32_t>(value) & 0x7fffffffU);
  const float scale = most < 0x7f800000U ? std::bit_cast<float>(most) : NAN;
  const float factor = 1 / std::max(scale, 0x1p-126F);
  vectorised({0, count}, [&](int64_t i) {
    uint32_t code = 0;
#pragma GCC unroll 15
    for (size_t level = 0; level < 15; ++level)
      code += run[first + i] * factor > (kLevels[level] + kLevels[level + 1]) / 2 ? 1 : 0;
    codes[i] = code;
  });
  return scale;
}

}  // namespace

WeightSource plain_weights(ConstElementPointer elements) {
  return [=](const Shape& shape, const Box& box, ElementPointer tile) {
    const Box whole(shape, StorageOrder::RowMajor);
    BoxOp copy = BoxOp::strided(box, box, whole, whole);
    copy.target = tile;
    copy.first = elements + whole.offset_of(box);
    InlineStream().apply(copy);
    return true;
  };
}

WeightSource quantised_weights(ConstElementPointer elements, bool is_transposed, StoredForm form) {
  return [=](const Shape& shape, const Box& box, ElementPointer tile) {
    const int64_t rows = shape[0];
    const int64_t columns = volume(shape) / rows / form.block_words() * form.block();
    std::atomic<bool> is_finite = true;
    with_weight_type(elements.type, [&]<typename T>(T) {
      const T* values = elements.as<T>();
      fill_words(shape, box, form, tile.as<uint32_t>(), [&](int64_t first, uint32_t* codes) {
        const int64_t start = first / kScaledRun * kScaledRun;
        const int64_t count = std::min(kScaledRun, rows * columns - start);
        std::array<float, kScaledRun> run{};
        vectorised({0, is_transposed ? 0 : count}, [&](int64_t i) { run[i] = static_cast<float>(values[start + i]); });
        for (int64_t i = 0; i < count && is_transposed; ++i)
          run[i] = static_cast<float>(values[(start + i) % columns * rows + (start + i) / columns]);
        const float scale = quantise_run(run, first - start, form.block(), codes);
        if (std::isnan(scale)) is_finite = false;
        return scale;
      });
    });
    return is_finite.load();
  };
}

WeightSource repacked_weights(const uint8_t* codes, const float* scales, int64_t run, StoredForm form) {
  SOYBEAN_ASSERT(run % form.block() == 0);
  return [=](const Shape& shape, const Box& box, ElementPointer tile) {
    fill_words(shape, box, form, tile.as<uint32_t>(), [&](int64_t first, uint32_t* own) {
      for (int64_t i = first; i < first + form.block(); ++i)
        *own++ = i % 2 == 0 ? codes[i / 2] >> 4U : codes[i / 2] & 15U;
      return scales[first / run];
    });
    return true;
  };
}

}  // namespace soybean
