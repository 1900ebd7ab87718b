#include "apps/choose.h"

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "models/yaml/model_file.h"
#include "ops/loss/cross_entropy.h"
#include "tiling/report/explain.h"
#include "tiling/report/plan_file.h"

namespace soybean {
namespace {

/// The position of a flag's value among `words`.
template <typename Enum>
Enum choose_word(std::string_view flag, const std::string& value, const std::vector<std::string>& words) {
  const auto found = std::find(words.begin(), words.end(), value);
  if (found == words.end()) throw InputError("{} cannot be '{}'; {}", flag, value, suggest(value, words));
  return static_cast<Enum>(found - words.begin());
}

/// A topology has a say only if it was asked for, and if its slowest cuts are those between the ranks.
Cuts choose_cuts(const Options& options, const DeviceChoice& devices, const Topology& topology) {
  if (!options.topology) return devices.cuts();
  Cuts cuts = topology.cuts(devices.count());
  int parts = 1;
  for (size_t cut = 0; parts < devices.job().size(); ++cut) parts *= cuts[cut];
  return parts == devices.job().size() ? cuts : devices.cuts();
}

/// A layer's `split` fixes that of its first op.
Pins find_pins(const Model& model, const Graph& graph, const Cuts& cuts) {
  Pins pins;
  const std::vector<Group>& groups = graph.groups();
  for (const Layer& layer : model.layers) {
    if (layer.split.empty()) continue;
    const auto first =
        std::find_if(groups.begin(), groups.end(), [&](const Group& group) { return group.layer == layer.name; });
    try {
      // Dropout does nothing in evaluation.
      if (first == groups.end() && graph.tensors_of(TensorKind::Constant).empty()) continue;
      if (first == groups.end()) throw InputError("it does nothing here, so it has no split");
      const auto group = static_cast<int>(first - groups.begin());
      pins[group] = split_from_words(graph, group, layer.split, cuts);
    } catch (const InputError& error) {
      throw InputError("{}: {} '{}': {}", layer.origin, layer.type, layer.name, error.what());
    }
  }
  return pins;
}

}  // namespace

Model choose_model(const Options& options, bool has_data) {
  YamlNode file = open_model_file(options.model);
  for (const std::string& text : options.overrides) {
    const size_t equals = text.find('=');
    if (equals == std::string::npos || equals + 1 == text.size()) {
      throw InputError("--set {}: give KEY=VALUE, as in --set train.optimizer.momentum=0.8", text);
    }
    override_yaml(file, text.substr(0, equals), text.substr(equals + 1), "--set " + text);
  }
  if (options.batch) override_yaml(file, "train.batch", std::to_string(*options.batch), "--batch");
  if (options.epochs) override_yaml(file, "train.epochs", std::to_string(*options.epochs), "--epochs");
  if (options.lr) override_yaml(file, "train.optimizer.lr", *options.lr, "--lr");
  if (!options.freeze.empty()) {
    override_yaml(file, "train.freeze", "[]", "--freeze");
    for (const std::string& pattern : options.freeze) {
      file.find("train")->find("freeze")->items.push_back({YamlNode::Kind::Scalar, "--freeze", "", pattern, {}});
    }
  }
  Model model = read_model(std::move(file));

  if (!options.classes || (options.classes == "auto" && has_data)) return model;
  if (options.classes == "auto") throw InputError("--classes auto needs real data to count them in; give a number");
  const int64_t classes = parse_integer(*options.classes).value_or(0);
  if (classes < 1 || classes > kMaxClasses) {
    throw InputError("--classes must be auto or a whole number from 1 to {}, not '{}'", kMaxClasses, *options.classes);
  }
  return with_classes(model, classes);
}

void refuse_one_score(const Model& model, const Network& network) {
  if (!model.imported || network.classes() > 1 || model.file.find("classes") != nullptr) return;
  throw InputError(
      "{} gives one number for each sample, and a softmax needs a score for each class. For a yes-or-no "
      "model, train it with --classes 2.",
      model.name);
}

StartingWeights choose_weights(const Options& options, const Network& network) {
  if (!options.weights) return {network, options.seed};
  return {network, options.seed, *options.weights, options.classes.has_value()};
}

Topology choose_topology(const Options& options, const DeviceChoice& devices) {
  if (options.topology) return read_topology(*options.topology);
  const bool cpu = devices.kind() == DeviceChoice::Kind::Cpu;
  Topology topology = read_topology(cpu ? "cpu" : "pcie-8");
  // NCCL joins the GPUs of one machine directly, whichever ranks have them.
  const int parts =
      cpu || devices.count() % devices.job().machines() != 0 ? devices.job().size() : devices.job().machines();
  if (parts == 1) return topology;
  // A plan made for a slow link loses little on a fast one, and the other way round it can lose everything.
  const Link network =
      cpu ? Link{"1 Gbit/s Ethernet", parts, 120e6, 100e-6} : Link{"10 Gbit/s Ethernet", parts, 1.2e9, 60e-6};
  return topology.behind(network, devices.count() / parts);
}

PlanRequest choose_request(const Options& options, const DeviceChoice& devices, const Model& model,
                           const Graph& graph) {
  const Topology topology = choose_topology(options, devices);
  PlanRequest request{choose_cuts(options, devices, topology), Strategy::parse(options.strategy),
                      choose_word<Search>("--search", options.search, {"auto", "exact", "recursive"}),
                      choose_word<Objective>("--objective", options.objective, {"time", "bytes"})};
  request.machine = topology.machine(request.cuts);
  request.pins = find_pins(model, graph, request.cuts);
  const bool gpus = devices.kind() == DeviceChoice::Kind::Any ? topology.processor.kind == DeviceKind::Gpu
                                                              : devices.kind() == DeviceChoice::Kind::Cuda;
  request.input_slots = gpus ? 2 : 1;
  request.memory_limit = devices.memory_per_worker();
  if (options.memory_limit) {
    request.memory_limit = parse_bytes(*options.memory_limit);
    if (!request.memory_limit)
      throw InputError("--memory-limit must be a size such as 512MiB or 16GB, not '{}'", *options.memory_limit);
  }
  return request;
}

Planned choose_plan(const Options& options, const DeviceChoice& devices, const Graph& graph, PlanRequest& request) {
  if (!options.plan) return make_plan(graph, request);
  Plan plan = read_plan(*options.plan, graph);
  if (plan.devices() != devices.count()) {
    throw InputError("cannot use the plan {}: it was made for {}, and this run has {}. Change --devices.",
                     *options.plan, plural(plan.devices(), "device"), devices.count());
  }
  request.cuts = plan.cuts;
  request.machine = choose_topology(options, devices).machine(plan.cuts);
  require_fit(graph, plan, request, "saved");
  return {std::move(plan)};
}

std::string plan_name(const Options& options) { return options.plan ? "saved" : options.strategy; }

}  // namespace soybean
