#include "soybean/trainer.h"

#include <algorithm>
#include <span>

#include "data/batch.h"
#include "engine/runtime/cuda_backend.h"
#include "models/weights.h"
#include "tiling/cost/traffic.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/topology.h"
#include "tiling/report/explain.h"
#include "tiling/search/forecast.h"
#include "tiling/search/planner.h"
#include "train/save_weights.h"

namespace soybean {
namespace {

constexpr int kTrainingProgram = 0;
constexpr int kPredictionProgram = 1;

/// A model of one nameless layer, which names its own parts.
Model as_model(const ModelFunction& forward, const Settings& settings) {
  if (settings.input.size() != 1 && settings.input.size() != 3)
    throw InputError("the input must be [c, h, w] or [features], not {}", to_string(settings.input));
  const auto build = [forward](const Tensors& inputs, LayerContext& context) {
    Builder builder(inputs[0].graph(), context);
    const Tensor scores = forward(inputs[0], builder);
    if (!scores) throw InputError("it returned no tensor");
    return scores;
  };
  Model model;
  model.name = "the model";
  model.input = settings.input;
  model.layers = {{"", "function", "the model", build, {}, {-1}}};
  model.optimizer = settings.optimizer;
  return model;
}

struct SummarisedPlan {
  Plan plan;
  PlanSummary summary;
};

SummarisedPlan plan_graph(const Graph& graph, const Settings& settings) {
  const int64_t devices = settings.gpus.empty() ? settings.cpu_workers : std::ssize(settings.gpus);
  if (devices < 1 || devices > kMaxDevices)
    throw InputError("there must be 1 to {} devices, not {}", kMaxDevices, devices);
  const Topology topology = read_topology(!settings.topology.empty() ? settings.topology
                                          : settings.gpus.empty()    ? "cpu"
                                                                     : "pcie-8");
  const auto count = static_cast<int>(devices);
  PlanRequest request{settings.topology.empty() ? factor_devices(count) : topology.cuts(count),
                      Strategy::parse(settings.strategy), Search::Auto, Objective::Time};
  request.machine = topology.machine(request.cuts);
  const Plan plan = make_plan(graph, request).plan;
  const Traffic traffic = predict_traffic(graph, plan);
  PlanSummary summary{{}, traffic.total, Forecast(graph, request).timeline(plan).seconds};
  for (int group = 0; group < std::ssize(graph.groups()); ++group) {
    summary.ops.push_back({graph.groups()[group].layer, graph.groups()[group].op, split_in_words(graph, plan, group),
                           traffic.per_group[group]});
  }
  return {plan, summary};
}

/// The samples from `first` on. Past their end it gives zeros.
class HostFeed final : public Feed {
 public:
  HostFeed(const HostTensor& samples, int64_t first, std::span<const int64_t> labels = {})
      : samples_(samples), first_(first), labels_(labels) {}

  void fill(const std::string& name, const Box& box, ElementPointer target) const override {
    auto* tile = target.as<float>();
    const Range rows = box[0];
    if (name == kLabelsInput) {
      std::copy(labels_.begin() + rows.begin, labels_.begin() + rows.end, target.as<int32_t>());
      return;
    }
    Box there = box;
    there[0] = intersect({first_ + rows.begin, first_ + rows.end}, {0, samples_.shape[0]});
    samples_.read_tile(there, tile);
    std::fill(tile + there.volume(), tile + box.volume(), 0.0F);
  }

 private:
  const HostTensor& samples_;
  int64_t first_;
  std::span<const int64_t> labels_;
};

void require_shape(std::string_view what, const HostTensor& tensor, const Shape& shape) {
  if (tensor.shape == shape && std::ssize(tensor.values) == volume(shape)) return;
  throw InputError("{} must have shape {}, but has shape {} and {} values", what, to_string(shape),
                   to_string(tensor.shape), tensor.values.size());
}

void require_samples(const HostTensor& samples, int64_t count, Shape input) {
  input.insert(input.begin(), count);
  require_shape("the batch of samples", samples, input);
}

}  // namespace

bool Builder::training() const { return context_.training(); }

void Builder::layer(const std::string& name) { graph_.begin_layer(layer_ = name); }

std::string Builder::claim(const std::string& name) const {
  std::string full = layer_.empty() ? name : layer_ + "." + name;
  if (std::ranges::any_of(graph_.tensors(), [&](const TensorInfo& tensor) { return tensor.name == full; })) {
    throw InputError("there is a tensor '{}' already; call layer() with a new name first", full);
  }
  return full;
}

Tensor Builder::parameter(const std::string& name, const Shape& shape, double deviation, double mean) {
  return context_.parameter(claim(name), shape, deviation, mean);
}

Tensor Builder::statistic(const std::string& name, const Shape& shape, double value) {
  return context_.statistic(claim(name), shape, value);
}

PlanSummary plan_model(const ModelFunction& forward, const Settings& settings) {
  return plan_graph(*build_network(as_model(forward, settings), settings.batch).graph, settings).summary;
}

struct Trainer::State {
  Settings settings;
  Network network;
  PlanSummary summary;
  std::unique_ptr<Executor> executor;
  int64_t steps = 0;

