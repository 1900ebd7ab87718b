#pragma once

#include <array>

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

}  // namespace soybean
