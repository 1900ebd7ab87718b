#include "soybean/trainer.h"

#include <algorithm>
#include <string_view>

#include "models/classifier.h"
#include "models/weights.h"
#include "train/runner.h"
#include "train/session.h"

namespace soybean {
namespace {

/// A Trainer's weights have PyTorch's count beside each running mean, with no call to `Builder::counter`.
void count_batch_norms(Builder& builder, const Graph& graph) {
  const std::string_view role = "running_mean";
  for (const int id : graph.tensors_of(TensorKind::Parameter)) {
    const TensorInfo& info = graph.tensor(id);
    if (!info.learned && info.name.ends_with(role))
      builder.counter(info.name.substr(0, info.name.size() - role.size()) + "num_batches_tracked");
  }
}

Session make_session(const ModelFunction& forward, const Settings& settings) {
  if (settings.input.size() != 1 && settings.input.size() != 3)
    throw InputError("the input must be [c, h, w] or [features], not {}", to_string(settings.input));
  const ModelDefinition model = define_classifier(settings.input, [forward](Tensor samples, Builder& builder) {
    const Tensor scores = forward(samples, builder);
    count_batch_norms(builder, samples.graph());
    return scores;
  });
  PlanSettings planning{settings.strategy};
  if (!settings.topology.empty()) planning.topology = settings.topology;
  Recipe recipe{.batch = settings.batch};
  std::visit([&](const auto& optimizer) { recipe.optimizer = optimizer; }, settings.optimizer);
  return {ModelGraphs(model, recipe), Devices(settings.cpu_workers, settings.threads, settings.gpus), planning,
          settings.seed};
}

void require_samples(const HostTensor& samples, int64_t count, Shape shape) {
  shape.insert(shape.begin(), count);
  if (samples.shape == shape && std::ssize(samples.values) == volume(shape)) return;
  throw InputError("the batch of samples must have shape {}, but has shape {} and {} values", to_string(shape),
                   to_string(samples.shape), samples.values.size());
}

}  // namespace

PlanSummary plan_model(const ModelFunction& forward, const Settings& settings) {
  return make_session(forward, settings).plan();
}

struct Trainer::State {
  Settings settings;
  Session session;
  PlanSummary summary = session.plan();

  int64_t classes() const {
    const Network& network = session.graphs().network({Mode::Prediction, settings.batch});
    return network.graph->tensor(network.graph->results()[network.results.at(kScoresResult).place]).shape[1];
  }
};

Trainer::Trainer(const ModelFunction& forward, const Settings& settings)
    : state_(std::make_unique<State>(State{settings, make_session(forward, settings)})) {
  // With both programs made now, no later call can run out of memory.
  Session& session = state_->session;
  session.runner().prepare({{Mode::Training, settings.batch}, {Mode::Prediction, settings.batch}});
  session.load(StartingWeights(session.graphs().planned(), settings.seed));
}

Trainer::Trainer(Trainer&& other) noexcept = default;
Trainer& Trainer::operator=(Trainer&& other) noexcept = default;
Trainer::~Trainer() = default;

const PlanSummary& Trainer::plan() const { return state_->summary; }

StepSummary Trainer::step(const HostTensor& samples, const std::vector<int64_t>& labels, double lr) {
  const Settings& settings = state_->settings;
  const int64_t classes = state_->classes();
  require_samples(samples, settings.batch, settings.input);
  if (std::ssize(labels) != settings.batch || std::ranges::min(labels) < 0 || std::ranges::max(labels) >= classes) {
    throw InputError("a step needs {} labels, each from 0 to {}", settings.batch, classes - 1);
  }
  const std::vector<int32_t> narrow(labels.begin(), labels.end());
  const StepOutput output =
      state_->session.step({{kSamplesInput, samples}, {kLabelsInput, TensorView({settings.batch}, narrow)}}, lr);
  return {output.loss, output.bytes_sent};
}

HostTensor Trainer::predict(const HostTensor& samples) {
  const Settings& settings = state_->settings;
  const int64_t count = samples.shape.empty() ? 0 : samples.shape[0];
  require_samples(samples, count, settings.input);
  HostTensor scores({count, state_->classes()});
  // A short last batch is filled up, so that it needs no program of its own.
  Shape shape = samples.shape;
  shape[0] = settings.batch;
  HostTensor batch(shape);
  const int64_t each = volume(settings.input);
  for (int64_t first = 0; first < count; first += settings.batch) {
    const int64_t taken = std::min(settings.batch, count - first);
    std::fill(std::copy_n(samples.values.begin() + first * each, taken * each, batch.values.begin()),
              batch.values.end(), 0.0F);
    const NamedTensors results = state_->session.predict({{kSamplesInput, batch}});
    std::copy_n(results.at(kScoresResult).values.begin(), taken * scores.shape[1],
                scores.values.begin() + first * scores.shape[1]);
  }
  return scores;
}

HostTensor Trainer::get(const std::string& name) { return state_->session.get(name); }
void Trainer::set(const std::string& name, const HostTensor& value) { state_->session.set(name, value); }
void Trainer::save(const std::filesystem::path& path) { state_->session.save(path); }
void Trainer::load(const std::filesystem::path& path) { state_->session.load(path); }

}  // namespace soybean
