#include "train/checkpoint.h"

#include <algorithm>
#include <charconv>

#include "engine/core/text.h"
#include "train/checkpoint_parts.h"

namespace soybean {
namespace {

SafetensorsFile open_whole(const std::filesystem::path& path, bool checks) {
  try {
    SafetensorsFile file(path);
    if (!checks || file.checksum_holds()) return file;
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

void save_checkpoint(const std::filesystem::path& path, const RunIdentity& run, int64_t step, int64_t microbatches,
                     Executor& executor, const std::set<std::string>& constants) {
  Metadata metadata = {{"format_version", std::to_string(kOneFileVersion)},
                       {"step", std::to_string(step)},
                       {"seed", std::to_string(run.seed)},
                       {"shuffle", run.shuffle ? "true" : "false"},
                       {"batch", std::to_string(run.batch)},
                       {"data", run.data},
                       {"model", format_names(run.model)},
                       {"classes", format_names(run.classes)}};
  metadata.insert(run.notes.begin(), run.notes.end());
  if (microbatches != step) metadata["microbatches"] = std::to_string(microbatches);
  StateWriter(path, StateWriter::Layout::OneFile, {{run.shapes, {}, metadata, true}, {}, constants}, &executor.state(),
              executor.job())
      .write();
}

std::map<std::string, Shape> persistent_shapes(const Graph& graph) {
  std::map<std::string, Shape> shapes;
  for (const TensorInfo& tensor : graph.tensors()) {
    if (tensor.kind == TensorKind::Parameter || tensor.kind == TensorKind::State) shapes[tensor.name] = tensor.shape;
  }
  return shapes;
}

Checkpoint::Checkpoint(const std::filesystem::path& path, int reader, int readers)
    : file_(open_whole(path, reader == 0)) {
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
  const int64_t version = count("format_version");
  if (version != kOneFileVersion && version != kPartsVersion) {
    throw InputError("{} has format version {}, and this release reads {} and {}; use a later release", path.string(),
                     version, kOneFileVersion, kPartsVersion);
  }
  std::vector<SafetensorsFile> files = {file_};
  for (const std::string& part : version == kPartsVersion ? file_.names(kPartsKey) : std::vector<std::string>()) {
    if (!is_part_of(path, part))
      throw Damaged("the checkpoint {} is damaged: '{}' is no part's name", path.string(), part);
    files.push_back(open_whole(path.parent_path() / part, std::ssize(files) % readers == reader));
  }
  try {
    tensors_ = CheckpointTensors(std::move(files));
  } catch (const InputError& error) {
    throw Damaged("the checkpoint {} is damaged: {}", path.string(), error.what());
  }
  step_ = count("step");
  uint64_t seed = 0;
  const std::string digits = text("seed");
  if (const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), seed);
      error != std::errc() || *end != '\0') {
    throw Damaged("the checkpoint {} is damaged: its 'seed' is not a count", path.string());
  }
  microbatches_ = file_.metadata().contains("microbatches") ? count("microbatches") : step_;
  run_ = {file_.names("model"), 0, "", file_.names("classes"), seed, false, {}, file_.metadata()};
  if (version == kOneFileVersion) {
    run_.batch = count("batch");
    run_.data = text("data");
    run_.shuffle = text("shuffle") == "true";
  }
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
  return tensors_.entries().contains(name) && tensors_.entries().at(name).shape == shape;
}

void Checkpoint::require_tensors(const Network& network) const {
  // The stored and the wanted type and shape of each.
  std::map<std::string, std::pair<std::string, std::string>> tensors;
  for (const auto& [name, shape] : persistent_shapes(*network.graph)) tensors[name].second = "F32 " + to_string(shape);
  for (const auto& [name, entry] : tensors_.entries()) {
    // A file that an ONNX model wrote may have other constants, which no optimizer's state is among.
    const bool is_state =
        tensors_.entries().contains(name.substr(0, name.rfind('.'))) && name.find('.') != std::string::npos;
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
