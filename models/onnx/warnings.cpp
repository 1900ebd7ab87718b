#include "models/onnx/warnings.h"

#include <algorithm>
#include <set>

#include "engine/core/text.h"
#include "models/onnx/inspect.h"

namespace soybean {
namespace {

/// Only a plain network's layers say what it should have had.
std::string sign_of_inference(const OnnxFile& file, const std::vector<Parameter>& parameters, bool is_plain) {
  constexpr int64_t kWideLayer = 1024;
  constexpr const char* kFoldedSign = "batch norm is folded into its convolutions, and names are lost";
  bool has_batch_norm = false;
  bool has_dropout = false;
  for (const OnnxNode& node : file.nodes) {
    has_dropout = has_dropout || node.op == "Dropout";
    if (node.op != "BatchNormalization") continue;
    has_batch_norm = true;
    if (node.outputs.size() > 1) return "";
  }
  // The default exporter folds batch norm even where it keeps dropout, as for a model that is in training mode.
  if (has_dropout && (has_batch_norm || !is_from_dynamo(file))) return "";
  if (has_batch_norm) return "its batch norms are in evaluation mode, so any dropout is gone";

  const auto is_folded_filter = [](const auto& entry) { return entry.first.starts_with("onnx::Conv"); };
  if (std::ranges::any_of(file.initializers, is_folded_filter)) return kFoldedSign;
  int64_t convolutions = 0;
  int64_t unbiased = 0;
  for (const OnnxNode& node : file.nodes) {
    if (node.op != "Conv" || !is_plain) continue;
    if (node.has_input(2) && node.inputs[2].ends_with(".weight_bias")) return kFoldedSign;
    ++convolutions;
    unbiased += node.has_input(2) ? 0 : 1;
  }
  const auto is_wide = [](const Parameter& parameter) {
    return parameter.shape.size() == 2 && parameter.shape[0] >= kWideLayer && !parameter.follows_classes;
  };
  if (unbiased > 1) return "its convolutions have neither biases nor batch norm, which were probably folded away";
  if (has_dropout) return convolutions > 0 ? "the default exporter folds away any batch norm" : "";
  if (is_from_dynamo(file)) return "the default exporter folds away any batch norm and dropout";
  return is_plain && std::ranges::any_of(parameters, is_wide)
             ? "its wide linear layers have no dropout, which was probably dropped"
             : "";
}

/// The entries of a PyTorch state dict that did not become parameters.
std::vector<std::string> lost_tensors(const OnnxFile& file, const std::set<std::string>& saved) {
  std::vector<std::string> lost;
  for (const auto& [name, tensor] : file.initializers) {
    if (!tensor || tensor->is_integer || saved.contains(printable(name))) continue;
    // The default exporter's own numbers have no dimensions.
    const bool is_users =
        is_users_name(name, is_from_dynamo(file)) ||
        (is_from_dynamo(file) && tensor->size() == 1 && !tensor->shape.empty() && !name.starts_with("val_"));
    if (is_users) lost.push_back(name);
  }
  return lost;
}

/// The initialisers that became parameters, and of which `reads(node, name)` holds for some reader.
template <typename Reads>
std::vector<std::string> saved_inputs(const OnnxFile& file, const std::set<std::string>& saved, Reads reads) {
  std::set<std::string> names;
  for (const OnnxNode& node : file.nodes) {
    for (const std::string& input : node.inputs) {
      if (file.initializers.contains(input) && saved.contains(printable(input)) && reads(node, input))
        names.insert(printable(input));
    }
  }
  return {names.begin(), names.end()};
}

}  // namespace

std::vector<std::string> find_warnings(const OnnxFile& file, const std::vector<Parameter>& parameters, bool is_plain) {
  std::set<std::string> saved;
  for (const Parameter& parameter : parameters) {
    if (!parameter.is_constant) saved.insert(parameter.name);
  }
  std::vector<std::string> warnings;
  if (file.outputs.size() > 1)
    warnings.push_back(fmt::format("only the first of the model's {} outputs, '{}', is trained", file.outputs.size(),
                                   printable(file.outputs.front().name)));
  const auto is_keras_batch_norm = [](const auto& initializer) {
    return initializer.first.find("/batchnorm/") != std::string::npos;
  };
  if (file.producer == "tf2onnx" && std::ranges::any_of(file.initializers, is_keras_batch_norm)) {
    warnings.emplace_back(
        "the model was exported for inference: its batch norms will train as plain scales and biases, and any "
        "dropout is gone");
  }
  if (file.producer != "pytorch") return warnings;

  const std::string sign = sign_of_inference(file, parameters, is_plain);
  if (!sign.empty()) {
    warnings.push_back(
        fmt::format("the model looks exported for inference: {}. To train the real one, export it with dynamo=False, "
                    "training=torch.onnx.TrainingMode.TRAINING and do_constant_folding=False.",
                    sign));
  }
  if (const std::vector<std::string> lost = lost_tensors(file, saved); !lost.empty()) {
    warnings.push_back(fmt::format(
        "these tensors are neither trained nor saved, being single numbers, fixed, or only used to work out others: {}",
        join_some(lost)));
  }
  const auto warn_of = [&](std::string_view text, auto reads) {
    if (const std::vector<std::string> names = saved_inputs(file, saved, reads); !names.empty())
      warnings.push_back(fmt::format("{}: {}", text, join_some(names)));
  };
  const auto is_users = [&](const std::string& name) {
    return !name.starts_with("val_") && !name.starts_with("onnx::");
  };
  if (sign.empty()) {
    warn_of(
        "these weights have lost their names, and so will not load into the model. Export it with "
        "do_constant_folding=False",
        [](const OnnxNode& /*node*/, const std::string& name) { return name.starts_with("onnx::"); });
  }
  if (!is_plain) {
    warn_of("these tables will train, since the file does not tell buffers from parameters; --freeze any buffer",
            [&](const OnnxNode& node, const std::string& name) {
              return (node.op == "Add" || node.op == "Mul" || node.op == "Slice") && is_users(name) &&
                     name.find("bias") == std::string::npos && name.find("weight") == std::string::npos;
            });
  } else {
    warn_of("these matrices will be saved as [out, in], so transpose them before loading them into the model",
            [&](const OnnxNode& node, const std::string& name) {
              return (node.op == "MatMul" || (node.op == "Gemm" && node.integer("transB", 0) == 0)) &&
                     node.has_input(1) && node.inputs[1] == name && is_users(name);
            });
  }
  return warnings;
}

}  // namespace soybean
