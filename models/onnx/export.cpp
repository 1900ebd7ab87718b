#include "models/onnx/export.h"

#include <algorithm>

#include "engine/core/error.h"
#include "models/classifier.h"
#include "models/onnx/import.h"
#include "models/onnx/inspect.h"
#include "models/onnx/writing.h"

namespace soybean {
namespace {

constexpr const char* kExportElsewhere = "Load its model.safetensors in PyTorch, and export it from there.";

/// Declares the file's input in the model's own layout, and returns the name of our samples.
std::string add_input(const Model& model, OnnxFile& file) {
  Shape shape = model.imported ? model.imported->own_input : model.input;
  const bool lacks_channels = shape.size() == 2;
  shape.insert(shape.begin(), -1);
  file.inputs.push_back({"input", shape});
  if (lacks_channels) {
    file.nodes.push_back(constant_node("channel axis", {{1}, true, {}, {1}}));
    file.nodes.push_back({"Unsqueeze", {"input", "channel axis"}, {"channels first"}, {}, "channels first"});
  } else if (model.imported && model.imported->channels_last) {
    file.nodes.push_back({"Transpose", {"input"}, {"channels first"}, {{"perm", Shape{0, 3, 1, 2}}}, "channels first"});
  }
  return file.nodes.empty() ? "input" : "channels first";
}

void add_parameters(const StartingWeights& weights, OnnxFile& file) {
  for (const Parameter& parameter : weights.parameters()) {
    OnnxTensor value{parameter.shape, false, weights.value_of(parameter).values};
    if (parameter.is_constant) {
      file.nodes.push_back(constant_node(parameter.name, std::move(value)));
    } else {
      file.initializers[parameter.name] = std::make_shared<OnnxTensor>(std::move(value));
    }
  }
}

void add_metadata(const Model& model, const StartingWeights& weights, OnnxFile& file) {
  const std::vector<std::string> classes = weights.classes(model.class_names());
  if (!classes.empty()) file.metadata["classes"] = format_names(classes);
  if (const YamlNode* data = model.file.find("data")) file.metadata[kOnnxDataKey] = format_yaml(*data);
  if (model.loss.kind != Loss::Kind::CrossEntropy) file.metadata[kOnnxLossKey] = model.loss.name();
}

}  // namespace

OnnxFile export_onnx(const Model& model, const StartingWeights& weights) {
  if (!model.takes_samples() || model.hugging_face() != nullptr)
    throw InputError("{} cannot be written as ONNX. {}", model.name, kExportElsewhere);
  // With two samples, no dimension that has the batch can pass for an extent of 1.
  const Network network = build_network(model, 2, Mode::Prediction);
  OnnxFile file{17, std::string(kOnnxProducer), {}, {}, {}, {}, {}};
  Writing writing(network, file, add_input(model, file));
  add_parameters(weights, file);
  add_metadata(model, weights, file);
  try {
    for (const Group& group : network.graph->groups()) writing.write(group);
  } catch (const InputError& error) {
    throw InputError("{} cannot be written as ONNX, since it has {}. {}", model.name, error.what(), kExportElsewhere);
  }
  const Tensor scores(*network.graph, network.graph->results()[network.results.at(kScoresResult).place]);
  file.nodes.push_back({"Identity", {writing.name_of(scores)}, {"scores"}, {}, "scores"});
  file.outputs.push_back({"scores", scores.shape()});
  file.outputs.front().shape.front() = -1;
  std::vector<OnnxNode> needed;
  for (const OnnxNode* node : live_nodes(file)) needed.push_back(*node);
  file.nodes = std::move(needed);
  return file;
}

}  // namespace soybean
