#pragma once

#include <optional>

#include "tiling/plan/plan.h"

namespace soybean {

/// The graph that runs under a plan: the given one, which must outlive this, or a copy. The copy recomputes what the
/// plan says, and sums a value's gradients in their own stage before they go back to the value's.
class RunGraph {
 public:
  RunGraph(const Graph& graph, const Plan& plan);

  const Graph& operator*() const { return copy_ ? *copy_ : given_; }

 private:
  const Graph& given_;
  std::optional<Graph> copy_;
};

/// Whether two groups lie in different stages. Readers that a value reaches from another stage share one conversion, if
/// they want the same tiles.
inline bool are_apart(const Plan& plan, int a, int b) {
  return placement_of(plan.splits[a]) != placement_of(plan.splits[b]);
}

/// Whether two groups' operands have the same tiles on every device, in the same order and type.
bool lie_alike(const Plan& plan, int a, const Access& of_a, int b, const Access& of_b);

}  // namespace soybean
