#pragma once

#include <array>
#include <cstddef>
#include <vector>

namespace soybean {

/// What a model file trains to lower.
struct Loss {
  enum class Kind { CrossEntropy, Mse, L1, Bce };
  /// As a model file has them.
  static constexpr std::array<const char*, 4> kNames = {"cross_entropy", "mse", "l1", "bce"};

  Kind kind = Kind::CrossEntropy;
  double label_smoothing = 0;
  /// One for each class, or none.
  std::vector<double> class_weights = {};
  /// Whether those are yet to be worked out from the training data.
  bool balanced = false;

  const char* name() const { return kNames[static_cast<size_t>(kind)]; }
  bool is_regression() const { return kind == Kind::Mse || kind == Kind::L1; }
};

}  // namespace soybean
