#pragma once

#include "ops/experts/experts.h"
#include "ops/kernels/loops.h"

namespace soybean {

/// What a kernel of the experts, or of their gradient, computes from which operands:
///
///     x,           chosen, gates, up, down, [bias], [adapters] -> y, kept
///     x, kept, dy, chosen, gates, up, down, [bias], [adapters] -> dx, dgates, [dup, ddown], [dbias], [dadapters]
///
/// `kept` has the first product of as many rows as a tile's experts get when all get equally many. The gradient
/// computes that of any further rows again.
struct ExpertsKind {
  ops::ExpertsSettings settings;
  bool has_bias = false;
  /// Of the adapter on each product, or 0.
  std::array<int64_t, 2> ranks = {};
  bool is_gradient = false;
  bool trains_weights = false;
  bool trains_bias = false;
  bool trains_adapters = false;

  /// The place of `chosen`. The inputs before it have the tile's type.
  int chosen_input() const { return is_gradient ? 3 : 1; }
  /// The place of the two factors of the adapter on the first product, or the second, and that of their gradients.
  int adapter_input(int which) const { return chosen_input() + (has_bias ? 5 : 4) + (ranks[0] > 0 ? 2 * which : 0); }
  int adapter_output(int which) const {
    return (trains_weights ? 4 : 2) + (trains_bias ? 1 : 0) + (ranks[0] > 0 ? 2 * which : 0);
  }
  /// The outputs of the first product for each hidden unit.
  int64_t pair() const { return settings.pairs == ops::ExpertsSettings::Pairs::None ? 1 : 2; }
};

/// The extents of one device's part.
struct ExpertsTile : ExpertsKind {
  int64_t tokens = 0;
  int64_t choices = 0;
  int64_t channels = 0;
  int64_t hidden = 0;
  Range experts;
  int64_t kept_rows = 0;
  ElementType type = ElementType::Float32;
  /// How the two weights lie.
  StoredForm up;
  StoredForm down;

  ExpertsTile(const ExpertsKind& kind, const Tile& tile);

  int64_t slots() const { return tokens * choices; }
  int64_t workspace_bytes(bool on_gpu) const;
};

std::unique_ptr<Kernel> experts_kernel(const ExpertsKind& kind, const Tile& tile, Loops loops);

}  // namespace soybean
