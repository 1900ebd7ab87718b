#include "apps/verification.h"

#include <cmath>
#include <limits>
#include <set>

#include "data/batch.h"
#include "engine/core/error.h"
#include "engine/core/text.h"
#include "engine/device/host.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"
#include "train/classifier/batch_feed.h"
#include "train/save_weights.h"

namespace soybean {
namespace {

constexpr double kChoiceMargin = 1e-4;
/// The tested executor has both programs, and the reference's only the first.
constexpr int kKeepingProgram = 0;
constexpr int kTrainingProgram = 1;

/// An op on one device that makes the choices of another run where they were close.
class Adopting final : public Op {
 public:
  Adopting(std::shared_ptr<const Op> op, std::vector<std::vector<float>> other)
      : op_(std::move(op)), other_(std::move(other)) {}

  std::string name() const override { return op_->name(); }
  /// The margin is judged on the input, so that must survive.
  Signature signature() const override { return op_->signature().never_in_place(); }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    const std::shared_ptr<Kernel> kernel = op_->cpu_kernel(tile);
    const auto body = [this, tile, kernel](const KernelArgs& args) {
      kernel->run(args);
      const auto count = static_cast<size_t>(tile.inputs[0].volume());
      const double rms = norm({args.inputs[0], count}) / std::sqrt(static_cast<double>(count));
      op_->adopt_choices(tile, args, other_, static_cast<float>(kChoiceMargin * rms));
    };
    return make_kernel(body, kernel->workspace_bytes());
  }

 private:
  std::shared_ptr<const Op> op_;
  std::vector<std::vector<float>> other_;
};

struct VerifiedStep {
  double loss = 0;
  int64_t bytes_sent = 0;
  NamedTensors tensors;
  std::vector<std::string> disagreeing;
};

struct Update {
  int parameter;
  int gradient;
  std::vector<int> states;
};
std::vector<Update> updates_of(const Graph& graph) {
  std::vector<Update> updates;
  for (const Node& node : graph.nodes()) {
    if (node.outputs.front() == node.parameter)
      updates.push_back({node.parameter, node.inputs[1], {node.outputs.begin() + 1, node.outputs.end()}});
  }
  return updates;
}

/// Keeps `keep` and every gradient. That stops the kernels around them from being fused, so this program alone does
/// not show all that training's own would do.
Program lower_keeping(const Graph& graph, const Plan& plan, std::set<int> keep) {
  for (const Update& update : updates_of(graph)) keep.insert(update.gradient);
  return lower(graph, plan, keep);
}

/// Takes new weights and optimizer state from `updating`, which is either program, and the rest from the keeping one.
VerifiedStep run_one_step(Executor& executor, int updating, const Model& model, const Network& network,
                          const StartingWeights& weights, uint64_t seed) {
  const Graph& graph = *network.graph;
  const std::unique_ptr<Dataset> data = make_synthetic_data(model.input, network.classes(), seed);
  VerifiedStep outcome;
  const auto step = [&](int program) {
    load_weights(weights, executor);
    executor.start(program, {seed, 1, model.lr}, BatchFeed(Batch(*data, {}, 0)));
    const StepResult& result = executor.finish();
    outcome.loss = result.results[0].values[0];
    outcome.bytes_sent = result.bytes_sent;
  };
  executor.poison_scratch();
  step(updating);
  for (const Update& update : updates_of(graph)) {
    const std::string& name = graph.tensor(update.parameter).name;
    if (!executor.copies_agree(name)) outcome.disagreeing.push_back(name);
    outcome.tensors["new " + name] = executor.read(name);
    // A step barely changes the weights, but the first state is nearly the gradient itself.
    if (update.states.empty()) continue;
    const std::string& state = graph.tensor(update.states.front()).name;
    outcome.tensors["state " + state] = executor.read(state);
  }
  if (updating != kKeepingProgram) step(kKeepingProgram);
  for (const Update& update : updates_of(graph)) {
    outcome.tensors["gradient of " + graph.tensor(update.parameter).name] =
        executor.read_kept(kKeepingProgram, update.gradient);
  }
  return outcome;
}

/// Gradients and weights differ in scale, so each kind sets its own floor.
void compare_kind(const std::string& kind, VerifiedStep& tested, VerifiedStep& reference,
                  std::vector<Difference>& differences) {
  NamedTensors expected;
  for (auto entry = reference.tensors.begin(); entry != reference.tensors.end();) {
    const auto current = entry++;
    if (current->first.starts_with(kind)) expected.insert(reference.tensors.extract(current));
  }
  for (const Difference& difference : compare(tested.tensors, expected)) differences.push_back(difference);
}

}  // namespace

Verification verify_step(const Model& model, const Plan& plan, std::unique_ptr<Backend> backend,
                         StartingWeights weights, uint64_t seed) {
  weights.randomise_zeros();
  const Network network = build_network(model, model.batch);
  Graph& graph = *network.graph;
  std::set<int> choices;
  int64_t copied = 6 * graph.parameter_count();
  for (const Node& node : graph.nodes()) {
    if (!node.op->chooses()) continue;
    choices.insert(node.outputs.begin(), node.outputs.end());
    for (const int output : node.outputs) copied += volume(graph.tensor(output).shape);
  }
  // The host holds what the runs are compared by, beside the arena of one run at a time.
  const int64_t needed =
      copied * kElementBytes + ArenaSize(std::vector{lower(graph, data_parallel_plan(graph, {}))}, 0).total(1);
  const bool leads = backend->job().leads();
  if (leads && needed > available_memory()) {
    throw InputError("verifying a batch of {} needs {} of memory, but {} is available. Lower --batch.", model.batch,
                     format_bytes(needed), format_bytes(available_memory()));
  }

  auto executor = std::make_unique<Executor>(std::move(backend),
                                             std::vector{lower_keeping(graph, plan, choices), lower(graph, plan)});
  VerifiedStep tested = run_one_step(*executor, kTrainingProgram, model, network, weights, seed);
  for (int id = 0; id < std::ssize(graph.nodes()); ++id) {
    const Node& node = graph.nodes()[id];
    if (!node.op->chooses()) continue;
    std::vector<std::vector<float>> outputs;
    for (const int output : node.outputs) {
      const HostTensor whole = executor->read_kept(kKeepingProgram, output);
      if (leads) outputs.push_back(whole.tile(Box(whole.shape)));
    }
    graph.replace_op(id, std::make_shared<Adopting>(node.op, std::move(outputs)));
  }
  executor.reset();
  if (!leads) return {};
  executor = std::make_unique<Executor>(make_cpu_backend(1),
                                        std::vector{lower_keeping(graph, data_parallel_plan(graph, {}), {})});
  VerifiedStep reference = run_one_step(*executor, kKeepingProgram, model, network, weights, seed);

  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Verification verification{tested.loss, reference.loss, {}, tested.bytes_sent};
  std::vector<Difference>& differences = verification.differences;
  for (const std::string& name : tested.disagreeing)
    differences.push_back({"the workers' copies of " + name, kInfinity});
  compare_kind("gradient of ", tested, reference, differences);
  compare_kind("state ", tested, reference, differences);
  compare_kind("new ", tested, reference, differences);
  const double loss_error = std::abs(tested.loss - reference.loss) / std::max(1.0, std::abs(reference.loss));
  differences.push_back({"the loss", std::isnan(loss_error) ? kInfinity : loss_error});
  sort_worst_first(differences);
  return verification;
}

}  // namespace soybean
