#include "models/weights.h"

#include <cmath>

#include "engine/core/error.h"
#include "engine/core/log.h"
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

std::vector<std::string> readable_names(const Parameter& parameter) {
  std::vector<std::string> names = names_of(parameter);
  names.insert(names.end(), parameter.also_read.begin(), parameter.also_read.end());
  return names;
}

/// Null for a model that has none.
const Parameter* last_of_head(const std::vector<Parameter>& parameters) {
  const auto last = std::find_if(parameters.rbegin(), parameters.rend(), std::mem_fn(&Parameter::follows_classes));
  return last == parameters.rend() ? nullptr : &*last;
}

/// What a wrapper, such as DistributedDataParallel or a Lightning module, has put before the parameters' names.
std::string find_prefix(const WeightsFile& file, const std::vector<Parameter>& parameters) {
  std::set<std::string> names;
  for (const Parameter& parameter : parameters) {
    for (const std::string& name : readable_names(parameter)) names.insert(WeightsFile::plain_key(name));
  }
  std::map<std::string, int64_t> matches;
  for (const auto& [key, entry] : file.entries()) {
    for (size_t start = 0; start < key.size(); start = std::min(key.find('.', start), key.size()) + 1) {
      if (names.contains(key.substr(start))) ++matches[key.substr(0, start)];
    }
  }
  std::vector<std::string> best;
  int64_t most = 0;
  for (const auto& [prefix, count] : matches) {
    if (count > most) best.clear();
    most = std::max(most, count);
    if (count == most) best.push_back(prefix);
  }
  // A few names that match by chance, as Sequential's numbers do, are no sign of a wrapper.
  if (best.empty() || best.front().empty() || 2 * most < std::ssize(parameters)) return "";
  if (best.size() == 1) return best.front();
  throw InputError("{} has the model's names under each of '{}'. Save only the one that you want.", file.path(),
                   fmt::join(best, "', '"));
}

/// In place of a line for each of hundreds of tensors.
InputError foreign_layout(const WeightsFile& file, const std::vector<Parameter>& parameters) {
  const auto has = [&](const char* pattern) {
    return std::ranges::any_of(file.entries(),
                               [&](const auto& entry) { return matches_pattern(pattern, entry.first); });
  };
  const char* library = has("*embedder.*") || has("*embeddings.*") || has("*encoder.stages.*") ? "transformers'"
                        : has("*kernel") || has("*kernel:0")                                   ? "Keras's or Flax's"
                                                             : "another model's or library's";
  return InputError(
      "{} does not fit the model: its {} have names such as '{}', and the model's are such as '{}'. They look like {}. "
      "The built-in models take torchvision's names, which timm's ResNets share; export any other model as ONNX.",
      file.path(), plural(std::ssize(file.entries()), "tensor"), file.entries().rbegin()->first,
      parameters.front().name, library);
}

}  // namespace

std::vector<std::string> names_of(const Parameter& parameter) {
  std::vector<std::string> names = parameter.aliases;
  names.insert(names.begin(), parameter.name);
  return names;
}

std::optional<std::string> StartingWeights::claim(const Parameter& parameter, const std::string& prefix,
                                                  bool new_classes, std::map<std::string, WeightsFile::Entry>& unused) {
  std::vector<std::pair<std::string, WeightsFile::Entry>> found;
  for (const std::string& name : readable_names(parameter)) {
    if (const auto entry = unused.extract(prefix + WeightsFile::plain_key(name)))
      found.emplace_back(name, entry.mapped());
  }
  if (parameter.is_constant) return std::nullopt;
  if (found.empty() && parameter.may_be_missing && new_classes) return std::nullopt;
  if (found.empty())
    return fmt::format("'{}' is missing{}", fmt::join(names_of(parameter), "' or '"),
                       parameter.may_be_missing ? " (pass --classes)" : "");
  for (const auto& [name, entry] : found) {
    if (!SafetensorsFile::is_real(entry.dtype))
      return fmt::format("'{}' has type {}, not a floating-point one", name, entry.dtype);
    if (fits(entry.shape, parameter.shape) || (!entry.shape.empty() && entry.shape == parameter.stored_shape)) continue;
    Shape resized = entry.shape;
    if (!resized.empty() && !parameter.shape.empty()) resized.front() = parameter.shape.front();
    const bool only_classes = parameter.follows_classes && resized == parameter.shape;
    if (only_classes && new_classes) return std::nullopt;
    return fmt::format("'{}' has shape {} there and {} in the model{}", name, to_string(entry.shape),
                       to_string(parameter.shape), only_classes ? " (pass --classes)" : "");
  }
  const std::string& first = (stored_[parameter.name] = found.front().second).name;
  for (size_t i = 1; i < found.size(); ++i) {
    if (file_->are_equal(found[i].second, found.front().second)) continue;
    return fmt::format(
        "'{}' and '{}' are tied in the model, but differ there (remove the tie, or one of them from the file)", first,
        found[i].second.name);
  }
  return std::nullopt;
}

