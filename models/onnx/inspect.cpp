#include "models/onnx/inspect.h"

#include <algorithm>

namespace soybean {
namespace {

/// ONNX's image operators take channels first, so a channels-last file moves them before it does much else.
bool moves_channels_first(const OnnxFile& file) {
  const Shape& shape = file.inputs.front().shape;
  const bool looks_last = shape[3] <= 4 && shape[1] > 4;
  std::set<std::string> unmoved = {file.inputs.front().name};
  for (const OnnxNode& node : file.nodes) {
    if (node.outputs.empty() ||
        std::ranges::none_of(node.inputs, [&](const std::string& input) { return unmoved.contains(input); }))
      continue;
    if (node.op == "Transpose")
      return node.attributes.contains("perm") && node.attributes.at("perm") == OnnxAttribute(Shape{0, 3, 1, 2});
    if (node.op == "Reshape" || node.op == "Flatten") return looks_last;
    if (node.op == "Conv" || node.op == "BatchNormalization" || node.op.ends_with("Pool")) return false;
    if (node.op != "Shape") unmoved.insert(node.outputs.front());
  }
  return looks_last;
}

std::string sign_of_inference(const OnnxFile& file, const ImportedModel& model) {
  constexpr int64_t kWideLayer = 1024;
  bool has_batch_norm = false;
  for (const OnnxNode& node : file.nodes) {
    if (node.op == "Dropout") return "";
    if (node.op != "BatchNormalization") continue;
    has_batch_norm = true;
    if (node.outputs.size() > 1) return "";
  }
  if (has_batch_norm) return "its batch norms are in evaluation mode, so any dropout is gone";
  int64_t unbiased = 0;
  int64_t wide = 0;
  for (const Layer& layer : model.layers) {
    if (layer.type == "linear" && model.weights.at(layer.name_of("weight")).shape[0] >= kWideLayer &&
        &layer != &model.layers.back())
      ++wide;
    if (layer.type != "conv") continue;
    if (layer.name_of("weight").starts_with("onnx::Conv") || layer.name_of("bias").ends_with(".weight_bias")) {
      return "batch norm is folded into its convolutions, and names are lost";
    }
    unbiased += layer.names.contains("bias") ? 0 : 1;
  }
  if (unbiased > 1) return "its convolutions have neither biases nor batch norm, which were probably folded away";
  // That exporter's names for nodes.
  if (!file.nodes.empty() && file.nodes.back().name.starts_with("node_"))
    return "the default exporter folds away any batch norm and dropout";
  return wide > 0 ? "its wide linear layers have no dropout, which was probably dropped" : "";
}

}  // namespace

std::vector<const OnnxNode*> live_nodes(const OnnxFile& file) {
  std::set<std::string> needed = {file.outputs.front().name};
  std::vector<const OnnxNode*> nodes;
  for (size_t i = file.nodes.size(); i-- > 0;) {
    const OnnxNode* node = &file.nodes[i];
    if (std::ranges::none_of(node->outputs,
                             [&](const std::string& output) { return !output.empty() && needed.contains(output); }))
      continue;
    needed.insert(node->inputs.begin(), node->inputs.end());
    nodes.push_back(node);
  }
  return {nodes.rbegin(), nodes.rend()};
}

OnnxInput find_input(const OnnxFile& file, const std::string& source) {
  const OnnxValue& input = file.inputs.front();
  const Shape sample(input.shape.begin() + (input.shape.empty() ? 0 : 1), input.shape.end());
  if (!input.is_real || sample.empty() || sample.size() > 3 || std::ranges::count(sample, -1) > 0) {
    throw InputError(
        "{}: its input '{}' has shape {}, but must be floating-point images or vectors of a fixed size. Export it with "
        "only the batch dynamic.",
        source, input.name, to_string(input.shape));
  }
  if (sample.size() == 1) return {sample, false, {-1, sample, {0}}};
  if (sample.size() == 2) return {{1, sample[0], sample[1]}, false, {-1, sample, {1, 2}}};
  if (moves_channels_first(file)) return {{sample[2], sample[0], sample[1]}, true, {-1, sample, {1, 2, 0}}};
  return {sample, false, {-1, sample, {0, 1, 2}}};
}

std::string inference_warning(const OnnxFile& file, const ImportedModel& model) {
  const auto is_keras_batch_norm = [](const auto& initializer) {
    return initializer.first.find("/batchnorm/") != std::string::npos;
  };
  if (file.producer == "tf2onnx" && std::ranges::any_of(file.initializers, is_keras_batch_norm)) {
    return "the model was exported for inference: its batch norms will train as plain scales and biases, and any "
           "dropout is gone";
  }
  const std::string sign = file.producer == "pytorch" ? sign_of_inference(file, model) : "";
  return sign.empty() ? ""
                      : "the model looks exported for inference: " + sign +
                            ". To train the real one, export it with dynamo=False, "
                            "training=torch.onnx.TrainingMode.TRAINING and do_constant_folding=False.";
}

}  // namespace soybean
