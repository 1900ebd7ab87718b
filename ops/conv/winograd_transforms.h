#pragma once

#include <array>

#include "engine/core/simd.h"

namespace soybean {

/// Winograd's F(M x M, R x R) computes a patch of outputs y from a patch d of N = M + R - 1 inputs on a side, and
/// filters g, with N² multiplications instead of M²R²:
///
///     y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A
///
/// The matrices evaluate and interpolate polynomials at N points: 0, pairs ±p, and infinity.
template <int M, int R>
struct Winograd {
  static constexpr int kOutputs = M;
  static constexpr int kTaps = R;
  static constexpr int kSide = M + R - 1;

  /// One row per point.
  template <int Columns>
  using Matrix = std::array<std::array<float, Columns>, kSide>;

  /// Points near 1 and near each other's reciprocals round least.
  static constexpr double point(int i) {
    static_assert(kSide == 6 || kSide == 8);
    constexpr std::array<double, 3> kSizes = kSide == 6 ? std::array{0.625, 1.5, 0.0} : std::array{0.5, 1.0, 2.0};
    return i == 0 ? 0 : (i % 2 == 1 ? 1 : -1) * kSizes[(i - 1) / 2];
  }

  /// Powers of each point; `scaled` divides each row by its product of distances to the other points.
  template <int Columns>
  static constexpr Matrix<Columns> powers(bool scaled) {
    Matrix<Columns> matrix{};
    for (int i = 0; i + 1 < kSide; ++i) {
      double value = 1;
      for (int other = 0; scaled && other + 1 < kSide; ++other) value /= other == i ? 1 : point(i) - point(other);
      for (int k = 0; k < Columns; ++k, value *= point(i)) matrix[i][k] = static_cast<float>(value);
    }
    matrix[kSide - 1][Columns - 1] = 1;
    return matrix;
  }

  /// The coefficients of the polynomial that is zero at every finite point but the row's own.
  static constexpr Matrix<kSide> roots() {
    Matrix<kSide> matrix{};
    for (int i = 0; i < kSide; ++i) {
      std::array<double, kSide> polynomial = {1};
      for (int other = 0; other + 1 < kSide; ++other) {
        for (int k = kSide - 1; k >= 0 && other != i; --k)
          polynomial[k] = (k > 0 ? polynomial[k - 1] : 0) - point(other) * polynomial[k];
      }
      for (int k = 0; k < kSide; ++k) matrix[i][k] = static_cast<float>(polynomial[k]);
    }
    return matrix;
  }

  static constexpr Matrix<M> kA = powers<M>(false);
  static constexpr Matrix<R> kG = powers<R>(true);
  static constexpr Matrix<kSide> kBt = roots();
};

// In each matrix the rows of ±p differ only in the sign of their odd columns, which halves the work. The loops
// unroll, so that zeros and ones cost nothing; sums start from -0, which unlike 0 can be dropped from an addition.

/// out = Matrix · in
template <const auto& Matrix, typename T, size_t Columns, size_t Rows>
void multiply_by(const std::array<T, Columns>& in, std::array<T, Rows>& out) {
#pragma GCC unroll 8
  for (size_t row = 0; row < Rows; ++row) {
    if (row > 0 && row % 2 == 0) continue;
    T even = -T{};
    T odd = -T{};
#pragma GCC unroll 8
    for (size_t k = 0; k < Columns; ++k) {
      if (Matrix[row][k] != 0) (k % 2 == 0 ? even : odd) += Matrix[row][k] * in[k];
    }
    out[row] = even + odd;
    if (row % 2 == 1 && row + 1 < Rows) out[row + 1] = even - odd;
  }
}

/// out = Matrixᵀ · in
template <const auto& Matrix, typename T, size_t Rows, size_t Columns>
void multiply_by_transposed(const std::array<T, Rows>& in, std::array<T, Columns>& out) {
#pragma GCC unroll 8
  for (size_t k = 0; k < Columns; ++k) {
    T sum = -T{};
#pragma GCC unroll 8
    for (size_t row = 0; row < Rows; ++row) {
      if ((row > 0 && row % 2 == 0) || Matrix[row][k] == 0) continue;
      if (row % 2 == 0 || row + 1 == Rows) {
        sum += Matrix[row][k] * in[row];
      } else {
        sum += Matrix[row][k] * (k % 2 == 0 ? in[row] + in[row + 1] : in[row] - in[row + 1]);
      }
    }
    out[k] = sum;
  }
}

/// Applies the matrix, or its transpose, to both sides of a square of T. `source(i)` points to element i of the
/// square, row by row, and `sink(i, value)` takes element i of the result.
template <const auto& Matrix, bool Transposed, typename T, typename Source, typename Sink>
void transform_square(const Source& source, const Sink& sink) {
  constexpr size_t kIn = Transposed ? Matrix.size() : Matrix[0].size();
  constexpr size_t kOut = Transposed ? Matrix[0].size() : Matrix.size();
  const auto apply = [](const std::array<T, kIn>& in, std::array<T, kOut>& out) {
    if constexpr (Transposed) {
      multiply_by_transposed<Matrix>(in, out);
    } else {
      multiply_by<Matrix>(in, out);
    }
  };
  std::array<std::array<T, kOut>, kIn> half;
  for (size_t row = 0; row < kIn; ++row) {
    std::array<T, kIn> in;
#pragma GCC unroll 8
    for (size_t column = 0; column < kIn; ++column) load(in[column], source(row * kIn + column));
    apply(in, half[row]);
  }
  for (size_t column = 0; column < kOut; ++column) {
    std::array<T, kIn> in;
    std::array<T, kOut> out;
#pragma GCC unroll 8
    for (size_t row = 0; row < kIn; ++row) in[row] = half[row][column];
    apply(in, out);
#pragma GCC unroll 8
    for (size_t row = 0; row < kOut; ++row) sink(row * kOut + column, out[row]);
  }
}

}  // namespace soybean
