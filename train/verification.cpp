#include "train/verification.h"

#include <cmath>
#include <limits>
#include <set>

#include "engine/core/error.h"
#include "engine/core/random.h"
#include "engine/core/text.h"
#include "engine/device/host.h"
#include "engine/program/keep.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"
#include "train/adopting.h"
#include "train/counting_feed.h"
#include "train/judging.h"
#include "train/save_weights.h"

namespace soybean {
namespace {

/// How far two right runs may be apart.
struct VerifyBounds {
  double tolerance = kVerifyTolerance;
  /// Within which a choice is adopted, over its input's RMS.
  double margin = 1e-4;
  /// What the rounding of its terms may leave of a gradient that cancels, over the norm of all.
  double floor = 1e-7;
  /// The size of one rounding, over the value's.
  double nudge = 0x1p-23;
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
VerifyBounds bounds_for(const ModelGraphs& graphs, bool uses_tf32) {
  if (graphs.precision() == ElementType::Float32 && !uses_tf32) return {};
  const double roundoff = std::ldexp(1, graphs.precision() == ElementType::BFloat16 ? -8 : -10);
  const double drift = roundoff * std::sqrt(depth_of(*graphs.planned().graph));
  return {3 * drift, 8 * drift, roundoff, roundoff / 2};
}
/// Moves each value up or down by a rounding's worth. Every rounding that follows from them then falls anew.
struct Nudge {
  double size = 0;
  Random random = Random(0);

  void apply(std::span<float> values, const std::string& name) const {
    const Random own = random.fork(name);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<float>(values[i] * (own.bits(i) % 2 == 0 ? 1 + size : 1 - size));
  }
};

class NudgedFeed final : public Feed {
 public:
  NudgedFeed(const Feed& feed, Nudge nudge) : feed_(feed), nudge_(nudge) {}

  void fill(const std::string& name, const Box& box, ElementPointer tile) const override {
    feed_.fill(name, box, tile);
    if (tile.type == ElementType::Float32) nudge_.apply({tile.as<float>(), static_cast<size_t>(box.volume())}, name);
  }

 private:
  const Feed& feed_;
  Nudge nudge_;
};

/// Gets each tensor that the runs are compared by, under its name in reports.
using TensorSink = FunctionRef<void(const std::string&, HostTensor)>;
/// How far rounding alone moved each of those.
using Moves = std::map<std::string, double>;

struct VerifiedStep {
  double loss = 0;
  std::optional<double> grad_norm;
  int64_t bytes_sent = 0;
  /// Gradients and weights differ in scale, so each kind is kept apart, by its first word.
  std::map<std::string, NamedTensors> kinds;
  std::vector<std::string> disagreeing;

  static std::string kind_of(const std::string& name) { return name.substr(0, name.find(' ')); }
  void keep(const std::string& name, HostTensor tensor) { kinds[kind_of(name)][name] = std::move(tensor); }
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

/// Training may keep values in spare memory. The tested step does so where they are small, so that both ways are
/// checked.
constexpr int64_t kMostKeptBytes = int64_t{16} << 20U;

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
      for (const int choice : choices_of(*network.graph)) copied += 3 * volume(network.graph->tensor(choice).shape);
    }
    return copied * kElementBytes + ArenaSize(programs(data_parallel_plan(planned_, {}), Keeps::Nothing), 0).total(1);
  }

