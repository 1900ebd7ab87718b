#include "train/rehearsal.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "train/ranks.h"

namespace soybean {
namespace {

/// Beside so long a step, the weight that it started from is nothing.
constexpr float kRevealingRate = 0x1p80F;

/// With these numbers a first moment that was zero becomes the gradient, and plain SGD moves by `kRevealingRate` times
/// it.
class RevealingFeed final : public ForwardingFeed {
 public:
  RevealingFeed(const Feed& feed, bool has_moments)
      : ForwardingFeed(feed), updates_(feed.updates().size(), {.lr = has_moments ? 0 : kRevealingRate, .eps = 1}) {}

  std::span<const UpdateSettings> updates() const override { return updates_; }

 private:
  std::vector<UpdateSettings> updates_;
};

HostTensor shared(Runner& runner, const TensorInfo& info) {
  Executor& executor = runner.executor();
  HostTensor value = executor.state().read(info.name);
  if (!executor.job().leads()) value = HostTensor(info.shape);
  broadcast(executor.job(), std::span(value.values), "verifying");
  return value;
}

}  // namespace

Rehearsal rehearse(Runner& runner, StepKind kind, const StepState& state, const Feed& feed) {
  const Graph& graph = *runner.network_of(kind).graph;
  StateStore& store = runner.executor().state();
  std::vector<const Node*> updates;
  NamedTensors before;
  for (const Node& node : graph.nodes()) {
    if (node.outputs.front() != node.parameter) continue;
    if (graph.tensor(node.parameter).learned) updates.push_back(&node);
    for (const int output : node.outputs) before[graph.tensor(output).name] = shared(runner, graph.tensor(output));
  }
  const Runner::Counts counts = runner.counts;
  const auto restore = [&] {
    for (const auto& [name, value] : before) store.write(name, value);
    runner.counts = counts;
  };

  runner.start(kind, state, feed);
  Rehearsal rehearsal{runner.finish(), {}, {}};
  for (const TensorInfo& info : graph.tensors()) {
    if (before.contains(info.name)) rehearsal.changed[info.name] = shared(runner, info);
  }
  restore();

  const bool has_moments = updates.front()->outputs.size() > 1;
  for (const Node* update : has_moments ? updates : std::vector<const Node*>())
    store.write({{graph.tensor(update->outputs[1]).name, ForeignTensor()}});
  runner.start(kind, state, RevealingFeed(feed, has_moments));
  const std::optional<double> norm = runner.finish().grad_norm;
  const auto unclipped =
      static_cast<float>(norm ? std::max(1.0, (*norm + 1e-6) / runner.graphs().recipe().clip_norm) : 1);
  for (const Node* update : updates) {
    const std::string& name = graph.tensor(update->parameter).name;
    std::vector<float>& values =
        (rehearsal.gradients[name] = shared(runner, graph.tensor(update->outputs[has_moments ? 1 : 0]))).values;
    const std::vector<float>& start = before.at(name).values;
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = unclipped * (has_moments ? values[i] : (start[i] - values[i]) / kRevealingRate);
  }
  restore();
  return rehearsal;
}

}  // namespace soybean
