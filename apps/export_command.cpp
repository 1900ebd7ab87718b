#include "apps/commands.h"
#include "apps/json_output.h"
#include "engine/core/file.h"
#include "engine/core/text.h"
#include "models/onnx/export.h"
#include "train/classifier/trained_model.h"

namespace soybean {

void run_export(const Options& options) {
  agree_on_flags(options);
  const TrainedModel trained(options, *options.job);
  if (!options.job->leads()) return;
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
