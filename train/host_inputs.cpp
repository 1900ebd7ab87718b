#include "train/host_inputs.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "engine/core/random.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

std::string hash_of(const Inputs& inputs) {
  Random hash(0);
  for (const auto& [name, view] : inputs) {
    const std::span<const std::byte> bytes = view.bytes();
    hash = hash.fork(name + name_of(view.type()) + to_string(view.shape()))
               .fork(std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()}));
  }
  return short_hash(hash.bits(0));
}

void require_in_range(const TensorInfo& input, const TensorView& view) {
  with_element_type(view.type(), [&]<typename T>(T) {
    std::vector<T> values(volume(view.shape()));
    view.read_tile(Box(view.shape(), StorageOrder::RowMajor), values.data());
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const auto value =
          static_cast<double>(static_cast<std::conditional_t<std::is_integral_v<T>, T, float>>(values[i]));
      if ((value >= 0 && value < static_cast<double>(input.limit)) || value == input.ignored) continue;
      throw InputError("the input '{}' must be from 0 to {}, but sample {} has {}", input.name, input.limit - 1,
                       i / (std::ssize(values) / view.shape()[0]), value);
    }
  });
}

std::vector<std::string> input_names(const Graph& graph) {
  std::vector<std::string> names;
  for (const int id : graph.tensors_of(TensorKind::Input)) names.push_back(graph.tensor(id).name);
  std::erase(names, kLabelWeightsInput);
  return names;
}

}  // namespace

HostInputs::HostInputs(const Inputs& inputs, const ModelGraphs& graphs, Mode mode, Job& job) : inputs_(inputs) {
  if (job.size() > 1) job.require_same("the inputs", hash_of(inputs));
  if (inputs.empty()) throw InputError("a step needs its inputs, and was given none");
  const auto& [first_name, first] = *inputs.begin();
  samples_ = first.shape().empty() ? 0 : first.shape().front();
  if (samples_ < 1)
    throw InputError("the input '{}' has shape {}, and so no samples", first_name, to_string(first.shape()));
  if (mode == Mode::Training && samples_ > graphs.recipe().batch) {
    throw InputError("the input '{}' has {} samples, and a step takes up to the batch of {}", first_name, samples_,
                     graphs.recipe().batch);
  }

  const Graph& graph = *graphs.network(graphs.passes(mode, samples_).front()).graph;
  // A prediction may be given labels too, and leaves them unread.
  std::vector<std::string> known = input_names(*graphs.planned().graph);
  for (const std::string& name : input_names(graph)) {
    if (std::ranges::count(known, name) == 0) known.push_back(name);
  }
  for (const auto& [name, view] : inputs) {
    if (std::ranges::count(known, name) == 0)
      throw InputError("the model has no input '{}'; {}", name, suggest(name, known));
  }
  for (const int id : graph.tensors_of(TensorKind::Input)) {
    const TensorInfo& input = graph.tensor(id);
    if (input.name == kLabelWeightsInput) continue;
    const auto given = inputs.find(input.name);
    if (given == inputs.end()) throw InputError("the input '{}' is missing", input.name);
    const TensorView& view = given->second;
    Shape shape = input.shape;
    shape[0] = samples_;
    if (view.shape() != shape || view.type() != input.element) {
      throw InputError("the input '{}' must be {} of shape {}, but is {} of shape {}", input.name,
                       name_of(input.element), to_string(shape), name_of(view.type()), to_string(view.shape()));
    }
    if (input.limit > 0) require_in_range(input, view);
  }
}

}  // namespace soybean
