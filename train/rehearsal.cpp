#include "train/rehearsal.h"

#include <algorithm>
#include <bit>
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

Rehearsal rehearse(Runner& runner, StepKind kind, const StepState& state, const Feed& feed,
                   const std::set<std::string>& checked) {
  const Graph& graph = *runner.network_of(kind).graph;
  StateStore& store = runner.executor().state();
  std::vector<const Node*> updates;
  std::vector<int> reported;
  // None where all elements are zero.
  std::map<std::string, std::optional<HostTensor>> before;
  for (const Node& node : graph.nodes()) {
    if (node.outputs.front() != node.parameter) continue;
    const TensorInfo& parameter = graph.tensor(node.parameter);
    if (parameter.learned) updates.push_back(&node);
    for (const int output : node.outputs) {
      if (!parameter.learned || checked.contains(parameter.name)) reported.push_back(output);
      HostTensor value = store.read(graph.tensor(output).name);
      std::array<int32_t, 1> is_zero = {
          std::ranges::all_of(value.values, [](float x) { return std::bit_cast<uint32_t>(x) == 0; })};
      broadcast(runner.executor().job(), std::span<int32_t>(is_zero), "verifying");
      before[graph.tensor(output).name] = is_zero[0] != 0 ? std::nullopt : std::optional(std::move(value));
    }
  }
  const Runner::Counts counts = runner.counts;
  const auto restore = [&] {
    for (const auto& [name, value] : before) value ? store.write_from_leader(name, *value) : store.write_zeros(name);
    runner.counts = counts;
  };

  NamedTensors starts;
  for (const Node* update : updates) {
    const TensorInfo& parameter = graph.tensor(update->parameter);
    if (update->outputs.size() == 1 && checked.contains(parameter.name))
      starts[parameter.name] = shared(runner, parameter);
  }
  runner.start(kind, state, feed);
  Rehearsal rehearsal{runner.finish(), {}, {}};
  for (const int id : reported) rehearsal.changed[graph.tensor(id).name] = shared(runner, graph.tensor(id));
  restore();

  const bool has_moments = updates.front()->outputs.size() > 1;
  for (const Node* update : has_moments ? updates : std::vector<const Node*>())
    store.write_zeros(graph.tensor(update->outputs[1]).name);
  runner.start(kind, state, RevealingFeed(feed, has_moments));
  const std::optional<double> norm = runner.finish().grad_norm;
  const auto unclipped =
      static_cast<float>(norm ? std::max(1.0, (*norm + 1e-6) / runner.graphs().recipe().clip_norm) : 1);
  for (const Node* update : updates) {
    const std::string& name = graph.tensor(update->parameter).name;
    if (!checked.contains(name)) continue;
    std::vector<float>& values =
        (rehearsal.gradients[name] = shared(runner, graph.tensor(update->outputs[has_moments ? 1 : 0]))).values;
    const std::vector<float>& start = starts[name].values;
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = unclipped * (has_moments ? values[i] : (start[i] - values[i]) / kRevealingRate);
  }
  restore();
  return rehearsal;
}

}  // namespace soybean
