#include "train/save_weights.h"

#include "engine/core/random.h"
#include "engine/core/text.h"
#include "models/weights_export.h"
#include "train/state_writer.h"

namespace soybean {

void load_weights(const StartingWeights& weights, Executor& executor) {
  // Each rank reads its own file, and a stale copy on one machine would spoil the run without a sign.
  const bool compares = executor.job().size() > 1;
  Random hash(0);
  for (const Parameter& parameter : weights.parameters()) {
    const HostTensor value = weights.value_of(parameter);
    executor.state().write(parameter.name, value);
    if (!compares || !weights.is_stored(parameter)) continue;
    hash = hash.fork(std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(value.values.data()), value.values.size() * sizeof(float)}));
  }
  if (compares) executor.job().require_same("the weights", short_hash(hash.bits(0)));
}

void save_weights(const std::filesystem::path& path, const Network& network, Executor& executor, int64_t microbatches,
                  const WeightsOptions& options) {
  SafetensorsContents contents{stored_shapes(network), {}, options.metadata, false, options.type};
  std::set<std::string> states;
  for (const int id : network.graph->tensors_of(TensorKind::State)) states.insert(network.graph->tensor(id).name);
  std::map<std::string, std::string> sources;
  for (const Parameter& parameter : network.parameters) {
    const std::string average = parameter.name + "." + kAverageState;
    for (const std::string& name : names_of(parameter))
      sources[name] = options.averaged && states.contains(average) ? average : parameter.name;
  }
  for (const std::string& counter : network.counters) contents.counters[counter] = microbatches;
  if (!options.classes.empty()) contents.metadata["classes"] = format_names(options.classes);
  StateWriter(path, StateWriter::Layout::OneFile, {contents, sources}, &executor.state(), executor.job()).write();
}

}  // namespace soybean
