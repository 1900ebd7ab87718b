// A *body* is a small struct with the arithmetic of a kernel. The same one runs on the host and on GPUs, where one of
// the launchers (cuda/launch.h) calls it. Each call is for a Spot, and may not depend on what another writes.
//
// An element-wise body returns the values of its first output, or stores its outputs itself and returns nothing:
//
//     template <typename At> SOYBEAN_PORTABLE auto operator()(const At& at) const;
//
// A body for column sums returns kSums packs of terms, and is given each column's sums, at `offset` among all of those:
//
//     template <typename At> SOYBEAN_PORTABLE void finish(const At& at, std::array<double, kSums> sums) const;
//
// A body for a row reduction returns a `Sum`, which adds with + and starts as Sum(). It is given each row's:
//
//     template <typename At> SOYBEAN_PORTABLE void finish(const At& at, Sum sum) const;
//
// These members are optional:
//
//     void prepare(const PassState& pass);      element-wise: called on a copy, first
//     void begin_row(uint32_t row);             but for column sums: called on a copy before each row
//     void begin_row(uint32_t row, const Operands& operands);    the same, for what it reads once for a row
//     void once(const At& at) const;            element-wise: called once for each column
//     std::array<float, kCoefficients> coefficients(const At& at) const;    for a column, ahead of its elements
//     static constexpr bool kOneByOne = true;   spots are single elements
//     static constexpr bool kFloat32 = true;    tiles are never bfloat16
//
// nvcc reads this file and those of the bodies, and cannot read every version of fmt: keep error.h out of them.

#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>

#include "engine/graph/chain.h"
#include "engine/graph/kernel.h"

namespace soybean {

/// The values of W neighbouring elements, as float32 whatever they are stored as.
template <int W>
struct Pack {
  std::array<float, W> lanes;

  SOYBEAN_PORTABLE float& operator[](int lane) { return lanes[lane]; }
  SOYBEAN_PORTABLE float operator[](int lane) const { return lanes[lane]; }
};

/// `function(a[lane], more[lane]...)` for each lane.
template <typename Function, int W, typename... More>
SOYBEAN_PORTABLE Pack<W> each(Function function, const Pack<W>& a, const More&... more) {
  Pack<W> result;
  SOYBEAN_UNROLL
  for (int lane = 0; lane < W; ++lane) result[lane] = function(a[lane], more[lane]...);
  return result;
}

template <int W>
SOYBEAN_PORTABLE float lane_sum(const Pack<W>& pack) {
  float sum = pack[0];
  SOYBEAN_UNROLL
  for (int lane = 1; lane < W; ++lane) sum += pack[lane];
  return sum;
}

/// W elements as they lie in memory. A GPU moves 16 bytes of them in one instruction.
template <typename T, int W>
struct alignas(sizeof(T) * W < 16 ? sizeof(T) * W : 16) StoredPack {
  std::array<T, W> elements;
};

template <int W, typename T>
SOYBEAN_PORTABLE Pack<W> load_pack(const T* from) {
  if constexpr (W == 1) {
    return {static_cast<float>(*from)};
  } else {
    const StoredPack<T, W> stored = *reinterpret_cast<const StoredPack<T, W>*>(from);
    Pack<W> pack;
    SOYBEAN_UNROLL
    for (int lane = 0; lane < W; ++lane) pack[lane] = static_cast<float>(stored.elements[lane]);
    return pack;
  }
}

template <int W, typename T>
SOYBEAN_PORTABLE void store_pack(T* to, const Pack<W>& pack) {
  if constexpr (W == 1) {
    *to = T(pack[0]);
  } else {
    StoredPack<T, W> stored;
    SOYBEAN_UNROLL
    for (int lane = 0; lane < W; ++lane) stored.elements[lane] = T(pack[lane]);
    *reinterpret_cast<StoredPack<T, W>*>(to) = stored;
  }
}

/// Rows are counted in 32 bits.
inline constexpr int64_t kMostRows = INT32_MAX;

/// Divides numbers of up to kMostRows by a fixed one, with a multiplication (Granlund and Montgomery, 1994).
class Divisor {
 public:
  explicit Divisor(int64_t divisor = 1)
      : divisor_(static_cast<uint32_t>(std::clamp<int64_t>(divisor, 1, kMostRows + 1))) {
    while ((uint64_t{1} << shift_) < divisor_) ++shift_;
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - divisor_) << 32U) / divisor_ + 1);
  }

  SOYBEAN_PORTABLE uint32_t quotient(uint32_t n) const {
    return (static_cast<uint32_t>(uint64_t{n} * multiplier_ >> 32U) + n) >> shift_;
  }
  /// Leaves the quotient in `n`, and returns the remainder.
  SOYBEAN_PORTABLE uint32_t divide(uint32_t& n) const {
    const uint32_t whole = n;
    n = quotient(n);
    return whole - n * divisor_;
  }

 private:
  uint32_t divisor_;
  uint32_t multiplier_ = 0;
  uint32_t shift_ = 0;
};

