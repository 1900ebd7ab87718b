#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace soybean {

/// A tensor's extents in logical order: NCHW for images, as in PyTorch. A scalar has none.
using Shape = std::vector<int64_t>;

/// The most dimensions that a tensor may have.
inline constexpr int kMaxDims = 6;

/// The most elements one tensor may have. It keeps every count of bytes far from overflowing.
inline constexpr int64_t kMaxElements = int64_t{1} << 44;

/// Of a float32, the type of every operand that a signature does not mark.
inline constexpr int64_t kElementBytes = sizeof(float);

/// The number of elements. Throws InputError past kMaxElements.
int64_t volume(const Shape& shape);

std::string to_string(const Shape& shape);  ///< [3, 224, 224]

/// How a tile's dimensions follow each other in memory.
enum class StorageOrder : uint8_t {
  RowMajor,
  ChannelsLast,  ///< The same, but for dimension 1, which is the innermost.
};

/// That of an operand that a signature does not mark: channels-last for rank 4, filters too, and otherwise row-major.
constexpr StorageOrder unmarked_order(int rank) {
  return rank == 4 ? StorageOrder::ChannelsLast : StorageOrder::RowMajor;
}

/// The logical dimension at `position` in memory, from the outermost.
constexpr int stored_dim(StorageOrder order, int rank, int position) {
  if (order == StorageOrder::RowMajor || position == 0) return position;
  return position == rank - 1 ? 1 : position + 1;
}
/// The same for an operand that is not marked.
constexpr int stored_dim(int rank, int position) { return stored_dim(unmarked_order(rank), rank, position); }

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return divide_up(a, multiple) * multiple; }

}  // namespace soybean