  /// Keeping a value stops the kernels around it from being fused, so the new weights come from training's own
  /// programs, and the rest from a second step. The graphs of `reference` then adopt that step's choices.
  VerifiedStep run_tested(const Plan& plan, std::unique_ptr<Backend> backend, StepUnderTest& reference, double margin) {
    std::vector<Program> all = programs(plan, Keeps::GradientsAndChoices);
    const auto first_plain = static_cast<int>(all.size());
    for (Program& program : programs(plan, Keeps::Nothing)) {
      for (DeviceProgram& device : program.devices) keep_in_spare_memory(device, kMostKeptBytes);
      all.push_back(std::move(program));
    }
    Executor executor(std::move(backend), std::move(all));
    VerifiedStep outcome = run(executor, first_plain, [](int) {});
    const auto keep = [&](const std::string& name, HostTensor tensor) { outcome.keep(name, std::move(tensor)); };
    for (const Node* update : updates_of(*networks_.back().graph)) {
      const std::string& name = networks_.back().graph->tensor(update->parameter).name;
      if (!executor.state().copies_agree(name)) outcome.disagreeing.push_back(name);
    }
    read_weights(executor, keep);
    run(executor, 0, [&](int pass) { adopt_choices(executor, pass, reference, margin); });
    read_gradients(executor, keep);
    return outcome;
  }

  VerifiedStep run_reference() {
    VerifiedStep tensors;
    VerifiedStep outcome =
        run_alone({}, [&](const std::string& name, HostTensor tensor) { tensors.keep(name, std::move(tensor)); });
    outcome.kinds = std::move(tensors.kinds);
    return outcome;
  }

  /// Finds how far rounding alone moves one device's choices and tensors, by running it from values that are nudged.
  /// It replaces `reference` with a run that adopts all the choices that rounding could have flipped.
  Moves measure_rounding(double nudge, VerifiedStep& reference) {
    const auto set_task = [&](AdoptedChoices::Task task) {
      for (const std::shared_ptr<AdoptedChoices>& choices : choices_) choices->task = task;
    };
    reference = {};
    set_task(AdoptedChoices::Task::Remember);
    run_alone({nudge}, [](const std::string&, const HostTensor&) {});
    set_task(AdoptedChoices::Task::Measure);
    reference = run_reference();
    set_task(AdoptedChoices::Task::Adopt);

    return moves_from(reference, nudge);
  }

  Moves moves_from(const VerifiedStep& reference, double nudge) {
    Moves moves;
    // In a tensor of a few elements, one run may come close by chance.
    for (const uint64_t seed : {1, 2}) {
      run_alone({nudge, Random(seed)}, [&](const std::string& name, const HostTensor& tensor) {
        const double moved = distance_between(tensor, reference.kinds.at(VerifiedStep::kind_of(name)).at(name));
        moves[name] = std::max(moves[name], moved);
      });
    }
    return moves;
  }

 private:
  enum class Keeps { Nothing, Gradients, GradientsAndChoices };

  std::vector<Program> programs(const Plan& plan, Keeps keeps) const {
    std::vector<PassToLower> each;
    for (const Network& network : networks_) {
      const Graph& graph = *network.graph;
      std::set<int> keep = keeps == Keeps::GradientsAndChoices ? choices_of(graph) : std::set<int>();
      for (const Node* update : updates_of(graph)) {
        if (keeps != Keeps::Nothing) keep.insert(update->inputs[1]);
      }
      each.push_back({&graph, passes_[each.size()].samples, std::move(keep)});
    }
    std::vector<Program> all;
    for (const std::vector<PassToLower>& passes : group_into_programs(plan, each))
      all.push_back(lower(planned_, plan, passes));
    return all;
  }

  VerifiedStep run_alone(Nudge nudge, TensorSink take) {
    Executor executor(make_cpu_backend(1), programs(data_parallel_plan(planned_, {}), Keeps::Gradients));
    VerifiedStep outcome = run(
        executor, 0, [](int) {}, nudge);
    read_weights(executor, take);
    read_gradients(executor, take);
    return outcome;
  }

  /// A value that a pass keeps in the executor's first programs.
  static HostTensor read_kept(Executor& executor, int pass, int tensor) {
    return executor.program(0).first_samples.size() > 1 ? executor.read_kept(0, tensor, pass)
                                                        : executor.read_kept(pass, tensor);
  }

