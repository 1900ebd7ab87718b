#pragma once

#include "engine/device/cuda/launch.h"
#include "ops/kernels/exponential.h"

namespace soybean {

/// One chunk of positions in some *lanes*, which are the heads of all samples. The rows of its matrices are [lanes,
/// positions], and those past the last position are zero.
struct ScanChunk {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;

  /// The tables that have a number for each row. With g the sum of the decays from the chunk's start, `FromStart` is
  /// exp(g), and `ToEnd` what is left of a position at the chunk's end. Both are 0 across the start of a segment.
  enum Table : uint8_t {
    Ones,
    Sums,
    Segment,
    FromStart,
    ToEnd,
    Beta,
    BetaFromStart,
    SumGradient,
    BetaGradient,
    kTables
  };

  float* tables = nullptr;
  int64_t rows = 0;
  int64_t size = 0;
  int64_t start = 0;
  int64_t length = 0;
  int64_t heads = 0;
  int64_t first_lane = 0;

  SOYBEAN_PORTABLE float* table(Table which) const { return tables + which * rows; }
  SOYBEAN_PORTABLE int64_t count() const { return length - start < size ? length - start : size; }
  /// In a tensor [n, t, heads].
  SOYBEAN_PORTABLE int64_t place(int64_t lane, int64_t i) const {
    lane += first_lane;
    return (lane / heads * length + start + i) * heads + lane % heads;
  }
};

/// An operand [n, t, (heads, width)] -> the chunk's rows; or the other way, if it `Leaves`.
template <bool Leaves>
struct ChunkCopy : ScanChunk {
  int64_t width = 0;
  int64_t first = 0;
  bool exists = false;

  SOYBEAN_PORTABLE void begin_row(uint32_t row) {
    exists = row % size < count();
    first = place(row / size, exists ? row % size : 0) * width;
  }

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    if constexpr (Leaves) {
      if (exists) at.operands.outputs[0][first + at.column] = at.element(0, at.offset);
    } else {
      const float value = at.element(0, first + at.column);
      at.store(0, {exists ? value : 0});
    }
  }
};

/// decay, beta, segments -> the tables. The last two may be null. There is a row for each lane, and one column.
struct ChunkTables : ScanChunk {
  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const Operands& t = at.operands;
    const int64_t first = at.row * size;
    float sum = 0;
    float segment = 0;
    for (int64_t i = 0; i < size; ++i) {
      const bool exists = i < count();
      const int64_t own = place(at.row, i);
      const int32_t* segments = t.input<int32_t>(2);
      if (exists && segments != nullptr && start + i > 0 && segments[own / heads] != segments[own / heads - 1])
        ++segment;
      sum += exists ? t.inputs[0][own] : 0;
      const float beta = exists && t.inputs[1] != nullptr ? t.inputs[1][own] : 0;
      const float left = segment == 0 ? exponential(sum) : 0;
      table(Ones)[first + i] = 1;
      table(Sums)[first + i] = sum;
      table(Segment)[first + i] = segment;
      table(FromStart)[first + i] = left;
      table(Beta)[first + i] = beta;
      table(BetaFromStart)[first + i] = beta * left;
    }
    for (int64_t row = first; row < first + size; ++row)
      table(ToEnd)[row] = table(Segment)[row] == segment ? exponential(sum - table(Sums)[row]) : 0;
  }
};

/// A matrix of the chunk's positions -> the same, times `weight` and a table, and times what is left of each column's
/// position at the row's. That is nothing unless the column is at least `least` before it.
struct ChunkDecayed : ScanChunk {
  int32_t least = 0;
  Table factors = Ones;
  float weight = 1;
  int64_t first = 0;
  int32_t last = 0;
  float factor = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row) {
    first = row / size * size;
    last = static_cast<int32_t>(row - first) - least;
    factor = weight * table(factors)[row];
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    const int64_t other = first + at.column;
    const float value = at.element(0, at.offset) * factor * exponential(table(Sums)[at.row] - table(Sums)[other]);
    const bool is_other = table(Segment)[other] != table(Segment)[at.row];
    return At::all(is_other || static_cast<int32_t>(at.column) > last ? 0 : value);
  }
};

/// A -> the inverse of 1 + beta * A, where A is below its diagonal. There is a row for each lane.
struct ChunkInverse : ScanChunk {
  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const float* below = at.operands.inputs[0] + at.row * size * size;
    float* column = at.operands.outputs[0] + at.row * size * size + at.column;
    for (int64_t i = 0; i < size; ++i) {
      float sum = 0;
      for (int64_t j = at.column; j < i; ++j) sum += below[i * size + j] * column[j * size];
      column[i * size] = i == at.column ? 1 : -table(Beta)[at.row * size + i] * sum;
    }
  }
};

/// a, b -> their sum, each times a weight and a number for its row. With a second weight of 0, b must be a.
struct RowMix {
  static constexpr bool kFloat32 = true;
  std::array<const float*, 2> tables = {};
  std::array<float, 2> weights = {};
  std::array<float, 2> factors = {};

  SOYBEAN_PORTABLE void begin_row(uint32_t row) {
    factors = {weights[0] * tables[0][row], weights[1] * tables[1][row]};
  }

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    return each([&](float a, float b) { return factors[0] * a + factors[1] * b; }, at.load(0), at.load(1));
  }
};

/// States -> the same, times the last number of each lane in a table. The rows are lanes, `steps` apart in each.
struct StateCopy {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;
  const float* table = nullptr;
  int64_t size = 0;
  std::array<int64_t, 2> steps = {};
  float factor = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row) { factor = table[(row + 1) * size - 1]; }

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    at.operands.outputs[0][at.row * steps[1] + at.column] = factor * at.element(0, at.row * steps[0] + at.column);
  }
};

/// a, b -> each row's a · b, times `weight`. It `adds` that to the output, or replaces it. The rows of b are `step`
/// apart.
struct RowDots {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;
  using Sum = float;
  int64_t step = 0;
  float weight = 1;
  bool adds = false;

  template <typename At>
  SOYBEAN_PORTABLE float operator()(const At& at) const {
    return at.element(0, at.offset) * at.element(1, at.row * step + at.column);
  }

  template <typename At>
  SOYBEAN_PORTABLE void finish(const At& at, float sum) const {
    float& result = at.operands.outputs[0][at.row];
    result = (adds ? result : 0) + weight * sum;
  }
};

/// For each lane, what the sum of all its decays gets through the state -> ddecay, and dbeta or null. It is laid out as
/// ChunkTables is.
struct ChunkGradients : ScanChunk {
  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const Operands& t = at.operands;
    float sum = t.inputs[0][at.row];
    for (int64_t i = count() - 1; i >= 0; --i) {
      sum += table(SumGradient)[at.row * size + i];
      t.outputs[0][place(at.row, i)] = sum;
      if (t.outputs[1] != nullptr) t.outputs[1][place(at.row, i)] = table(BetaGradient)[at.row * size + i];
    }
  }
};

SOYBEAN_ELEMENTWISE(ChunkCopy<false>);
SOYBEAN_ELEMENTWISE(ChunkCopy<true>);
SOYBEAN_ELEMENTWISE(ChunkTables);
SOYBEAN_ELEMENTWISE(ChunkDecayed);
SOYBEAN_ELEMENTWISE(ChunkInverse);
SOYBEAN_ELEMENTWISE(RowMix);
SOYBEAN_ELEMENTWISE(StateCopy);
SOYBEAN_ROW_REDUCTION(RowDots);
SOYBEAN_ELEMENTWISE(ChunkGradients);

}  // namespace soybean
