#include "train/checkpoint.h"

#include <algorithm>
#include <charconv>

#include "engine/core/text.h"

namespace soybean {
namespace {

SafetensorsFile open_whole(const std::filesystem::path& path) {
  try {
    SafetensorsFile file(path);
    if (file.checksum_holds()) return file;
  } catch (const InputError& error) {
    throw Checkpoint::Damaged("the checkpoint is damaged: {}", error.what());
  }
  throw Checkpoint::Damaged("the checkpoint {} is damaged: its checksum is missing or wrong", path.string());
}

template <typename Stored, typename Given>
void require_same(const SafetensorsFile& file, std::string_view what, const Stored& stored, const Given& given) {
  if (stored == given) return;
  throw InputError(
      "cannot resume {} with another {}: it has {}, and this run has {}. Use the first run's flags, or give another "
      "--out.",
      file.path(), what, stored, given);
}

}  // namespace

void save_tensors(const std::filesystem::path& path, const SafetensorsContents& contents, Executor& executor,
                  const std::map<std::string, std::string>& sources, const std::set<std::string>& constants) {
  auto unread = contents.shapes.begin();
  bool reading = false;
  const auto read_next = [&] {
    const std::string& name = (unread++)->first;
    reading = true;
    HostTensor value = executor.state().read(sources.contains(name) ? sources.at(name) : name);
    reading = false;
    return value;
  };
  const auto checked = [&](const std::string& name) {
    HostTensor value = read_next();
    if (!constants.contains(name) && !value.is_finite())
      throw Diverged("'{}' holds NaN or infinity after the last step, so no weights were saved. Lower --lr.", name);
    SOYBEAN_ASSERT(volume(value.shape) == volume(contents.shapes.at(name)));
    value.shape = contents.shapes.at(name);
    return value;
  };
  std::string fault;
  try {
    if (executor.job().leads()) write_safetensors(path, contents, checked);
  } catch (const RunError& error) {
    if (reading || executor.job().size() == 1) throw;
    fault = error.what();
  }
  // The other ranks send every tensor, even if the leader has failed, and then wait to hear how it went. One that went
  // ahead might end the job, or read the file, while the leader is still writing.
  while (unread != contents.shapes.end()) read_next();
  fault = executor.job().all_gather(fault, "writing " + path.filename().string()).front();
  if (!fault.empty()) throw RunError("{}", fault);
}

void save_checkpoint(const std::filesystem::path& path, const RunIdentity& run, int64_t step, int64_t microbatches,
                     Executor& executor, const std::set<std::string>& constants) {
  Metadata metadata = {{"format_version", std::to_string(kCheckpointFormatVersion)},
                       {"step", std::to_string(step)},
                       {"seed", std::to_string(run.seed)},
                       {"shuffle", run.shuffle ? "true" : "false"},
                       {"batch", std::to_string(run.batch)},
                       {"data", run.data},
                       {"model", format_names(run.model)},
                       {"classes", format_names(run.classes)}};
  metadata.insert(run.notes.begin(), run.notes.end());
  if (microbatches != step) metadata["microbatches"] = std::to_string(microbatches);
  save_tensors(path, {run.shapes, {}, metadata, true}, executor, {}, constants);
}

std::map<std::string, Shape> persistent_shapes(const Graph& graph) {
  std::map<std::string, Shape> shapes;
  for (const TensorInfo& tensor : graph.tensors()) {
    if (tensor.kind == TensorKind::Parameter || tensor.kind == TensorKind::State) shapes[tensor.name] = tensor.shape;
  }
  return shapes;
}

Checkpoint::Checkpoint(const std::filesystem::path& path) : file_(open_whole(path)) {
  const auto text = [&](const char* key) {
    const auto found = file_.metadata().find(key);
    if (found == file_.metadata().end())
      throw Damaged("the checkpoint {} is damaged: it has no '{}'", path.string(), key);
    return found->second;
  };
  const auto count = [&](const char* key) {
    const int64_t value = parse_integer(text(key)).value_or(-1);
    if (value < 0) throw Damaged("the checkpoint {} is damaged: its '{}' is not a count", path.string(), key);
    return value;
  };
  if (count("format_version") != kCheckpointFormatVersion) {
    throw InputError("{} has format version {}, and this release reads {}; use a later release", path.string(),
                     text("format_version"), kCheckpointFormatVersion);
  }
  step_ = count("step");
  uint64_t seed = 0;
  const std::string digits = text("seed");
  if (const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), seed);
      error != std::errc() || *end != '\0') {
    throw Damaged("the checkpoint {} is damaged: its 'seed' is not a count", path.string());
  }
  microbatches_ = file_.metadata().contains("microbatches") ? count("microbatches") : step_;
  run_ = {
      file_.names("model"), count("batch"), text("data"), file_.names("classes"), seed, text("shuffle") == "true", {},
      file_.metadata()};
  for (std::string& name : run_.classes) name = composed(name);
}

void Checkpoint::require_same_run(const RunIdentity& run, const std::vector<std::string>& model) const {
  const auto require = [&](std::string_view what, const auto& stored, const auto& given) {
    require_same(file_, what, stored, given);
  };
  const auto require_lines = [&](std::string_view what, const std::vector<std::string>& stored,
                                 const std::vector<std::string>& given) {
    const auto [a, b] = std::mismatch(stored.begin(), stored.end(), given.begin(), given.end());
    require(what, a == stored.end() ? "nothing more" : "'" + *a + "'",
            b == given.end() ? "nothing more" : "'" + *b + "'");
  };
  require("batch", run_.batch, run.batch);
  require("data set", run_.data, run.data);
  require_lines("model", model, run.model);
  require_lines("data set's classes", run_.classes, run.classes);
  require("seed", run_.seed, run.seed);
  require("data order", std::string(run_.shuffle ? "shuffling" : "--no-shuffle"),
          run.shuffle ? "shuffling" : "--no-shuffle");
}

bool Checkpoint::has(const std::string& name, const Shape& shape) const {
  return file_.entries().contains(name) && file_.entries().at(name).shape == shape;
}

void Checkpoint::require_tensors(const Network& network) const {
  // The stored and the wanted type and shape of each.
  std::map<std::string, std::pair<std::string, std::string>> tensors;
  for (const auto& [name, shape] : persistent_shapes(*network.graph)) tensors[name].second = "F32 " + to_string(shape);
  for (const auto& [name, entry] : file_.entries()) {
    // A file that an ONNX model wrote may have other constants, which no optimizer's state is among.
    const bool is_state =
        file_.entries().contains(name.substr(0, name.rfind('.'))) && name.find('.') != std::string::npos;
    if (tensors.contains(name) || is_state || run_.model.empty())
      tensors[name].first = fmt::format("{} {}", entry.dtype, to_string(entry.shape));
  }
  for (const Parameter& parameter : network.parameters) {
    if (parameter.is_constant) tensors.erase(parameter.name);
  }
  for (const auto& [name, kinds] : tensors) {
    const auto describe = [&tensor = name](const std::string& kind) {
      return kind.empty() ? fmt::format("no '{}'", tensor) : fmt::format("'{}' of {}", tensor, kind);
    };
    require_same(file_, "model, optimizer, ema or --freeze", describe(kinds.first), describe(kinds.second));
  }
}

}  // namespace soybean