  /// Runs the programs from `first_program` on: one for each pass, or one pipeline.
  VerifiedStep run(Executor& executor, int first_program, FunctionRef<void(int)> after_pass, Nudge nudge = {}) {
    executor.poison_scratch();
    load_weights(weights_, executor);
    for (const Parameter& parameter : nudge.size > 0 ? weights_.parameters() : std::vector<Parameter>()) {
      HostTensor value = executor.state().read(parameter.name);
      nudge.apply(value.values, parameter.name);
      executor.state().write(parameter.name, value);
    }
    const NudgedFeed nudged(feed_, nudge);
    const CountingFeed feed(*(nudge.size > 0 ? &nudged : &feed_), networks_.front(), passes_.front().batch);
    VerifiedStep outcome;
    int64_t first_sample = 0;
    std::span<const HostTensor> results;
    for (int i = 0; i < std::ssize(passes_); first_sample += passes_[i++].samples) {
      if (results.empty()) {
        executor.start(first_program + i, state_, feed, first_sample);
        const StepResult& result = executor.finish();
        results = result.results;
        outcome.bytes_sent += result.bytes_sent;
      }
      const Network& network = networks_[i];
      const double share = static_cast<double>(passes_[i].samples) / static_cast<double>(passes_[i].batch);
      outcome.loss += share * results[network.loss.value()].values[0];
      if (network.grad_norm) outcome.grad_norm = results[*network.grad_norm].values[0];
      results = results.subspan(network.graph->results().size());
      after_pass(i);
    }
    return outcome;
  }

  /// `exact` is the same step in float32.
  void adopt_choices(Executor& executor, int pass, StepUnderTest& exact, double margin) const {
    Graph& reference = *exact.networks_[pass].graph;
    const Graph& own = *networks_[pass].graph;
    SOYBEAN_ASSERT(own.nodes().size() == reference.nodes().size());
    for (int id = 0; id < std::ssize(own.nodes()); ++id) {
      if (!own.nodes()[id].op->chooses()) continue;
      std::vector<std::vector<float>> outputs;
      for (const int output : own.nodes()[id].outputs) {
        const HostTensor whole = read_kept(executor, pass, output);
        if (executor.job().leads()) outputs.push_back(whole.tile(Box(whole.shape, own.tensor(output).order)));
      }
      exact.choices_.push_back(std::make_shared<AdoptedChoices>(AdoptedChoices{std::move(outputs), margin}));
      reference.replace_op(id, adopting(reference.nodes()[id].op, exact.choices_.back()));
    }
  }

  void read_weights(Executor& executor, TensorSink take) const {
    const Graph& graph = *networks_.back().graph;
    for (const Node* update : updates_of(graph)) {
      const std::string& name = graph.tensor(update->parameter).name;
      take("new " + name, executor.state().read(name));
      // A step barely changes the weights, but the first state is nearly the gradient itself.
      if (update->outputs.size() == 1) continue;
      const std::string& state = graph.tensor(update->outputs[1]).name;
      take("state " + state, executor.state().read(state));
    }
  }

  void read_gradients(Executor& executor, TensorSink take) const {
    const Graph& graph = *networks_.back().graph;
    for (const Node* update : updates_of(graph)) {
      take("gradient of " + graph.tensor(update->parameter).name,
           read_kept(executor, static_cast<int>(passes_.size()) - 1, update->inputs[1]));
    }
  }