  const Parameter& find(const std::string& name) const {
    std::vector<std::string> names;
    for (const Parameter& parameter : network.parameters) {
      if (names.emplace_back(parameter.name) == name) return parameter;
    }
    throw InputError("the model has no parameter '{}'; {}", name, suggest(name, names));
  }
};

Trainer::Trainer(const ModelFunction& forward, const Settings& settings) {
  const Model model = as_model(forward, settings);
  Network network = build_network(model, settings.batch);
  const Network predicting = build_network(model, settings.batch, Mode::Prediction);
  if (!std::ranges::equal(network.parameters, predicting.parameters, {}, &Parameter::name, &Parameter::name)) {
    throw InputError("the model must add the same parameters whether it is training or not");
  }
  const auto [plan, summary] = plan_graph(*network.graph, settings);
  std::vector<Program> programs = {lower(*network.graph, plan),
                                   lower(*predicting.graph, carry_over(plan, *network.graph, *predicting.graph))};
  auto executor =
      std::make_unique<Executor>(settings.gpus.empty() ? make_cpu_backend(settings.cpu_workers, settings.threads)
                                                       : make_cuda_backend(settings.gpus, {}),
                                 std::move(programs));
  load_weights(StartingWeights(network, settings.seed), *executor);
  state_ = std::make_unique<State>(State{settings, std::move(network), summary, std::move(executor)});
}

Trainer::Trainer(Trainer&& other) noexcept = default;
Trainer& Trainer::operator=(Trainer&& other) noexcept = default;
Trainer::~Trainer() = default;

const PlanSummary& Trainer::plan() const { return state_->summary; }

StepSummary Trainer::step(const HostTensor& samples, const std::vector<int64_t>& labels, double lr) {
  const Settings& settings = state_->settings;
  const int64_t classes = state_->network.classes();
  require_samples(samples, settings.batch, settings.input);
  if (std::ssize(labels) != settings.batch || std::ranges::min(labels) < 0 || std::ranges::max(labels) >= classes) {
    throw InputError("a step needs {} labels, each from 0 to {}", settings.batch, classes - 1);
  }
  state_->executor->start(kTrainingProgram, {settings.seed, ++state_->steps, lr}, HostFeed(samples, 0, labels));
  const StepResult& result = state_->executor->finish();
  return {result.results[0].values[0], result.bytes_sent};
}

HostTensor Trainer::predict(const HostTensor& samples) {
  const int64_t count = samples.shape.empty() ? 0 : samples.shape[0];
  require_samples(samples, count, state_->settings.input);
  HostTensor scores({count, state_->network.classes()});
  for (int64_t first = 0; first < count; first += state_->settings.batch) {
    state_->executor->start(kPredictionProgram, {}, HostFeed(samples, first));
    const std::vector<float>& batch = state_->executor->finish().results[0].values;
    const int64_t done = first * scores.shape[1];
    std::copy_n(batch.begin(), std::min(std::ssize(batch), std::ssize(scores.values) - done),
                scores.values.begin() + done);
  }
  return scores;
}

HostTensor Trainer::get(const std::string& name) { return state_->executor->read(state_->find(name).name); }

void Trainer::set(const std::string& name, const HostTensor& value) {
  require_shape("'" + name + "'", value, state_->find(name).shape);
  state_->executor->write(name, value);
}

void Trainer::save(const std::filesystem::path& path) {
  save_weights(path, state_->network, *state_->executor, {}, state_->steps);
}

void Trainer::load(const std::filesystem::path& path) {
  load_weights(StartingWeights(state_->network, 0, path, false), *state_->executor);
}

}  // namespace soybean
