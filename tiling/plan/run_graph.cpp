#include "tiling/plan/run_graph.h"

#include "engine/graph/chain.h"

namespace soybean {
namespace {

bool is_gradient_sum(const Node& node) {
  const auto* op = dynamic_cast<const StepOp*>(node.op.get());
  const std::optional<ChainStep> step = op != nullptr ? op->step(0) : std::nullopt;
  return node.backward && !node.repeats && node.parameter < 0 && node.inputs.size() == 2 && step &&
         step->kind == ChainStep::Kind::Add;
}

bool should_sum_early(const Graph& graph, const Plan& plan, const Node& node) {
  if (!is_gradient_sum(node)) return false;
  for (const int input : node.inputs) {
    if (graph.tensor(input).kind != TensorKind::Value || graph.is_replicated(input) ||
        graph.reduction(input) != Reduction::Sum)
      return false;
  }
  const int group = graph.producer(node.inputs[0]).group;
  const Access& first = graph.written_access(node.inputs[0]);
  const Access& sum = node.binding.outputs[0];
  return share_transfers(graph, plan, node.group, group, first) && first.type == sum.type && first.order == sum.order &&
         lie_alike(plan, group, first, graph.producer(node.inputs[1]).group, graph.written_access(node.inputs[1]));
}

}  // namespace

RunGraph::RunGraph(const Graph& graph, const Plan& plan) : given_(graph) {
  if (!plan.recomputed.empty()) copy_ = graph.recomputing(plan.recomputed);
  if (plan.cuts.empty() || plan.splits.empty()) return;
  for (int node = 0; node < std::ssize((**this).nodes()); ++node) {
    if (should_sum_early(**this, plan, (**this).nodes()[node]))
      (copy_ ? *copy_ : copy_.emplace(graph)).sum_where_written(node);
  }
}

bool share_transfers(const Graph& graph, const Plan& plan, int owner, int group, const Access& access) {
  const auto is_sequence = [&](const DimAccess& dim) {
    return dim.index >= 0 && graph.groups()[group].indices[dim.index].role == IndexRole::Sequence;
  };
  return are_apart(plan, owner, group) || (owner != group && std::ranges::any_of(access.dims, is_sequence) &&
                                           count_copies(access, plan.splits[group], plan.cuts) > 1);
}

bool lie_alike(const Plan& plan, int a, const Access& of_a, int b, const Access& of_b) {
  return !are_apart(plan, a, b) && of_a.type == of_b.type && of_a.order == of_b.order &&
         tiled_alike(of_a, plan.splits[a], of_b, plan.splits[b]);
}

}  // namespace soybean
