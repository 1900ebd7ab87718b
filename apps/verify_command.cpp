#include "apps/commands.h"
#include "apps/json_output.h"
#include "engine/core/error.h"
#include "engine/core/log.h"
#include "engine/core/text.h"
#include "tiling/cost/traffic.h"
#include "train/planning.h"
#include "train/report/plan_report.h"
#include "train/run/agreement.h"
#include "train/run/batch_feed.h"
#include "train/run/choose_model.h"

namespace soybean {

void run_verify(const Options& options) {
  const Devices devices(options, options.job);
  const Model model = choose_model(options);
  agree_on_flags(options);
  agree_on_model(*options.job, model);
  ModelGraphs graphs = graphs_of(model);
  StartingWeights weights = choose_weights(options, model, graphs.planned(), options.seed);
  weights.randomise_zeros();
  Session session(std::move(graphs), devices, options, options.seed);
  log_info(fmt::format("{}: one step of {} on {}, against one CPU worker.", model.name, batch_in_words(model.recipe),
                       devices.make_backend()->description()));
  for (const std::string& line : plan_in_brief(session)) log_info(line);

  const std::unique_ptr<Dataset> data = synthetic_data_for(model, options.seed);
  const Batch batch(*data, {}, 0);
  const BatchFeed feed(batch,
                       TargetRule(*session.graphs().planned().graph, model.loss).normalised(batch, model.recipe.batch));
  const Verification result = session.verify(weights, feed, model.recipe.batch, model.lr);
  if (!options.job->leads()) return;
  const Difference& worst = result.differences.front();
  const int64_t planned = predict_traffic(session.graphs().workload(), session.planning().plan()).total;
  if (options.json) {
    print_json({{"passed", result.passed() && result.bytes_sent == planned},
                {"verdict", result.verdict()},
                {"worst_tensor", worst.name},
                {"worst_error", worst.error},
                {"tolerance", result.tolerance},
                {"loss", result.loss},
                {"reference_loss", result.reference_loss},
                {"bytes_sent", result.bytes_sent},
                {"bytes_per_step", planned}});
  }
  const std::string limit = fmt::format("{:.{}e}", result.tolerance, result.tolerance == kVerifyTolerance ? 0 : 1);
  if (!result.passed()) {
    throw RunError("the runs differ in {} by {:.2g}, and the limit is {}", worst.name, worst.error, limit);
  }
  if (result.bytes_sent != planned)
    throw RunError("the step sent {} bytes, and the plan says {}", result.bytes_sent, planned);
  if (options.json) return;
  if (const Difference& least_sure = result.least_sure(); least_sure.unseen > kMostUnseen) {
    fmt::print(
        "Inconclusive: no tensor differs by more than rounding, but that could hide an error of {:.0f}% in {}. {}\n",
        100 * least_sure.unseen, printable(least_sure.name),
        options.precision.value_or("fp32") == "fp32" ? "Try a larger --batch." : "Check the plan in fp32 too.");
  } else {
    fmt::print("Passed: the loss and {} tensors agree within {}; {}.\n", result.differences.size() - 1, limit,
               worst.error > 0 ? fmt::format("the worst is {}, at {:.1e}", printable(worst.name), worst.error)
                               : "none differs by more than rounding");
  }
  fmt::print("The step sent {} bytes, as planned.\n", format_count(planned));
}

}  // namespace soybean
