#include "models/onnx/plain.h"

#include <algorithm>

#include "models/onnx/inspect.h"
#include "models/onnx/spelled_out.h"

namespace soybean {
namespace {

constexpr std::string_view kViewOperators = "Identity Cast Flatten Reshape Squeeze Unsqueeze";
constexpr std::string_view kLayerOperators =
    "Conv Gemm MatMul MaxPool AveragePool GlobalAveragePool GlobalMaxPool BatchNormalization LRN Dropout Relu "
    "LeakyRelu Sigmoid Tanh Clip HardSigmoid HardSwish Softmax LogSoftmax Neg Add Sum Sub Mul Div ReduceMean ReduceSum "
    "ReduceMax Expand Transpose Concat Pad";

bool is_plain_operator(const std::string& op) {
  return is_operator_in(op, kLayerOperators) || is_operator_in(op, kViewOperators) || op == kGatheredLrn;
}

Shape without_batch(const Term& term) { return {term.shape.begin() + 1, term.shape.end()}; }

/// Whether at most one of the extents is over 1.
bool is_one_vector(const Shape& shape) {
  return std::ranges::count_if(shape, [](int64_t extent) { return extent > 1; }) <= 1;
}

/// Constants have one value for each channel, which may come first or last. Two values have one shape, unless one
/// gates the other's channels.
bool fits_arithmetic(const Reading& r, const Term& output) {
  for (size_t i = 0; i < r.node().inputs.size(); ++i) {
    const Term operand = r.input(i);
    if (!operand.varies) {
      const int64_t length = volume(operand.shape);
      const bool is_per_channel =
          is_one_vector(operand.shape) && (length == 1 || length == output.shape[1] || length == output.shape.back());
      if (!is_per_channel || (r.node().op == "Div" && i == 0)) return false;
      continue;
    }
    const bool gates = r.node().op == "Mul" && operand.shape.size() == 4 && is_one_vector(without_batch(operand));
    if ((r.node().op == "Div" && i > 0) || (operand.shape != output.shape && !gates)) return false;
  }
  return true;
}

}  // namespace

bool has_plain_operators(const OnnxFile& file, std::span<const OnnxNode* const> nodes) {
  // A spelled-out pool has the last one.
  return file.inputs.size() == 1 && file.outputs.size() == 1 && std::ranges::all_of(nodes, [](const OnnxNode* node) {
           return is_plain_operator(node->op) || fold_rules().contains(node->op) || node->op == "GatherND";
         });
}

const OnnxNode* final_softmax(const OnnxFile& file, std::span<const OnnxNode* const> nodes) {
  std::string value = file.outputs.front().name;
  for (size_t i = nodes.size(); i-- > 0;) {
    const OnnxNode& node = *nodes[i];
    if (node.outputs.front() != value || !node.has_input(0)) continue;
    if (!is_operator_in(node.op, kViewOperators)) return node.op.ends_with("Softmax") ? &node : nullptr;
    value = node.inputs.front();
  }
  return nullptr;
}

bool PlainCheck::is_plain(const Term& scores) const { return is_plain_ && is_one_vector(without_batch(scores)); }

bool PlainCheck::fits(const Reading& r, const Term& output) {
  const OnnxNode& node = r.node();
  if (!is_plain_operator(node.op) || output.is_integer || output.shape.size() < 2 || output.shape.size() > 4 ||
      output.shape[0] != r.context.file_batch || output.batch.dim > 0)
    return false;
  if (is_operator_in(node.op, "Add Sum Sub Mul Div")) return fits_arithmetic(r, output);
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (node.has_input(i) &&
        (r.constants.find(node.inputs[i]) == nullptr && r.input(i).varies) != (i == 0 || node.op == "Concat"))
      return false;
  }
  const Shape sample = without_batch(r.input(0));
  if (node.op.ends_with("Softmax")) {
    const int64_t axis = node.integer("axis", r.context.opset < 13 ? 1 : -1);
    const bool takes_all = r.context.opset < 13 && axis == 1;
    return &node == softmax_ && (takes_all || sample.end()[Reading::axis_of(r.input(0), axis)] == volume(sample));
  }
  if (node.op.starts_with("Reduce")) return r.integers("axes", 1).size() < sample.size();
  if (node.op == "BatchNormalization") return sample.size() != 2;
  if (node.op == "Pad") return sample.size() == 3 && (output.shape[1] == sample[0] || output.shape[3] == sample[2]);
  return !is_operator_in(node.op, "Gemm MatMul") || fits_product(r);
}

bool PlainCheck::fits_product(const Reading& r) {
  const OnnxNode& node = r.node();
  const Term matrix = r.input(1);
  if (r.input(0).shape.size() != 2 || matrix.shape.size() != 2 || node.integer("transA", 0) != 0 ||
      node.get<float>("alpha").value_or(1) != 1 || node.get<float>("beta").value_or(1) != 1)
    return false;
  const bool outputs_first = (node.integer("transB", 0) != 0) != matrix.is_transposed;
  return matrix.constant == nullptr ||
         outputs_first_.try_emplace(matrix.constant->name, outputs_first).first->second == outputs_first;
}

}  // namespace soybean
