#include "train/session.h"

#include <array>
#include <cmath>
#include <optional>
#include <span>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "engine/core/random.h"
#include "engine/core/text.h"
#include "engine/graph/print.h"
#include "models/settings_words.h"
#include "tiling/report/explain.h"
#include "tiling/report/plan_file.h"
#include "tiling/search/forecast.h"
#include "train/checkpoint.h"
#include "train/host_inputs.h"
#include "train/planning.h"
#include "train/ranks.h"
#include "train/rehearsal.h"
#include "train/runner.h"
#include "train/save_weights.h"
#include "train/self_test/self_test.h"
#include "train/verification.h"

namespace soybean {

/// A model's graphs with their plan, which points into them.
struct PlannedModel {
  ModelGraphs graphs;
  Planning planning;

  PlannedModel(ModelGraphs model, const Devices& devices, const PlanSettings& settings, const FoundTopology& topology)
      : graphs(model.precision() == devices.element_type() ? std::move(model)
                                                           : model.in_precision(devices.element_type())),
        planning(graphs, devices, settings, topology) {
    graphs.follow(planning.plan());
  }
};

struct Session::State {
  State(ModelGraphs graphs, Devices chosen, PlanSettings given, uint64_t first_seed, bool timed)
      : devices(std::move(chosen)),
        settings(std::move(given)),
        topology(choose_topology(settings, devices)),
        model(std::make_unique<PlannedModel>(std::move(graphs), devices, settings, topology)),
        seed(first_seed),
        runner(
            model->graphs, model->planning.plan(), [this] { return make_tested_backend(devices); },
            runner_options(timed)) {}

  RunnerOptions runner_options(bool timed) const {
    RunnerOptions options{timed, [this](int worker) { return model->planning.request.limit_of(worker); }};
    if (devices.memory_per_worker().empty()) return options;
    options.own_memory = [this](int worker) {
      return std::min(model->planning.request.limit_of(worker), devices.memory_per_worker()[worker]);
    };
    return options;
  }

  Job& job() const { return devices.job(); }

  /// Ranks that differ would hang, or train nonsense without a sign.
  void agree() {
    if (agreed || job().size() == 1) return;
    const auto& [graphs, planning] = *model;
    job().require_same("the recipe", fmt::format("{} and seed {}", recipe_in_words(graphs.recipe()), seed));
    job().require_same("the model", short_hash(Random::hash(to_string(*graphs.planned().graph))));
    const Plan& plan = planning.plan();
    std::string text = fmt::format("{}{}", format_plan(graphs.workload(), plan, ""), fmt::join(plan.alike, ""));
    // A pipeline's order of transfers goes by the machine.
    if (plan.stages() > 1) text += to_string(plan.machine.value());
    job().require_same("the plan", fmt::format("{} ({})", planning.name, short_hash(Random::hash(text))));
    agreed = true;
  }

  void load(const StartingWeights& weights) {
    agree();
    load_weights(weights, runner.executor());
    has_weights = true;
  }

  /// With the initial weights, if no others have been given.
  Executor& ready() {
    if (!has_weights) load({model->graphs.planned(), seed});
    return runner.executor();
  }

  StepOutput run(Mode mode, const Inputs& inputs, const StepState& state) {
    agree();
    const HostInputs feed(inputs, model->graphs, mode, job());
    runner.prepare({{mode, feed.samples()}});
    ready();
    return run({mode, feed.samples()}, feed, state);
  }

  StepOutput run(StepKind kind, const Feed& feed, const StepState& state) {
    runner.start(kind, state, feed);
    return runner.finish();
  }

  StepState next_step(double lr = 0) const { return {seed, runner.counts.steps + 1, lr}; }

