#include "train/verification.h"

#include <cmath>
#include <limits>
#include <set>

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "engine/device/host.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"
#include "train/save_weights.h"

namespace soybean {
namespace {

/// How far two right runs may be apart.
struct Bounds {
  double tolerance = kVerifyTolerance;
  /// Within which a choice is adopted, over its input's RMS.
  double margin = 1e-4;
  /// For a gradient that is only rounding, over the norm of all.
  double floor = 1e-7;
};

/// The most ops that a value passes through in a step.
int depth_of(const Graph& graph) {
  std::vector<int> depths(graph.tensors().size());
  for (const Node& node : graph.nodes()) {
    int depth = 0;
    for (const int input : node.inputs) depth = std::max(depth, depths[input]);
    for (const int output : node.outputs) depths[output] = depth + 1;
  }
  return std::ranges::max(depths);
}

/// Each op's rounding is independent of the others', so their errors add as squares (docs/precision.md).
Bounds bounds_for(const ModelGraphs& graphs, bool uses_tf32) {
  if (graphs.precision() == ElementType::Float32 && !uses_tf32) return {};
  const double roundoff = std::ldexp(1, graphs.precision() == ElementType::BFloat16 ? -8 : -10);
  const double drift = roundoff * std::sqrt(depth_of(*graphs.planned().graph));
  return {3 * drift, 8 * drift, roundoff};
}
/// An op on one device that makes the choices of another run where they were close.
class Adopting final : public Op {
 public:
  Adopting(std::shared_ptr<const Op> op, std::vector<std::vector<float>> other, double margin)
      : op_(std::move(op)), other_(std::move(other)), margin_(margin) {}

  std::string name() const override { return op_->name(); }
  /// The margin is judged on the input, so that must survive.
  Signature signature() const override { return op_->signature().never_in_place(); }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    const std::shared_ptr<Kernel> kernel = op_->cpu_kernel(tile);
    const auto body = [this, tile, kernel](const KernelArgs& args) {
      kernel->run(args);
      const auto count = static_cast<size_t>(tile.inputs[0].volume());
      const double rms = norm({args.inputs[0], count}) / std::sqrt(static_cast<double>(count));
      op_->adopt_choices(tile, args, other_, static_cast<float>(margin_ * rms));
    };
    return make_kernel(body, kernel->workspace_bytes());
  }

 private:
  std::shared_ptr<const Op> op_;
  std::vector<std::vector<float>> other_;
  double margin_;
};

struct VerifiedStep {
  double loss = 0;
  std::optional<double> grad_norm;
  int64_t bytes_sent = 0;
  NamedTensors tensors;
  std::vector<std::string> disagreeing;
};

/// Each reads its parameter, then its gradient, and then its states.
std::vector<const Node*> updates_of(const Graph& graph) {
  std::vector<const Node*> updates;
  for (const Node& node : graph.nodes()) {
    if (node.outputs.front() == node.parameter) updates.push_back(&node);
  }
  return updates;
}

std::set<int> choices_of(const Graph& graph) {
  std::set<int> choices;
  for (const Node& node : graph.nodes()) {
    if (node.op->chooses()) choices.insert(node.outputs.begin(), node.outputs.end());
  }
  return choices;
}

/// One step, with a graph of its own for each micro-batch, since each makes its own choices.
class StepUnderTest {
 public:
  StepUnderTest(const ModelGraphs& graphs, const StartingWeights& weights, const Feed& feed, int64_t samples,
                const StepState& state)
      : planned_(*graphs.planned().graph),
        weights_(weights),
        feed_(feed),
        state_(state),
        passes_(graphs.passes(Mode::Training, samples)) {
    for (const Microbatch& pass : passes_) networks_.push_back(graphs.build(pass));
  }

  /// What the host holds to compare the runs by, beside the arena of one run at a time.
  int64_t host_bytes() const {
    int64_t copied = 6 * planned_.parameter_count();
    for (const Network& network : networks_) {
      for (const int choice : choices_of(*network.graph)) copied += volume(network.graph->tensor(choice).shape);
    }
    return copied * kElementBytes + ArenaSize(programs(data_parallel_plan(planned_, {}), Keeps::Nothing), 0).total(1);
  }

  /// Keeping a value stops the kernels around it from being fused, so the new weights come from training's own
  /// programs, and the rest from a second step. The graphs of `reference` then adopt that step's choices.
  VerifiedStep run_tested(const Plan& plan, std::unique_ptr<Backend> backend, StepUnderTest& reference, double margin) {
    std::vector<Program> all = programs(plan, Keeps::GradientsAndChoices);
    for (Program& program : programs(plan, Keeps::Nothing)) all.push_back(std::move(program));
    Executor executor(std::move(backend), std::move(all));
    VerifiedStep outcome = run(executor, static_cast<int>(passes_.size()), [](int) {});
    read_weights(executor, outcome);
    run(executor, 0, [&](int pass) { adopt_choices(executor, pass, *reference.networks_[pass].graph, margin); });
    read_gradients(executor, outcome);
    return outcome;
  }

  VerifiedStep run_reference() {
    Executor executor(make_cpu_backend(1), programs(data_parallel_plan(planned_, {}), Keeps::Gradients));
    VerifiedStep outcome = run(executor, 0, [](int) {});
    read_weights(executor, outcome);
    read_gradients(executor, outcome);
    return outcome;
  }

 private:
  enum class Keeps { Nothing, Gradients, GradientsAndChoices };

  std::vector<Program> programs(const Plan& plan, Keeps keeps) const {
    std::vector<Program> all;
    for (const Network& network : networks_) {
      const Graph& graph = *network.graph;
      std::set<int> keep = keeps == Keeps::GradientsAndChoices ? choices_of(graph) : std::set<int>();
      for (const Node* update : updates_of(graph)) {
        if (keeps != Keeps::Nothing) keep.insert(update->inputs[1]);
      }
      all.push_back(lower(graph, carry_over(plan, planned_, graph), parameter_layouts(planned_, plan), keep));
    }
    return all;
  }

