#pragma once

#include <optional>

#include "tiling/plan/plan.h"

namespace soybean {

/// The graph that runs under a plan: the given one, which must outlive this, or a copy. The copy recomputes what the
/// plan says. It also sums a value's gradients where they are written, if their writers would `share_transfers`.
class RunGraph {
 public:
  RunGraph(const Graph& graph, const Plan& plan);

  const Graph& operator*() const { return copy_ ? *copy_ : given_; }

 private:
  const Graph& given_;
  std::optional<Graph> copy_;
};

/// Whether two groups lie in different stages.
inline bool are_apart(const Plan& plan, int a, int b) {
  return placement_of(plan.splits[a]) != placement_of(plan.splits[b]);
}

/// Whether `group` shares the conversion of a value of `owner`'s with other groups that want the same tiles. It does in
/// another stage, and where its devices each need all of some tokens, as the products for q, k and v may.
bool share_transfers(const Graph& graph, const Plan& plan, int owner, int group, const Access& access);

/// Whether two groups' operands have the same tiles on every device, in the same order and type.
bool lie_alike(const Plan& plan, int a, const Access& of_a, int b, const Access& of_b);

}  // namespace soybean