/// The elements that a kernel covers, as a dense matrix.
struct Grid {
  int64_t rows = 1;
  int64_t columns = 1;

  int64_t elements() const { return rows * columns; }
};

template <typename Body>
constexpr int coefficient_count() {
  if constexpr (requires { Body::kCoefficients; }) return Body::kCoefficients;
  return 0;
}

/// Where a body is asked to work: W elements of one row. T is the type of the tile (Tile::type).
template <typename T, int W, int Coefficients = 0>
struct Spot {
  using Element = T;
  using Values = Pack<W>;
  static constexpr int kWidth = W;

  const Operands& operands;
  uint32_t row = 0;
  int64_t column = 0;
  /// The spot's offset from the grid's first element.
  int64_t offset = 0;
  std::array<Pack<W>, Coefficients> coefficients = {};

  /// An operand's elements from `at` on, which must be a multiple of W.
  SOYBEAN_PORTABLE Values load(int input, int64_t at) const { return load_pack<W>(operands.input<T>(input) + at); }
  SOYBEAN_PORTABLE Values load(int input) const { return load(input, offset); }
  SOYBEAN_PORTABLE void store(int output, const Values& pack) const {
    store_pack(operands.output<T>(output) + offset, pack);
  }
  /// As `load` and `store`, for an operand that is always float32.
  SOYBEAN_PORTABLE Values load_float(int input, int64_t at) const { return load_pack<W>(operands.inputs[input] + at); }
  SOYBEAN_PORTABLE Values load_float(int input) const { return load_float(input, offset); }
  SOYBEAN_PORTABLE void store_float(int output, const Values& pack) const {
    store_pack(operands.outputs[output] + offset, pack);
  }
  /// One element of an input, at any offset.
  SOYBEAN_PORTABLE float element(int input, int64_t at) const {
    return static_cast<float>(operands.input<T>(input)[at]);
  }

  /// `function(lane)` for each lane.
  template <typename Function>
  SOYBEAN_PORTABLE static Values by_lane(Function function) {
    Values pack;
    SOYBEAN_UNROLL
    for (int lane = 0; lane < W; ++lane) pack[lane] = function(lane);
    return pack;
  }
  SOYBEAN_PORTABLE static Values all(float value) {
    return by_lane([=](int) { return value; });
  }
};

/// Whether a body gives a value for each element, to go through a chain into the first output.
template <typename Body>
concept GivesValues =
    !std::is_void_v<decltype(std::declval<const Body&>()(std::declval<Spot<float, 1, coefficient_count<Body>()>>()))>;

template <typename Body>
SOYBEAN_PORTABLE void prepare_body(Body& body, const PassState* pass) {
  if constexpr (requires { body.prepare(*pass); }) body.prepare(*pass);
}

template <typename Body>
SOYBEAN_PORTABLE void begin_row(Body& body, uint32_t row, [[maybe_unused]] const Operands& operands) {
  if constexpr (requires { body.begin_row(row); }) body.begin_row(row);
  if constexpr (requires { body.begin_row(row, operands); }) body.begin_row(row, operands);
}

/// A copy of a body that changes itself, and a reference to any other.
template <typename Body>
using LocalBody = std::conditional_t<(requires(Body body) { body.prepare(PassState()); }) ||
                                         (requires(Body body) { body.begin_row(0U); }) ||
                                         (requires(Body body) { body.begin_row(0U, Operands()); }),
                                     Body, const Body&>;

/// Works out a body's coefficients for the columns of `at`.
template <typename Body, typename T, int W, int Count>
SOYBEAN_PORTABLE void set_coefficients(const Body& body, Spot<T, W, Count>& at) {
  if constexpr (Count > 0) {
    SOYBEAN_UNROLL
    for (int lane = 0; lane < W; ++lane) {
      const std::array<float, Count> found = body.coefficients(Spot<T, 1>{at.operands, 0, at.column + lane});
      SOYBEAN_UNROLL
      for (int i = 0; i < Count; ++i) at.coefficients[i][lane] = found[i];
    }
  }
}

template <typename At>
SOYBEAN_PORTABLE typename At::Values apply_chain(const Chain& chain, typename At::Values values, const At& at) {
  int input = chain.first_operand;
  SOYBEAN_UNROLL
  for (int i = 0; i < Chain::kMostSteps; ++i) {
    if (i >= chain.length) break;
    const ChainStep step = chain.steps[i];
    const typename At::Values operand = !step.has_operand()                  ? values
                                        : step.kind == ChainStep::Kind::Bias ? at.load_float(input++, at.column)
                                                                             : at.load(input++);
    values = each([&](float v, float other) { return step.apply(v, other); }, values, operand);
  }
  return values;
}

}  // namespace soybean
