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
  /// Whether a sample has a label for each pixel or token, any of which may be ignored.
  bool per_position = false;

  /// Then, the dimension of a sample's scores that has the classes: an image's channels, or a sequence's last.
  static size_t class_dim(size_t rank) { return rank == 2 ? 1 : 0; }

  const char* name() const { return kNames[static_cast<size_t>(kind)]; }
  bool is_regression() const { return kind == Kind::Mse || kind == Kind::L1; }
};

}  // namespace soybean
