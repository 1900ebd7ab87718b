#include "models/weights_export.h"

#include <vector>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "engine/core/file.h"

namespace soybean {

std::map<std::string, Shape> stored_shapes(const Network& network) {
  std::map<std::string, Shape> shapes;
  for (const Parameter& parameter : network.parameters) {
    if (parameter.is_constant) continue;
    for (const std::string& name : names_of(parameter))
      shapes[name] = parameter.stored_shape.empty() ? parameter.shape : parameter.stored_shape;
  }
  return shapes;
}

int64_t export_weights(const std::filesystem::path& folder, const Network& network, const StartingWeights& weights,
                       ElementType type, int64_t shard_bytes) {
  // A checkpoint has more, which is of its run and not of its weights.
  Metadata metadata = weights.metadata();
  std::erase_if(metadata,
                [](const auto& entry) { return entry.first != "classes" && !entry.first.starts_with("soybean."); });
  std::vector<SafetensorsContents> shards = {{{}, {}, metadata, false, type}};
  for (const std::string& counter : network.counters) shards.front().counters[counter] = weights.count_of(counter);
  int64_t in_shard = 0;
  int64_t total = 0;
  for (const auto& [name, shape] : stored_shapes(network)) {
    const int64_t bytes = volume(shape) * element_bytes(type);
    if (in_shard > 0 && bytes > shard_bytes - in_shard) {
      shards.push_back({{}, {}, {}, false, type});
      in_shard = 0;
    }
    shards.back().shapes[name] = shape;
    in_shard += bytes;
    total += bytes;
  }

  nlohmann::json index = {{"metadata", {{"total_size", total}}}};
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string file = shards.size() == 1 ? "model.safetensors"
                                                : fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    write_safetensors(folder / file, shards[i], [&](const std::string& name) {
      HostTensor value = weights.value_of(network.parameter(name));
      value.shape = shards[i].shapes.at(name);
      return value;
    });
    for (const auto& [name, shape] : shards[i].shapes) index["weight_map"][name] = file;
    for (const auto& [name, count] : shards[i].counters) index["weight_map"][name] = file;
  }
  // The index comes last, so that a folder with one is whole.
  if (shards.size() > 1) write_text_file(folder / "model.safetensors.index.json", index.dump(2) + "\n");
  return std::ssize(shards);
}

}  // namespace soybean
