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

/// Null for a model that has none.
const Parameter* last_of_head(const std::vector<Parameter>& parameters) {
  const auto last = std::find_if(parameters.rbegin(), parameters.rend(), std::mem_fn(&Parameter::follows_classes));
  return last == parameters.rend() ? nullptr : &*last;
}

}  // namespace

std::vector<std::string> names_of(const Parameter& parameter) {
  std::vector<std::string> names = parameter.aliases;
  names.insert(names.begin(), parameter.name);
  return names;
}

std::optional<std::string> StartingWeights::claim(const Parameter& parameter, const std::string& prefix,
                                                  bool new_classes,
                                                  std::map<std::string, SafetensorsFile::Entry>& unused) {
  std::vector<std::pair<std::string, SafetensorsFile::Entry>> found;
  for (const std::string& name : names_of(parameter)) {
    if (const auto entry = unused.extract(prefix + name)) found.emplace_back(name, entry.mapped());
  }
  if (parameter.is_constant) return std::nullopt;
  if (found.empty()) return fmt::format("'{}' is missing", join(names_of(parameter), "' or '"));
  for (const auto& [name, entry] : found) {
    if (!SafetensorsFile::is_real(entry.dtype))
      return fmt::format("'{}' has type {}, not a floating-point one", name, entry.dtype);
    if (fits(entry.shape, parameter.shape)) continue;
    Shape resized = entry.shape;
    if (!resized.empty() && !parameter.shape.empty()) resized.front() = parameter.shape.front();
    const bool only_classes = parameter.follows_classes && resized == parameter.shape;
    if (only_classes && new_classes) return std::nullopt;
    return fmt::format("'{}' has shape {} there and {} in the model{}", name, to_string(entry.shape),
                       to_string(parameter.shape), only_classes ? " (pass --classes)" : "");
  }
  const std::string& first = stored_[parameter.name] = prefix + found.front().first;
  for (size_t i = 1; i < found.size(); ++i) {
    if (file_->read(prefix + found[i].first).values == value_of(parameter).values) continue;
    return fmt::format(
        "'{}' and '{}' are tied in the model, but differ there (remove the tie, or one of them from the file)", first,
        prefix + found[i].first);
  }
  return std::nullopt;
}

StartingWeights::StartingWeights(const Network& network, uint64_t seed, const std::filesystem::path& path,
                                 bool new_classes)
    : parameters_(network.parameters), seed_(seed), file_(path) {
  std::map<std::string, SafetensorsFile::Entry> unused = file_->entries();
  const std::string wrapper = "module.";
  const bool wrapped = std::ranges::any_of(parameters_, [&](const Parameter& parameter) {
    return std::ranges::any_of(names_of(parameter), [&](const std::string& name) {
      return !unused.contains(name) && unused.contains(wrapper + name);
    });
  });

  std::vector<std::string> faults;
  for (const Parameter& parameter : parameters_) {
    if (const auto fault = claim(parameter, wrapped ? wrapper : "", new_classes, unused)) faults.push_back(*fault);
  }
  for (const std::string& counter : network.counters) unused.erase(counter);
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

HostTensor StartingWeights::value_of(const Parameter& parameter) const {
  if (keeps_own(parameter)) return *parameter.value;
  const auto stored = stored_.find(parameter.name);
  if (stored == stored_.end()) return initial_value(parameter, seed_);
  HostTensor value = file_->read(stored->second);
  value.shape = parameter.shape;
  if (!value.is_finite()) throw InputError("{}: '{}' holds NaN or infinity", file_->path(), stored->second);
  return value;
}

std::vector<std::string> StartingWeights::classes(const std::vector<std::string>& own) const {
  const Parameter* head = last_of_head(parameters_);
  if (head != nullptr && !is_stored(*head)) return {};
  return file_ && (head == nullptr || !keeps_own(*head)) ? file_->names("classes") : own;
}

std::optional<int64_t> classes_in_weights(const std::filesystem::path& path, const Network& network) {
  const SafetensorsFile file(path);
  const Parameter* head = last_of_head(network.parameters);
  if (head == nullptr) return std::nullopt;
  for (const char* prefix : {"", "module."}) {
    const auto found = file.entries().find(prefix + head->name);
    if (found == file.entries().end()) continue;
    const Shape& shape = found->second.shape;
    const Shape& own = head->shape;
    const int64_t classes = shape.empty() ? 0 : own.size() == 1 ? volume(shape) : shape[0];
    if (classes > 0 && classes != own[0]) return classes;
  }
  return std::nullopt;
}

}  // namespace soybean
