#include "models/weights.h"

#include <cmath>

#include "engine/core/error.h"
#include "engine/core/random.h"
#include "engine/core/text.h"

namespace soybean {

namespace {

/// PyTorch keeps it beside each running mean, and uses it only when it has no momentum.
constexpr std::string_view kBatchCounter = "num_batches_tracked";

/// PyTorch keeps a vector that it broadcasts over images as [c, 1, 1] or [1, c, 1, 1].
bool fits(const Shape& stored, const Shape& wanted) {
  return stored == wanted ||
         (wanted.size() == 1 && volume(stored) == wanted[0] && std::ranges::count(stored, wanted[0]) > 0);
}

}  // namespace

StartingWeights::StartingWeights(const Network& network, uint64_t seed, const std::filesystem::path& path,
                                 bool new_classes)
    : parameters_(network.parameters), seed_(seed), imported_(network.imported), file_(path) {
  std::map<std::string, SafetensorsFile::Entry> unused = file_->entries();
  const std::string wrapper = "module.";
  const bool wrapped = std::any_of(parameters_.begin(), parameters_.end(), [&](const Parameter& parameter) {
    return !unused.contains(parameter.name) && unused.contains(wrapper + parameter.name);
  });

  std::vector<std::string> faults;
  for (const Parameter& parameter : parameters_) {
    const auto found = unused.extract(wrapped ? wrapper + parameter.name : parameter.name);
    if (parameter.is_constant) continue;

    if (found.empty()) {
      faults.push_back(fmt::format("'{}' is missing", parameter.name));
    } else if (!SafetensorsFile::is_real(found.mapped().dtype)) {
      faults.push_back(fmt::format("'{}' has type {}, not a floating-point one", parameter.name, found.mapped().dtype));
    } else if (fits(found.mapped().shape, parameter.shape)) {
      stored_[parameter.name] = found.key();
    } else {
      Shape resized = found.mapped().shape;
      if (!resized.empty()) resized.front() = parameter.shape.front();
      const bool only_classes = parameter.follows_classes && resized == parameter.shape;
      if (only_classes && new_classes) continue;
      faults.push_back(fmt::format("'{}' has shape {} there and {} in the model{}", parameter.name,
                                   to_string(found.mapped().shape), to_string(parameter.shape),
                                   only_classes ? " (pass --classes)" : ""));
    }
  }
  for (const auto& [name, entry] : unused) {
    // A checkpoint serves as weights too.
    const bool is_state =
        file_->metadata().contains("step") && file_->entries().contains(name.substr(0, name.rfind('.')));
    if (!is_state && !name.ends_with(kBatchCounter)) faults.push_back(fmt::format("'{}' is not in the model", name));
  }
  constexpr int64_t kMostFaults = 40;
  if (const int64_t more = std::ssize(faults) - kMostFaults; more > 0) {
    faults.resize(kMostFaults);
    faults.push_back(fmt::format("and {} more", more));
  }
  if (!faults.empty()) throw InputError("{} does not fit the model: {}", path.string(), join(faults, "; "));
}

void StartingWeights::randomise_zeros() {
  for (Parameter& parameter : parameters_) {
    if (parameter.deviation == 0) parameter.deviation = 0.05;
  }
}

const HostTensor* StartingWeights::find_imported(const Parameter& parameter) const {
  if (!imported_ || (file_ && !parameter.is_constant)) return nullptr;
  const HostTensor& value = imported_->weights.at(parameter.name);
  return value.shape == parameter.shape ? &value : nullptr;
}

HostTensor StartingWeights::value_of(const Parameter& parameter) const {
  if (const HostTensor* imported = find_imported(parameter)) return *imported;
  const auto stored = stored_.find(parameter.name);
  if (stored == stored_.end()) return initial_value(parameter, seed_);
  HostTensor value = file_->read(stored->second);
  value.shape = parameter.shape;
  if (!value.is_finite()) throw InputError("{}: '{}' holds NaN or infinity", file_->path(), stored->second);
  return value;
}

std::vector<std::string> StartingWeights::classes() const {
  if (parameters_.empty()) return {};
  if (find_imported(parameters_.back()) != nullptr) return imported_->classes;
  return stored_.contains(parameters_.back().name) ? file_->names("classes") : std::vector<std::string>();
}

std::optional<int64_t> classes_in_weights(const std::filesystem::path& path, const Network& network) {
  const SafetensorsFile file(path);
  if (network.parameters.empty()) return std::nullopt;
  for (const char* prefix : {"", "module."}) {
    const auto found = file.entries().find(prefix + network.parameters.back().name);
    if (found == file.entries().end()) continue;
    const Shape& shape = found->second.shape;
    const Shape& own = network.parameters.back().shape;
    const int64_t classes = shape.empty() ? 0 : own.size() == 1 ? volume(shape) : shape[0];
    if (classes > 0 && classes != own[0]) return classes;
  }
  return std::nullopt;
}

Shape shape_to_store(const Network& network, const Parameter& parameter) {
  if (!network.imported) return parameter.shape;
  const auto own = network.imported->vector_shapes.find(parameter.name);
  return own != network.imported->vector_shapes.end() && fits(own->second, parameter.shape) ? own->second
                                                                                            : parameter.shape;
}

}  // namespace soybean
