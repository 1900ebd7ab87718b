#include "models/onnx/constants.h"

#include <algorithm>

#include "engine/core/text.h"
#include "models/onnx/inspect.h"
#include "models/onnx/shapes.h"

namespace soybean {

namespace {

OnnxConstant marks_like(const OnnxTensor& tensor, int64_t mark) {
  return std::make_shared<OnnxTensor>(OnnxTensor{tensor.shape, true, {}, Shape(tensor.size(), mark)});
}

/// Zeros and ones, or zeros and one number that is low enough to hide a score.
bool is_mask(const OnnxTensor& tensor) {
  const auto first = std::ranges::find_if(tensor.reals, [](float value) { return value != 0; });
  return first != tensor.reals.end() &&
         std::ranges::all_of(tensor.reals, [=](float value) { return value == 0 || value == *first; }) &&
         (*first <= -100 || (*first == 1 && std::ranges::count(tensor.reals, 0.0F) > 0));
}

bool is_transpose(const OnnxTensor& a, const OnnxTensor& b) {
  if (a.shape.size() != 2 || b.shape != Shape{a.shape[1], a.shape[0]} || a.is_integer || b.is_integer) return false;
  for (int64_t i = 0; i < a.size(); ++i) {
    if (a.reals[i] != b.reals[i % a.shape[1] * a.shape[0] + i / a.shape[1]]) return false;
  }
  return true;
}

}  // namespace

bool Folded::is_uniform() const {
  return std::ranges::adjacent_find(tensor->reals, std::not_equal_to<>()) == tensor->reals.end() &&
         std::ranges::adjacent_find(tensor->integers, std::not_equal_to<>()) == tensor->integers.end();
}

FileConstants::FileConstants(const OnnxFile& file, bool is_plain)
    : is_from_dynamo_(is_from_dynamo(file)), is_plain_(is_plain) {
  for (const auto& [name, tensor] : file.initializers) {
    constants_[name] = {tensor, printable(name), true, tensor ? tensor->shape : Shape()};
    room_ += tensor ? 3 * tensor->size() : 0;
  }
  for (auto& [name, copy] : constants_) {
    if (!copy.tensor || copy.tensor->shape.size() != 2 || is_users_name(name, is_from_dynamo_) || copy.is_uniform())
      continue;
    for (const auto& [other, original] : constants_) {
      if (original.tensor && is_users_name(other, is_from_dynamo_) && is_transpose(*copy.tensor, *original.tensor))
        copy.transposes = &original;
    }
  }
  for (const OnnxNode& node : file.nodes) {
    for (const std::string& input : node.inputs) ++readers_[printable(input)];
  }
}

const Folded* FileConstants::find(const std::string& name) const {
  const auto found = constants_.find(name);
  if (found != constants_.end() && !found->second.tensor)
    throw InputError("'{}', of a type that is not supported", name);
  return found != constants_.end() ? &found->second : nullptr;
}

bool FileConstants::may_train(const Folded& constant) const {
  const OnnxTensor& tensor = *constant.tensor;
  if (!constant.is_initializer || tensor.reals.empty()) return false;
  return is_plain_ ||
         !(is_mask(tensor) || (is_from_dynamo_ && constant.name.starts_with("val_") && constant.is_uniform()));
}

bool FileConstants::is_merged(const Folded& constant) const {
  return is_from_dynamo_ && readers_.contains(constant.name) && readers_.at(constant.name) > 1 && constant.is_uniform();
}

bool FileConstants::should_fold(const OnnxNode& node) const {
  if (!fold_rules().contains(node.op)) return false;
  if (is_plain_ || !is_operator_in(node.op, "Add Sub Mul Div Neg Gather Slice Concat Transpose Expand Tile"))
    return true;
  return std::ranges::none_of(node.inputs, [&](const std::string& input) {
    const Folded* constant = find(input);
    if (constant == nullptr || constant->tensor->size() < 2 || !may_train(*constant)) return false;
    // A class token may be a parameter of the model itself, whose name has no dot.
    return is_users_name(constant->name, is_from_dynamo_) ||
           (is_operator_in(node.op, "Expand Tile") && !constant->name.starts_with("val_"));
  });
}

OnnxConstant FileConstants::marks_after(const OnnxNode& node, const OnnxTensor& result) const {
  const bool only_moves = is_operator_in(node.op, "Identity Gather Slice Concat Reshape Squeeze Unsqueeze Expand");
  FoldArgs args{node, {}, room_};
  bool any = false;
  for (size_t i = 0; i < node.inputs.size() && node.op != "ConstantOfShape"; ++i) {
    const Folded* input = node.has_input(i) ? find(node.inputs[i]) : nullptr;
    const bool is_data = input != nullptr && (!only_moves || i == 0 || node.op == "Concat");
    any = any || (is_data && input->from_batch);
    args.inputs.push_back(input == nullptr ? nullptr : !is_data ? input->tensor : input->from_batch);
  }
  if (!any || !only_moves) return any ? marks_like(result, 1) : nullptr;
  for (size_t i = 0; i < args.inputs.size(); ++i) {
    if (!args.inputs[i] && node.has_input(i)) args.inputs[i] = marks_like(*find(node.inputs[i])->tensor, 0);
  }
  const auto marks = std::make_shared<OnnxTensor>(fold_rules().at(node.op).fold(args));
  return std::ranges::count(marks->integers, 1) > 0 ? marks : nullptr;
}

void FileConstants::fold(const OnnxNode& node) {
  FoldArgs args{node, {}, room_};
  for (size_t i = 0; i < node.inputs.size(); ++i)
    args.inputs.push_back(node.has_input(i) ? find(node.inputs[i])->tensor : nullptr);
  Folded result{std::make_shared<OnnxTensor>(fold_rules().at(node.op).fold(args)), printable(node.outputs.front())};
  result.from_batch = marks_after(node, *result.tensor);
  if (node.op != "Constant") room_ -= result.tensor->size();
  if (room_ < 0) throw InputError("more constants to work out than the limit allows");
  const bool keeps_values =
      is_operator_in(node.op, "Identity Reshape Squeeze Unsqueeze Cast") || (is_plain_ && node.op == "Transpose");
  if (const Folded* first = keeps_values ? find(node.inputs[0]) : nullptr;
      first != nullptr && first->is_initializer && !first->tensor->is_integer) {
    // An exporter that stores equal tensors once gives each of the others back its name with an Identity.
    result = {result.tensor, node.op == "Identity" ? result.name : first->name, true, first->stored_shape};
  } else if (first != nullptr && is_plain_ && node.op != "Identity") {
    result.name = first->name;
  }
  constants_[node.outputs.front()] = std::move(result);
}

void FileConstants::fold_shape(const OnnxNode& node, const Shape& shape, int batch_dim) {
  Shape marks(shape.size());
  if (batch_dim >= 0) marks[batch_dim] = 1;
  const auto from_batch = std::make_shared<OnnxTensor>(shape_as_tensor(node, marks));
  constants_[node.outputs.front()] = {std::make_shared<OnnxTensor>(shape_as_tensor(node, shape)),
                                      printable(node.outputs.front()),
                                      false,
                                      {},
                                      std::ranges::count(from_batch->integers, 1) > 0 ? from_batch : nullptr};
}

const Folded& FileConstants::for_one_sample(const Folded& constant, int64_t before, int64_t batch, const Shape& shape) {
  if (const auto found = single_samples_.find({&constant, shape}); found != single_samples_.end()) return found->second;
  const OnnxTensor& all = *constant.tensor;
  const int64_t after = all.size() / (before * batch);
  const auto one = std::make_shared<OnnxTensor>(OnnxTensor{shape, all.is_integer});
  for (int64_t i = 0; i < all.size(); ++i) {
    const int64_t sample = i / after % batch;
    if (all.at(i) != all.at(i - sample * after))
      throw InputError("the constant '{}', which differs from sample to sample", constant.name);
    if (sample == 0) all.is_integer ? one->integers.push_back(all.integers[i]) : one->reals.push_back(all.reals[i]);
  }
  return single_samples_[{&constant, shape}] = {one, constant.name, constant.is_initializer, shape,
                                                constant.from_batch};
}

const Folded& FileConstants::swapped(const Folded& matrix) {
  const auto [found, is_new] = swapped_.try_emplace(&matrix, matrix);
  if (is_new) found->second.tensor = std::make_shared<OnnxTensor>(transposed(*matrix.tensor, {1, 0}));
  return found->second;
}

const Folded& FileConstants::derived(const std::string& name, OnnxTensor tensor) {
  return derived_.try_emplace(name, Folded{std::make_shared<OnnxTensor>(std::move(tensor)), name}).first->second;
}

std::shared_ptr<const HostTensor> FileConstants::values(const Folded& constant, const Shape& shape) {
  std::shared_ptr<const HostTensor>& known = values_[{constant.tensor.get(), shape}];
  if (known) return known;
  const auto tensor = std::make_shared<HostTensor>(shape);
  for (int64_t i = 0; i < constant.tensor->size(); ++i) tensor->values[i] = static_cast<float>(constant.tensor->at(i));
  return known = tensor;
}

}  // namespace soybean
