#include "models/onnx/inspect.h"

#include <algorithm>

#include "engine/core/text.h"

namespace soybean {
namespace {

/// ONNX's image operators take channels first, so a channels-last file moves them before it does much else.
bool moves_channels_first(const OnnxFile& file) {
  const Shape& shape = file.inputs.front().shape;
  const bool looks_last = shape[3] > 0 && shape[3] <= 4 && (shape[1] > 4 || shape[1] < 0);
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

}  // namespace

bool is_operator_in(const std::string& op, std::string_view list) {
  return std::ranges::count(split_text(list, ' '), op) > 0;
}

std::string first_free(const std::string& wanted, const std::set<std::string>& taken) {
  std::string name = wanted;
  for (int number = 2; taken.contains(name); ++number) name = fmt::format("{}_{}", wanted, number);
  return name;
}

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

OnnxInput find_input(const OnnxFile& file, const std::string& source, const Shape& given) {
  const OnnxValue& input = file.inputs.front();
  const Shape sample(input.shape.begin() + (input.shape.empty() ? 0 : 1), input.shape.end());
  if (!input.is_real || sample.empty() || sample.size() > 3) {
    throw InputError("{}: its input '{}' has shape {}, but must be floating-point images or vectors", source,
                     input.name, to_string(input.shape));
  }
  OnnxInput found{sample, sample, sample.size() == 3 && moves_channels_first(file)};
  if (sample.size() == 2) found.shape = {1, sample[0], sample[1]};
  if (found.channels_last) found.shape = {sample[2], sample[0], sample[1]};
  if (given.empty() && std::ranges::count(sample, -1) > 0) {
    throw InputError(
        "{}: its input '{}' has shape {}, and needs a fixed size. Give one as in --set 'input={}', or as 'input' in a "
        "model file.",
        source, input.name, to_string(input.shape), sample.size() == 1 ? "[784]" : "[3, 224, 224]");
  }
  if (given.empty()) return found;
  if (!std::ranges::equal(found.shape, given, [](int64_t own, int64_t extent) { return own < 0 || own == extent; })) {
    throw InputError("{} takes samples of shape {}, where only -1 is free, so 'input' cannot be {}", source,
                     to_string(found.shape), to_string(given));
  }
  found.shape = given;
  found.own_shape =
      found.channels_last ? Shape{given[1], given[2], given[0]} : Shape(given.end() - std::ssize(sample), given.end());
  return found;
}

}  // namespace soybean
