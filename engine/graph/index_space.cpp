#include "engine/graph/index_space.h"

#include <array>

#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

/// `operand`'s dimensions, with `...` written out up to `rank`.
std::vector<Signature::Dim> expand(const Signature::Operand& operand, size_t rank) {
  std::vector<Signature::Dim> dims = operand.dims;
  while (operand.open && dims.size() < rank) dims.push_back({open_index(dims.size())});
  return dims;
}

std::string describe_operands(const Signature& signature, const std::vector<TensorType>& inputs) {
  std::vector<std::string> operands;
  for (size_t i = 0; i < inputs.size(); ++i)
    operands.push_back(signature.inputs()[i].name + " " + to_string(inputs[i].shape));
  return fmt::to_string(fmt::join(operands, " and "));
}

StorageOrder order_of(const Signature& signature, const Signature::Operand& operand, size_t rank,
                      const TensorType& first) {
  if (rank <= 2) return StorageOrder::RowMajor;
  if (operand.order) return *operand.order;
  if (signature.takes_any_order()) return rank == first.shape.size() ? first.order : StorageOrder::RowMajor;
  return unmarked_order(static_cast<int>(rank));
}

}  // namespace

Shape Access::shape() const {
  Shape extents;
  for (const DimAccess& dim : dims) extents.push_back(dim.extent);
  return extents;
}

Box Access::box(std::span<const Range> ranges) const {
  // The planner asks for millions of boxes, and a shape would be allocated.
  Box result = Box::of_rank(static_cast<int>(dims.size()), order);
  for (int dim = 0; dim < result.rank(); ++dim) result[dim] = dims[dim].range(ranges[dims[dim].index]);
  return result;
}

int Access::dim_of(int index) const {
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (dims[dim].index == index) return static_cast<int>(dim);
  }
  return -1;
}

bool Access::has_window() const {
  return std::any_of(dims.begin(), dims.end(), [](const DimAccess& dim) { return dim.window.has_value(); });
}

int IndexSpace::find(std::string_view name) const {
  for (int index = 0; index < size(); ++index) {
    if (indices_[index].name == name) return index;
  }
  return -1;
}

std::vector<int> IndexSpace::splittable() const {
  std::vector<int> result;
  for (int index = 0; index < size(); ++index) {
    if (indices_[index].splittable()) result.push_back(index);
  }
  return result;
}

bool IndexSpace::is_replicated() const { return std::ranges::none_of(indices_, &Index::splittable); }

int IndexSpace::declare(const std::string& name) {
  if (const int index = find(name); index >= 0) return index;
  indices_.emplace_back().name = name;
  return size() - 1;
}

bool IndexSpace::learn(const Signature::Dim& dim, int64_t extent) {
  int unknown = -1;
  int64_t known = 1;
  for (const std::string& name : dim) {
    const int index = declare(name);
    if (indices_[index].extent > 0) {
      known *= indices_[index].extent;
    } else if (std::exchange(unknown, index) >= 0) {
      throw InputError("the compound index ({}) has two unknown extents; give one with extent()", fmt::join(dim, ","));
    }
  }
  if (unknown < 0) return known == extent;
  indices_[unknown].extent = extent / known;
  return extent > 0 && extent % known == 0;
}

void IndexSpace::learn_window(const Signature::WindowMark& mark) {
  const int over = declare(mark.over);
  Index& index = indices_[declare(mark.index)];
  index.over = over;
  index.window = mark.window;
  const int64_t inputs = index.extent;
  if (!learn({mark.over}, mark.window.outputs(inputs))) {
    throw InputError("a window of {} does not fit in {} elements with padding {}", mark.window.span(), inputs,
                     mark.window.padding);
  }
}

Access IndexSpace::access(const std::vector<Signature::Dim>& dims) {
  Access result;
  for (const Signature::Dim& dim : dims) {
    Shape factors;
    for (const std::string& name : dim) {
      Index& factor = indices_[declare(name)];
      if (factor.extent == 0) throw InputError("no input shows the extent of index '{}'; give it with extent()", name);
      factor.whole = factor.whole || !factors.empty();
      factors.push_back(factor.extent);
    }
    const int outer = find(dim.front());
    DimAccess& entry = result.dims.emplace_back();
    entry.extent = volume(factors);
    entry.scale = entry.extent / factors.front();
    entry.index = indices_[outer].over >= 0 ? indices_[outer].over : outer;
    if (indices_[outer].over >= 0) entry.window = indices_[outer].window;
  }
  return result;
}