StartingWeights::StartingWeights(const Network& network, uint64_t seed, const std::filesystem::path& path,
                                 bool new_classes)
    : parameters_(network.parameters), seed_(seed), file_(path) {
  std::map<std::string, WeightsFile::Entry> unused = file_->entries();
  const std::string prefix = find_prefix(*file_, parameters_);
  std::vector<std::string> faults;
  for (const Parameter& parameter : parameters_) {
    if (const auto fault = claim(parameter, prefix, new_classes, unused)) faults.push_back(*fault);
  }
  if (unused.size() > 20 && 4 * (file_->entries().size() - unused.size()) < parameters_.size())
    throw foreign_layout(*file_, parameters_);
  for (const std::string& counter : network.counters) unused.erase(prefix + counter);
  std::vector<std::string> wrappers;
  for (const auto& [name, entry] : unused) {
    // A checkpoint serves as weights too.
    const bool is_state =
        file_->first().metadata().contains("step") && file_->entries().contains(name.substr(0, name.rfind('.')));
    const auto covers = [&, key = name](const std::string& pattern) { return matches_pattern(pattern, key); };
    if (is_state || name.ends_with(kBatchCounter) || std::ranges::any_of(network.unread_weights, covers)) continue;
    name.starts_with(prefix) ? faults.push_back(fmt::format("'{}' is not in the model", entry.name))
                             : wrappers.push_back(entry.name);
  }
  constexpr int64_t kMostFaults = 40;
  if (const int64_t more = std::ssize(faults) - kMostFaults; more > 0) {
    faults.resize(kMostFaults);
    faults.push_back(fmt::format("and {} more", more));
  }
  if (!faults.empty()) throw InputError("{} does not fit the model: {}", path.string(), fmt::join(faults, "; "));
  if (!wrappers.empty())
    log_warning(fmt::format("{} has the model under '{}', and these are left out: {}", path.string(), prefix,
                            join_some(wrappers)));
}

void StartingWeights::randomise_zeros() {
  for (Parameter& parameter : parameters_) {
    if (parameter.deviation == 0) parameter.deviation = 0.05;
  }
}

HostTensor StartingWeights::value_of(const Parameter& parameter) const {
  if (keeps_own(parameter)) {
    HostTensor value;
    value.shape = parameter.shape;
    value.values = parameter.value ? parameter.value->values : *parameter.elements;
    return value;
  }
  const auto stored = stored_.find(parameter.name);
  if (stored == stored_.end()) return initial_value(parameter, seed_);
  HostTensor value = file_->read(stored->second);
  value.shape = parameter.shape;
  if (!value.is_finite()) throw InputError("{}: '{}' holds NaN or infinity", file_->path(), stored->second.name);
  return value;
}

bool StartingWeights::has_stored_head() const {
  const Parameter* head = last_of_head(parameters_);
  return head != nullptr && is_stored(*head);
}

bool StartingWeights::trains_stored(const Graph& graph) const {
  return std::ranges::any_of(graph.nodes(), [&](const Node& node) {
    return node.parameter >= 0 && graph.tensor(node.parameter).learned &&
           stored_.contains(graph.tensor(node.parameter).name);
  });
}

std::vector<std::string> StartingWeights::classes(const std::vector<std::string>& own) const {
  const Parameter* head = last_of_head(parameters_);
  if (head != nullptr && !is_stored(*head)) return {};
  std::vector<std::string> names =
      file_ && (head == nullptr || !keeps_own(*head)) ? file_->first().names("classes") : own;
  // A config names the classes of the weights beside it.
  if (names.empty() && head != nullptr && head->may_be_missing) names = own;
  for (std::string& name : names) name = composed(name);
  return names;
}

std::optional<int64_t> classes_in_weights(const std::filesystem::path& path, const Network& network) {
  const WeightsFile file(path);
  const Parameter* head = last_of_head(network.parameters);
  if (head == nullptr) return std::nullopt;
  const auto found = file.entries().find(find_prefix(file, network.parameters) + WeightsFile::plain_key(head->name));
  if (found == file.entries().end()) return std::nullopt;
  const Shape& shape = found->second.shape;
  const int64_t classes = shape.empty() ? 0 : head->shape.size() == 1 ? volume(shape) : shape[0];
  return classes > 0 && classes != head->shape[0] ? std::optional(classes) : std::nullopt;
}

}  // namespace soybean
