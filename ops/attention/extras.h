#pragma once

#include "ops/attention/attention_tile.h"

namespace soybean {

/// The soft cap or the bias of our own kernels, for one block of scores at a time.
class ScoreExtras {
 public:
  ScoreExtras() = default;
  ScoreExtras(const AttentionTile& tile, WorkspaceLayout& layout, Loops loops);

  /// Before the first block.
  void begin(const AttentionTile::Named& named, const KernelArgs& args) const;
  /// Turns a block's products into what `block` reads. `operands` has those, the labels and the segments.
  void apply(const ScoreBlock& block, Grid grid, const Operands& operands, const AttentionTile::Named& named,
             const KernelArgs& args) const;
  /// Given the gradient of a block's products.
  void pass_gradient(const ScoreBlock& block, Grid grid, ConstElementPointer gradient,
                     const AttentionTile::Named& named, const KernelArgs& args) const;

 private:
  float scale_ = 1;
  float cap_ = 0;
  int64_t bias_elements_ = 0;
  Loops loops_;
  WorkspaceLayout::Region shifts_;
};

/// A forward kernel for a tile whose last input is the sinks, from one that knows of none. Since it corrects both o and
/// lse, the gradient's kernel needs no change.
std::unique_ptr<Kernel> with_sinks(std::unique_ptr<Kernel> plain, const AttentionTile& shape, const Tile& tile,
                                   Loops loops);

/// Adds the sinks' gradient to the group of attention.
Tensor sink_gradient(Tensor o, Tensor lse, Tensor sinks, Tensor dy);

}  // namespace soybean
