#include "ops/kernels/indexed.h"

#include <algorithm>

#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {

int Indexed::find(const std::string& index) const {
  const auto found = std::ranges::find(dims, index);
  return found == dims.end() ? -1 : static_cast<int>(found - dims.begin());
}

Signature signature_of(const std::vector<Indexed>& inputs, const std::vector<Indexed>& outputs) {
  const auto text_of = [](const std::vector<Indexed>& operands) {
    std::vector<std::string> texts;
    texts.reserve(operands.size());
    for (const Indexed& operand : operands)
      texts.push_back(operand.name + fmt::format("[{}]", fmt::join(operand.dims, ",")));
    return fmt::to_string(fmt::join(texts, ", "));
  };
  Signature signature(text_of(inputs) + " -> " + text_of(outputs));
  for (const std::vector<Indexed>* side : {&inputs, &outputs}) {
    for (const Indexed& operand : *side) {
      signature.order(operand.name, operand.order);
      if (operand.type) signature.type(operand.name, *operand.type);
      if (operand.find(kUnitIndex) >= 0) signature.extent(kUnitIndex, 1).whole(kUnitIndex);
    }
  }
  return signature.any_float();
}

double points_of(const Signature& signature, const Tensors& inputs) {
  std::vector<TensorType> types;
  for (const Tensor& input : inputs) types.push_back(input.graph().tensor(input.id()));
  IndexSpace indices;
  double points = 1;
  for (const int index : indices.bind(signature, types).indices) points *= static_cast<double>(indices[index].extent);
  return points;
}

IndexNames plain_indices(size_t rank) {
  IndexNames names;
  while (names.size() < rank) names.push_back(names.empty() ? "n" : "dim_" + std::to_string(names.size()));
  return names;
}

IndexNames ending_in(const std::string& last, Tensor x) {
  if (x.shape().empty()) throw InputError("a scalar has no {}", last);
  return joined(plain_indices(x.shape().size() - 1), {last});
}

IndexNames joined(IndexNames first, const IndexNames& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Indexed indexed(std::string name, Tensor x) {
  const TensorInfo& info = x.graph().tensor(x.id());
  return {std::move(name), plain_indices(info.shape.size()),
          info.shape.size() > 2 ? info.order : StorageOrder::RowMajor};
}

int checked_dim(std::string_view op, Tensor x, int dim) {
  const auto rank = static_cast<int>(x.shape().size());
  if (dim < -rank || dim >= rank)
    throw InputError("{}: its input of shape {} has no dimension {}", op, to_string(x.shape()), dim);
  return dim < 0 ? dim + rank : dim;
}

}  // namespace soybean
