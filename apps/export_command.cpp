#include "apps/commands.h"
#include "apps/json_output.h"
#include "engine/core/file.h"
#include "engine/core/text.h"
#include "models/hugging_face/run_output.h"
#include "models/onnx/export.h"
#include "models/weights_export.h"
#include "train/run/trained_model.h"

namespace soybean {
namespace {

void export_safetensors(const Options& options, const TrainedModel& trained) {
  const std::filesystem::path folder = options.safetensors.value();
  const std::optional<int64_t> shard_bytes =
      options.shard_size ? parse_bytes(*options.shard_size) : std::numeric_limits<int64_t>::max();
  if (!shard_bytes)
    throw InputError("--shard-size must be a size such as 5GB, not '{}'", options.shard_size.value_or(""));
  std::error_code error;
  if (exists(folder, error) && !(is_directory(folder, error) && is_empty(folder, error)))
    throw InputError("--safetensors {}: that exists and is not empty; give a new folder", folder.string());
  if (create_directories(folder, error); error)
    throw InputError("cannot make the folder {}: {}", folder.string(), error.message());

  const ElementType type = options.dtype == "bf16" ? ElementType::BFloat16 : ElementType::Float32;
  if (trained.model.hugging_face() != nullptr) write_hugging_face_files(trained.model, trained.classes, folder, type);
  const int64_t shards = export_weights(folder, trained.network, trained.weights, type, *shard_bytes);
  const int64_t parameters = trained.network.graph->parameter_count();
  if (options.json)
    return print_json({{"safetensors", folder.string()}, {"shards", shards}, {"parameters", parameters}});
  fmt::print("Wrote {}: {} parameters as {}, in {}.\n", printable(folder.string()), format_count(parameters),
             name_of(type), plural(shards, "file"));
}

}  // namespace

void run_export(const Options& options) {
  if (options.onnx.empty() && !options.safetensors) throw InputError("--onnx is required, or else --safetensors");
  agree_on_flags(options);
  const TrainedModel trained(options, *options.job);
  if (!options.job->leads()) return;
  if (options.safetensors) return export_safetensors(options, trained);
  // A file that another program exported, MODEL above all, holds what ours does not.
  check_can_replace(options.onnx, kOnnxProducer, "model that SoyBean exported");
  const OnnxFile file = export_onnx(trained.model, trained.weights);
  write_onnx(options.onnx, file);
  const int64_t parameters = trained.network.graph->parameter_count();
  if (options.json) return print_json({{"onnx", options.onnx}, {"opset", file.opset}, {"parameters", parameters}});
  fmt::print("Wrote {}: {} parameters, from '{}' to '{}', at opset {}.\n", printable(options.onnx),
             format_count(parameters), file.inputs.front().name, file.outputs.front().name, file.opset);
}

}  // namespace soybean