void IndexSpace::learn_shapes(const Signature& signature, const std::vector<TensorType>& inputs) {
  if (inputs.size() != signature.inputs().size()) {
    throw InputError("takes {}, not {}", plural(static_cast<int64_t>(signature.inputs().size()), "input"),
                     inputs.size());
  }
  const size_t rank = inputs.front().shape.size();
  // The batch comes first, so that a tie between splits goes to it.
  const std::vector<Signature::Dim> leading = expand(signature.inputs().front(), rank);
  if (!leading.empty()) declare(leading.front().front());
  for (const auto& [name, extent] : signature.extents()) SOYBEAN_ASSERT(learn({name}, extent));

  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::vector<Signature::Dim> dims = expand(signature.inputs()[i], rank);
    if (dims.size() != inputs[i].shape.size()) {
      throw InputError("{} must have {} dimensions, but has shape {}", signature.inputs()[i].name, dims.size(),
                       to_string(inputs[i].shape));
    }
    const ElementType wanted = signature.inputs()[i].type.value_or(ElementType::Float32);
    if (inputs[i].element != wanted && !(is_floating(wanted) && is_floating(inputs[i].element))) {
      throw InputError("{} must be {}, but is {}; cast it", signature.inputs()[i].name, name_of(wanted),
                       name_of(inputs[i].element));
    }
    for (size_t dim = 0; dim < dims.size(); ++dim) {
      if (learn(dims[dim], inputs[i].shape[dim])) continue;
      throw InputError("{} do not fit in index {}", describe_operands(signature, inputs), fmt::join(dims[dim], ","));
    }
  }
  for (const Signature::WindowMark& mark : signature.windows()) learn_window(mark);
  for (const std::string& name : signature.wholes()) indices_[declare(name)].whole = true;
}

void IndexSpace::learn_roles(const Signature& signature, const Binding& binding,
                             const std::vector<TensorType>& inputs) {
  for (const auto& [name, role] : signature.roles()) {
    if (find(name) < 0) throw InputError("the signature has no index '{}' to give a role", name);
    indices_[find(name)].role = role;
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (size_t dim = 0; dim < inputs[i].roles.size(); ++dim) {
      IndexRole& role = indices_[binding.inputs[i].dims[dim].index].role;
      if (role == IndexRole::None) role = inputs[i].roles[dim];
    }
  }
}

Binding IndexSpace::bind(const Signature& signature, const std::vector<TensorType>& inputs, ElementType type) {
  learn_shapes(signature, inputs);
  const size_t rank = inputs.front().shape.size();
  Binding binding{{}, {}, {}, type};
  const auto add = [&](const Signature::Operand& operand, std::vector<Access>& accesses) {
    const std::vector<Signature::Dim> dims = expand(operand, rank);
    accesses.push_back(access(dims));
    accesses.back().type = operand.type.value_or(type);
    accesses.back().order = order_of(signature, operand, dims.size(), inputs.front());
    for (const Signature::Dim& dim : dims) {
      for (const std::string& name : dim) {
        const int index = indices_[find(name)].over >= 0 ? indices_[find(name)].over : find(name);
        if (std::count(binding.indices.begin(), binding.indices.end(), index) == 0) binding.indices.push_back(index);
      }
    }
  };
  for (const Signature::Operand& operand : signature.inputs()) add(operand, binding.inputs);
  for (size_t i = 0; i < inputs.size() && type == ElementType::Float32; ++i) {
    if (signature.inputs()[i].as_stored && inputs[i].stored)
      binding.stored = binding.inputs[i].type = *inputs[i].stored;
  }
  for (const Signature::Operand& operand : signature.outputs()) add(operand, binding.outputs);
  learn_roles(signature, binding, inputs);
  return binding;
}

TensorType IndexSpace::type_of(const Access& access) const {
  TensorType type{access.shape(), access.type, access.order};
  for (const DimAccess& dim : access.dims) type.roles.push_back(indices_[dim.index].role);
  return type;
}

}  // namespace soybean