  Devices devices;
  PlanSettings settings;
  FoundTopology topology;
  std::unique_ptr<PlannedModel> model;
  uint64_t seed;
  Runner runner;
  bool agreed = false;
  bool has_weights = false;
};

Session::Session(const ModelDefinition& model, const SessionSettings& settings)
    : Session(ModelGraphs(model, settings.recipe),
              Devices(settings.devices, process_job(static_cast<double>(settings.devices.timeout))), settings.planning,
              settings.seed) {}

Session::Session(ModelGraphs graphs, const Devices& devices, const PlanSettings& settings, uint64_t seed, bool timed)
    : state_(std::make_unique<State>(std::move(graphs), devices, settings, seed, timed)) {}

Session::Session(Session&& other) noexcept = default;
Session& Session::operator=(Session&& other) noexcept = default;
Session::~Session() = default;

int Session::rank() const { return state_->job().rank(); }
int Session::ranks() const { return state_->job().size(); }
std::string Session::graph() const { return to_string(*graphs().planned().graph); }
int64_t Session::steps() const { return state_->runner.counts.steps; }
const Devices& Session::devices() const { return state_->devices; }
const ModelGraphs& Session::graphs() const { return state_->model->graphs; }
const Planning& Session::planning() const { return state_->model->planning; }

Runner& Session::runner() {
  state_->agree();
  return state_->runner;
}

void Session::forget(int variant) {
  state_->runner.forget(variant);
  state_->model->graphs.forget(variant);
}

void Session::replan(ModelGraphs graphs) {
  auto planned = std::make_unique<PlannedModel>(std::move(graphs), devices(), state_->settings, state_->topology);
  state_->runner.follow(planned->graphs, planned->planning.plan());
  state_->model = std::move(planned);
  state_->agreed = false;
}

StateStore& Session::state() {
  state_->has_weights = true;
  return state_->runner.state();
}

void Session::set_steps(int64_t steps) { state_->runner.counts.steps = steps; }

void Session::set_seed(uint64_t seed) { state_->seed = seed; }

StepOutput Session::run(const StepKind& kind, const Feed& feed) { return state_->run(kind, feed, state_->next_step()); }

Rehearsal Session::rehearse(const StepKind& kind, const Feed& feed, const std::set<std::string>& checked) {
  // Its passes are not those of the run.
  const Runner::Unobserved unobserved(state_->runner);
  return soybean::rehearse(state_->runner, kind, state_->next_step(), feed, checked);
}

PlanSummary Session::plan() const {
  const Workload step = graphs().workload();
  const Plan& chosen = planning().plan();
  const Traffic traffic = predict_traffic(step, chosen);
  const Forecast forecast = Forecaster(step, planning().request).of(chosen, planning().planned.forecasts);
  PlanSummary summary{{}, traffic.total, forecast.timeline.seconds};
  for (int group = 0; group < std::ssize(chosen.splits); ++group) {
    const Group& info = step.graph->groups()[group];
    summary.ops.push_back({info.layer, info.op, layer_in_words(*step.graph, chosen, group), traffic.per_group[group]});
  }
  return summary;
}

StepOutput Session::step(const Inputs& inputs, double lr) {
  state_->agree();
  state_->job().require_same("the learning rate", fmt::format("{}", lr));
  if (!std::isfinite(lr)) throw InputError("the learning rate must be a finite number, not {}", lr);
  return state_->run(Mode::Training, inputs, state_->next_step(lr));
}

StepOutput Session::evaluate(const Inputs& inputs) { return state_->run(Mode::Evaluation, inputs, {}); }

NamedTensors Session::predict(const Inputs& inputs) { return state_->run(Mode::Prediction, inputs, {}).results; }

Verification Session::verify(const StartingWeights& weights, const Feed& feed, int64_t samples, double lr) {
  runner().vacate();
  Devices tested = devices();
  // Unless less is asked for, the step is held to float32's close bound.
  if (tested.precision() == Precision::Default) tested.set_precision(Precision::Fp32);
  return verify_step(graphs(), planning().plan(), tested.make_backend(), weights, feed, samples, {state_->seed, 1, lr},
                     tested.precision() == Precision::Tf32 && tested.kind() == Devices::Kind::Cuda);
}

Verification Session::verify(const Inputs& inputs, double lr) {
  Job& job = state_->job();
  state_->agree();
  const HostInputs feed(inputs, graphs(), Mode::Training, job);
  std::vector<Parameter> present = graphs().planned().parameters;
  for (Parameter& parameter : present) parameter.value = std::make_shared<HostTensor>(get(parameter.name));
  const Verification own = verify({std::move(present), state_->seed}, feed, feed.samples(), lr);

  std::vector<std::string> names;
  std::vector<double> numbers = {own.loss, own.reference_loss, static_cast<double>(own.bytes_sent), own.tolerance};
  const size_t first_error = numbers.size();
  for (const Difference& difference : own.differences) {
    names.push_back(difference.name);
    numbers.insert(numbers.end(), {difference.error, difference.unseen});
  }
  names = parse_names(job.all_gather(format_names(names), "verifying").front()).value();
  numbers.resize(first_error + 2 * names.size());
  broadcast(job, std::span(numbers), "verifying");
  Verification shared{numbers[0], numbers[1], {}, static_cast<int64_t>(numbers[2]), numbers[3]};
  for (size_t i = 0; i < names.size(); ++i)
    shared.differences.push_back({names[i], numbers[first_error + 2 * i], numbers[first_error + 2 * i + 1]});
  return shared;
}

HostTensor Session::get(const std::string& name) {
  const Parameter& parameter = graphs().planned().parameter(name);
  HostTensor value = state_->ready().state().read(parameter.name);
  if (!state_->job().leads()) value = HostTensor(parameter.shape);
  broadcast(state_->job(), std::span(value.values), "sharing a parameter");
  return value;
}

void Session::set(const std::string& name, const HostTensor& value) {
  const Parameter& parameter = graphs().planned().parameter(name);
  if (value.shape != parameter.shape || std::ssize(value.values) != volume(parameter.shape)) {
    throw InputError("'{}' must have shape {}, but has shape {} and {} values", name, to_string(parameter.shape),
                     to_string(value.shape), value.values.size());
  }
  state_->ready().state().write_from_leader(parameter.name, value);
}

void Session::save(const std::filesystem::path& path, ElementType type, const std::vector<std::string>& classes) {
  if (!is_floating(type)) throw InputError("weights are saved as float32 or bfloat16, not {}", name_of(type));
  save(path, WeightsOptions{classes, {}, type});
}

void Session::save(const std::filesystem::path& path, const WeightsOptions& options) {
  save_weights(path, graphs().planned(), state_->ready(), state_->runner.counts.microbatches, options);
}

void Session::save_average(const std::filesystem::path& path) {
  if (graphs().recipe().ema == 0 || steps() == 0)
    throw InputError("there is an average only after a step of a recipe with an ema");
  save(path, WeightsOptions{.averaged = true});
}

void Session::load(const StartingWeights& weights) { state_->load(weights); }

void Session::load(const std::filesystem::path& path) {
  const StartingWeights weights(graphs().planned(), state_->seed, path, false);
  // A value that is refused must be found before any is replaced.
  for (const Parameter& parameter : weights.parameters()) weights.value_of(parameter);
  load(weights);
}

void Session::save_checkpoint(const std::filesystem::path& path, const RunIdentity& run) {
  // Only training's programs hold the optimizer's state.
  if (steps() == 0) runner().prepare({{Mode::Training, graphs().recipe().batch}});
  Executor& executor = state_->ready();
  std::set<std::string> constants;
  for (const Parameter& parameter : graphs().planned().parameters) {
    if (parameter.is_constant) constants.insert(parameter.name);
  }
  soybean::save_checkpoint(path, run, steps(), state_->runner.counts.microbatches, executor, constants);
}

void Session::save_checkpoint(const std::filesystem::path& path) {
  save_checkpoint(
      path, {{}, graphs().recipe().batch, "", {}, state_->seed, false, persistent_shapes(*graphs().planned().graph)});
}

void Session::restore(const Checkpoint* checkpoint) {
  Executor& executor = runner().executor();
  const StartingWeights own(graphs().planned(), state_->seed);
  for (const auto& [name, shape] : persistent_shapes(*graphs().planned().graph)) {
    // Only a constant of the model may be missing.
    executor.state().write_from_leader(name, checkpoint == nullptr ? HostTensor()
                                             : checkpoint->has(name, shape)
                                                 ? checkpoint->tensors().read(name)
                                                 : own.value_of(graphs().planned().parameter(name)));
  }
  std::array<uint64_t, 3> numbers{};
  if (checkpoint != nullptr)
    numbers = {static_cast<uint64_t>(checkpoint->step()), static_cast<uint64_t>(checkpoint->microbatches()),
               checkpoint->run().seed};
  broadcast(state_->job(), std::span<uint64_t>(numbers), "resuming");
  state_->runner.counts = {static_cast<int64_t>(numbers[0]), static_cast<int64_t>(numbers[1])};
  state_->seed = numbers[2];
  state_->has_weights = true;
}

void Session::resume(const std::filesystem::path& path) {
  state_->agree();
  std::optional<Checkpoint> checkpoint;
  on_leader(
      state_->job(), [&] { checkpoint.emplace(path).require_tensors(graphs().planned()); }, "reading a checkpoint");
  runner().prepare({{Mode::Training, graphs().recipe().batch}});
  restore(checkpoint ? &*checkpoint : nullptr);
}

}  // namespace soybean