  const Graph& planned_;
  const StartingWeights& weights_;
  const Feed& feed_;
  StepState state_;
  std::vector<Microbatch> passes_;
  std::vector<Network> networks_;
  std::vector<std::shared_ptr<AdoptedChoices>> choices_;
};

/// Adam's first step is as long for a gradient that is only rounding as for any, so the reference takes the tested
/// run's step for those elements. Their gradients and states are still compared.
void adopt_directions(const VerifiedStep& tested, VerifiedStep& reference) {
  for (auto& [name, weights] : reference.kinds.at("new")) {
    const std::string state = "state " + name.substr(name.find(' ') + 1) + ".exp_avg";
    if (!tested.kinds.contains("state") || !tested.kinds.at("state").contains(state)) continue;
    const std::vector<float>& own = reference.kinds.at("state").at(state).values;
    const std::vector<float>& other = tested.kinds.at("state").at(state).values;
    const std::vector<float>& moved = tested.kinds.at("new").at(name).values;
    for (size_t i = 0; i < own.size(); ++i) {
      if (2 * std::abs(other[i] - own[i]) > std::abs(own[i]) && std::isfinite(moved[i])) weights.values[i] = moved[i];
    }
  }
}

double norm_of_all(const NamedTensors& tensors) {
  double all = 0;
  for (const auto& [name, tensor] : tensors) all = std::hypot(all, norm(tensor.values));
  return all;
}

/// The parameters whose true gradient is zero, by what float32's rounding does to it.
std::set<std::string> without_gradient(const VerifiedStep& reference, const Moves& moves) {
  const NamedTensors& gradients = reference.kinds.at("gradient");
  const double all = norm_of_all(gradients);
  std::set<std::string> names;
  for (const auto& [name, gradient] : gradients) {
    if (is_only_rounding(norm(gradient.values), moves.at(name), all))
      names.insert(name.substr(std::string_view("gradient of ").size()));
  }
  return names;
}

/// The parameter that a compared tensor belongs to.
std::string parameter_behind(const std::string& kind, const std::string& name) {
  const std::string own = name.substr(kind == "gradient" ? std::string_view("gradient of ").size() : kind.size() + 1);
  return kind == "state" ? own.substr(0, own.rfind('.')) : own;
}

Verification judge_step(const VerifiedStep& tested, VerifiedStep& reference, const VerifyBounds& bounds,
                        const Moves& moves = {}, const std::set<std::string>& zeros = {}) {
  adopt_directions(tested, reference);
  std::vector<Comparison> comparisons;
  for (const auto& [kind, tensors] : reference.kinds) {
    const double floor = bounds.floor * norm_of_all(tensors);
    for (const auto& [name, expected] : tensors) {
      Comparison& compared = comparisons.emplace_back(name, distance_between(tested.kinds.at(kind).at(name), expected),
                                                      norm(expected.values));
      if (!moves.contains(name)) continue;
      compared.moved = moves.at(name);
      if (zeros.contains(parameter_behind(kind, name))) {
        compared.floor = floor;
      } else if (kind != "new") {
        compared.doubt = floor;
      }
    }
  }
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Verification verification{tested.loss, reference.loss, judge(comparisons, bounds.tolerance), tested.bytes_sent,
                            bounds.tolerance};
  std::vector<Difference>& differences = verification.differences;
  for (const std::string& name : tested.disagreeing)
    differences.push_back({"the workers' copies of " + name, kInfinity});
  const double loss_error = std::abs(tested.loss - reference.loss) / std::max(1.0, std::abs(reference.loss));
  differences.push_back({"the loss", std::isnan(loss_error) ? kInfinity : loss_error});
  if (tested.grad_norm && reference.grad_norm && *tested.grad_norm != *reference.grad_norm) {
    const double error = std::abs(*tested.grad_norm / *reference.grad_norm - 1);
    differences.push_back({"the gradients' norm", std::isnan(error) ? kInfinity : error});
  }
  sort_worst_first(differences);
  return verification;
}

}  // namespace

Verification verify_step(const ModelGraphs& graphs, const Plan& plan, std::unique_ptr<Backend> backend,
                         const StartingWeights& weights, const Feed& feed, int64_t samples, const StepState& state,
                         bool uses_tf32) {
  const VerifyBounds bounds = bounds_for(graphs, uses_tf32);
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

  Verification verification = judge_step(tested, reference, bounds);
  if (verification.passed()) return verification;
  // That takes four more steps or six, which most models do not need.
  const Moves moves = exact.measure_rounding(bounds.nudge, reference);
  const double least_nudge = VerifyBounds().nudge;
  const Moves least = bounds.nudge == least_nudge ? moves : exact.moves_from(reference, least_nudge);
  return judge_step(tested, reference, bounds, moves, without_gradient(reference, least));
}

}  // namespace soybean