  /// Runs the programs from `first_program` on, one for each pass.
  VerifiedStep run(Executor& executor, int first_program, FunctionRef<void(int)> after_pass) {
    executor.poison_scratch();
    load_weights(weights_, executor);
    VerifiedStep outcome;
    int64_t first_sample = 0;
    for (int i = 0; i < std::ssize(passes_); first_sample += passes_[i++].samples) {
      executor.start(first_program + i, state_, feed_, first_sample);
      const StepResult& result = executor.finish();
      const Network& network = networks_[i];
      const double share = static_cast<double>(passes_[i].samples) / static_cast<double>(passes_[i].batch);
      outcome.loss += share * result.results[network.loss.value()].values[0];
      if (network.grad_norm) outcome.grad_norm = result.results[*network.grad_norm].values[0];
      outcome.bytes_sent += result.bytes_sent;
      after_pass(i);
    }
    return outcome;
  }

  /// `reference` is the pass's graph in float32.
  void adopt_choices(Executor& executor, int pass, Graph& reference, double margin) const {
    const Graph& own = *networks_[pass].graph;
    SOYBEAN_ASSERT(own.nodes().size() == reference.nodes().size());
    for (int id = 0; id < std::ssize(own.nodes()); ++id) {
      if (!own.nodes()[id].op->chooses()) continue;
      std::vector<std::vector<float>> outputs;
      for (const int output : own.nodes()[id].outputs) {
        const HostTensor whole = executor.read_kept(pass, output);
        if (executor.job().leads()) outputs.push_back(whole.tile(Box(whole.shape, own.tensor(output).order)));
      }
      reference.replace_op(id, std::make_shared<Adopting>(reference.nodes()[id].op, std::move(outputs), margin));
    }
  }

  void read_weights(Executor& executor, VerifiedStep& outcome) const {
    const Graph& graph = *networks_.back().graph;
    for (const Node* update : updates_of(graph)) {
      const std::string& name = graph.tensor(update->parameter).name;
      if (!executor.copies_agree(name)) outcome.disagreeing.push_back(name);
      outcome.tensors["new " + name] = executor.read(name);
      // A step barely changes the weights, but the first state is nearly the gradient itself.
      if (update->outputs.size() == 1) continue;
      const std::string& state = graph.tensor(update->outputs[1]).name;
      outcome.tensors["state " + state] = executor.read(state);
    }
  }

  void read_gradients(Executor& executor, VerifiedStep& outcome) const {
    const Graph& graph = *networks_.back().graph;
    for (const Node* update : updates_of(graph)) {
      outcome.tensors["gradient of " + graph.tensor(update->parameter).name] =
          executor.read_kept(static_cast<int>(passes_.size()) - 1, update->inputs[1]);
    }
  }

  const Graph& planned_;
  const StartingWeights& weights_;
  const Feed& feed_;
  StepState state_;
  std::vector<Microbatch> passes_;
  std::vector<Network> networks_;
};

/// Gradients and weights differ in scale, so each kind sets its own floor.
void compare_kind(const std::string& kind, VerifiedStep& tested, VerifiedStep& reference, double floor,
                  std::vector<Difference>& differences) {
  NamedTensors expected;
  for (auto entry = reference.tensors.begin(); entry != reference.tensors.end();) {
    const auto current = entry++;
    if (current->first.starts_with(kind)) expected.insert(reference.tensors.extract(current));
  }
  for (const Difference& difference : compare(tested.tensors, expected, floor)) differences.push_back(difference);
}

}  // namespace

Verification verify_step(const ModelGraphs& graphs, const Plan& plan, std::unique_ptr<Backend> backend,
                         const StartingWeights& weights, const Feed& feed, int64_t samples, const StepState& state,
                         bool uses_tf32) {
  const Bounds bounds = bounds_for(graphs, uses_tf32);
  const ModelGraphs in_float32 = graphs.in_precision(ElementType::Float32);
  StepUnderTest step(graphs, weights, feed, samples, state);
  StepUnderTest exact(in_float32, weights, feed, samples, state);
  const bool leads = backend->job().leads();
  if (const int64_t needed = exact.host_bytes(); leads && needed > available_memory()) {
    throw InputError("verifying a batch of {} needs {} of memory, but {} is available. Lower --batch.", samples,
                     format_bytes(needed), format_bytes(available_memory()));
  }
  VerifiedStep tested = step.run_tested(plan, std::move(backend), exact, bounds.margin);
  if (!leads) return {};
  VerifiedStep reference = exact.run_reference();

  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Verification verification{tested.loss, reference.loss, {}, tested.bytes_sent, bounds.tolerance};
  std::vector<Difference>& differences = verification.differences;
  for (const std::string& name : tested.disagreeing)
    differences.push_back({"the workers' copies of " + name, kInfinity});
  for (const char* kind : {"gradient of ", "state ", "new "})
    compare_kind(kind, tested, reference, bounds.floor, differences);
  const double loss_error = std::abs(tested.loss - reference.loss) / std::max(1.0, std::abs(reference.loss));
  differences.push_back({"the loss", std::isnan(loss_error) ? kInfinity : loss_error});
  if (tested.grad_norm && reference.grad_norm && *tested.grad_norm != *reference.grad_norm) {
    const double error = std::abs(*tested.grad_norm / *reference.grad_norm - 1);
    differences.push_back({"the gradients' norm", std::isnan(error) ? kInfinity : error});
  }
  sort_worst_first(differences);
  return verification;
}

}  // namespace soybean
