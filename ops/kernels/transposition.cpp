#include "ops/kernels/transposition.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "engine/core/parallel.h"
#include "ops/kernels/loops.h"

namespace soybean {
namespace {

constexpr int64_t kSquareSide = 16;

template <typename T>
void copy_square(const T* from, int64_t from_stride, int64_t from_rows, T* to, int64_t to_stride, int64_t to_rows) {
  if (from_rows < kSquareSide || to_rows < kSquareSide) {
    for (int64_t i = 0; i < to_rows; ++i) {
      for (int64_t j = 0; j < from_rows; ++j) to[i * to_stride + j] = from[j * from_stride + i];
    }
    return;
  }
  // Rows that are a power of two apart would drive each other out of the first cache.
  std::array<std::array<T, kSquareSide>, kSquareSide> square;  // NOLINT(*-member-init)
  for (int64_t j = 0; j < kSquareSide; ++j) std::memcpy(square[j].data(), from + j * from_stride, sizeof square[j]);
  for (int64_t i = 0; i < kSquareSide; ++i) {
    for (int64_t j = 0; j < kSquareSide; ++j) to[i * to_stride + j] = square[j][i];
  }
}

/// x runs along the dimension `along`. Threads share bands of a square's side of y's columns.
template <typename T>
void transpose_in_squares(const Shape& sizes, const Shape& strides, size_t along, const T* x, T* y) {
  const size_t inner = sizes.size() - 1;
  Shape steps(sizes.size(), 1);
  for (size_t dim = inner; dim > 0; --dim) steps[dim - 1] = steps[dim] * sizes[dim];
  const int64_t matrices = volume(sizes) / (sizes[along] * sizes[inner]);
  const int64_t bands = divide_up(sizes[inner], kSquareSide);
  parallel_for(bands * matrices, kSquareSide * sizes[along], [&](Range some) {
    for (int64_t item = some.begin; item < some.end; ++item) {
      const int64_t column = item % bands * kSquareSide;
      const T* from = x + column * strides[inner];
      T* to = y + column;
      int64_t rest = item / bands;
      for (size_t dim = inner; dim-- > 0;) {
        if (dim == along) continue;
        from += rest % sizes[dim] * strides[dim];
        to += rest % sizes[dim] * steps[dim];
        rest /= sizes[dim];
      }
      for (int64_t row = 0; row < sizes[along]; row += kSquareSide) {
        copy_square(from + row, strides[inner], std::min(kSquareSide, sizes[inner] - column), to + row * steps[along],
                    steps[along], std::min(kSquareSide, sizes[along] - row));
      }
    }
  });
}

}  // namespace

std::unique_ptr<Kernel> cpu_transposition(const Shape& sizes, const Shape& strides, ElementType type) {
  const auto along = static_cast<size_t>(std::ranges::find(strides, 1) - strides.begin());
  if (along + 1 >= strides.size()) return nullptr;
  return make_kernel([=](const KernelArgs& args) {
    if (element_bytes(type) == sizeof(float))
      return transpose_in_squares(sizes, strides, along, args.inputs[0], args.outputs[0]);
    transpose_in_squares(sizes, strides, along, args.input<BFloat16>(0), args.output<BFloat16>(0));
  });
}

}  // namespace soybean
