#pragma once

#include "engine/device/body.h"
#include "engine/device/cuda/launch.h"

namespace soybean {

inline constexpr int kMostFrequencies = 256;

/// -> cosines, sines, with a row for each position of a tile.
struct TurnTableBody {
  static constexpr bool kOneByOne = true;
  static constexpr bool kFloat32 = true;
  std::array<double, kMostFrequencies> frequencies{};
  int64_t first_position = 0;

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const double angle = static_cast<double>(first_position + at.row) * frequencies[at.column];
    at.store_float(0, {static_cast<float>(cos(angle))});
    at.store_float(1, {static_cast<float>(sin(angle))});
  }
};

/// x, cosines, sines -> y, with a row for each head of each token, and a column for each pair.
struct TurnBody {
  Divisor heads;
  Divisor positions;
  int64_t pairs = 0;
  int64_t turns = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row) {
    uint32_t token = heads.quotient(row);
    turns = positions.divide(token) * pairs;
  }

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const int64_t first = 2 * pairs * at.row + at.column;
    const typename At::Values a = at.load(0, first);
    const typename At::Values b = at.load(0, first + pairs);
    const typename At::Values c = at.load_float(1, turns + at.column);
    const typename At::Values s = at.load_float(2, turns + at.column);
    auto* y = at.operands.template output<typename At::Element>(0) + first;
    store_pack(y, At::by_lane([&](int lane) { return a[lane] * c[lane] - b[lane] * s[lane]; }));
    store_pack(y + pairs, At::by_lane([&](int lane) { return b[lane] * c[lane] + a[lane] * s[lane]; }));
  }
};

/// The same with a row of the tables for each token, and a column of them for each element of a head.
struct TurnByTablesBody {
  Divisor heads;
  int64_t pairs = 0;
  bool is_gradient = false;
  int64_t turns = 0;

  SOYBEAN_PORTABLE void begin_row(uint32_t row) { turns = 2 * pairs * heads.quotient(row); }

  template <typename At>
  SOYBEAN_PORTABLE void operator()(const At& at) const {
    const int64_t first = 2 * pairs * at.row + at.column;
    const int64_t turn = turns + at.column;
    const float sign = is_gradient ? -1 : 1;
    const typename At::Values a = at.load(0, first);
    const typename At::Values b = at.load(0, first + pairs);
    const typename At::Values c = at.load_float(1, turn);
    const typename At::Values d = at.load_float(1, turn + pairs);
    const typename At::Values s = at.load_float(2, turn + (is_gradient ? pairs : 0));
    const typename At::Values t = at.load_float(2, turn + (is_gradient ? 0 : pairs));
    auto* y = at.operands.template output<typename At::Element>(0) + first;
    store_pack(y, At::by_lane([&](int lane) { return a[lane] * c[lane] - sign * b[lane] * s[lane]; }));
    store_pack(y + pairs, At::by_lane([&](int lane) { return b[lane] * d[lane] + sign * a[lane] * t[lane]; }));
  }
};

SOYBEAN_ELEMENTWISE(TurnByTablesBody);
SOYBEAN_ELEMENTWISE(TurnTableBody);
SOYBEAN_ELEMENTWISE(TurnBody);

}  // namespace soybean
