#include <cmath>

#include "apps/commands.h"
#include "apps/json_output.h"
#include "engine/core/text.h"
#include "train/classifier/choose_data.h"
#include "train/classifier/trained_model.h"

namespace soybean {

void run_eval(const Options& options) {
  if (options.data == kSynthetic)
    throw InputError("--data synthetic has no end and no meaning to score; give a file or folder");
  const Devices devices(options, options.job);
  agree_on_flags(options);
  const TrainedModel trained(options, *options.job);
  DataRequest request = choose_data_request(options, devices, trained.model);
  request.held_out_only = !options.val_fraction;
  DataParts parts = choose_data(options, request);
  const std::unique_ptr<Dataset> data =
      match_classes(std::move(parts.held_out ? parts.held_out : parts.train), parts.classes, trained.classes,
                    options.weights.value_or("the model"));
  check_labels(*data, class_count(trained.model));

  Session session = trained.load(devices, options, *data, Mode::Evaluation);
  report_data(parts);
  const Evaluation scores = evaluate(session.runner(), *data, {request.threads}).value();
  if (!std::isfinite(scores.loss))
    throw RunError("the loss is NaN or infinite. Check the data for NaN or huge values.");
  if (options.json) {
    return print_json({{"loss", scores.loss},
                       {"accuracy", scores.accuracy},
                       {"top5", scores.top5},
                       {"samples", scores.samples},
                       {"skipped_images", parts.skipped.size()}});
  }
  fmt::print("Accuracy: {:.2f}% (top-5 {:.2f}%), and loss {:.4f}, on {} of {}.\n", 100 * scores.accuracy,
             100 * scores.top5, scores.loss, plural(scores.samples, "sample"), printable(data->source()));
}

}  // namespace soybean
