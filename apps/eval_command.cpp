#include <cmath>

#include "apps/commands.h"
#include "apps/json_output.h"
#include "engine/core/log.h"
#include "engine/core/text.h"
#include "train/report/table.h"
#include "train/run/choose_classes.h"
#include "train/run/choose_data.h"
#include "train/run/description.h"
#include "train/run/evaluation.h"
#include "train/run/trained_model.h"

namespace soybean {

namespace {

/// The samples that a run held out with --val-fraction, if MODEL is that run and this is its data. With only its
/// weights, it warns.
std::optional<DataParts> held_out_by_run(const Options& options, const Devices& devices, const TrainedModel& trained) {
  const std::optional<HeldOutFraction> held = held_out_fraction(trained.weights.metadata());
  if (options.val_fraction || !held) return std::nullopt;
  DataChoice choice = options;  // NOLINT(cppcoreguidelines-slicing): it is only these that are wanted
  choice.val_fraction = held->fraction;
  try {
    DataParts parts = choose_data(choice, trained.data_request(choice, devices));
    if (data_in_words(*parts.held_out) != held->samples) return std::nullopt;
    if (!options.is_run) {
      log_warning(
          fmt::format("the weights were trained on most of these samples. To score only those that were held out, pass "
                      "--val-fraction {}.",
                      held->fraction));
      return std::nullopt;
    }
    log_info(
        fmt::format("This is the run's own data, so only the part that it held out with --val-fraction {} is scored.",
                    held->fraction));
    return parts;
  } catch (const InputError&) {
    // Other data need not have a part to hold out. Any real fault shows when it is opened again.
    return std::nullopt;
  }
}

Json ratio(int64_t part, int64_t whole) {
  return whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 0;
}

Json classes_as_json(const ClassCounts& counts, const std::vector<std::string>& names) {
  Json all = Json::array();
  for (size_t k = 0; k < counts.classes.size(); ++k) {
    const ClassCounts::Counts& own = counts.classes[k];
    all.push_back({{"class", k < names.size() ? names[k] : std::to_string(k)},
                   {"samples", own.samples},
                   {"precision", ratio(own.right, own.predicted)},
                   {"recall", ratio(own.right, own.samples)}});
  }
  return all;
}

void print_classes(const Json& classes) {
  Table table({"class", "samples", "precision", "recall"}, 1);
  const auto percent = [](const Json& share) { return fmt::format("{:.1f}%", 100 * share.get<double>()); };
  for (const Json& row : classes)
    table.add({printable(row["class"].get<std::string>()), format_count(row["samples"].get<int64_t>()),
               percent(row["precision"]), percent(row["recall"])});
  fmt::print("\n{}", table.format());
}

}  // namespace

void run_eval(const Options& options) {
  if (options.data == kSynthetic)
    throw InputError("--data synthetic has no end and no meaning to score; give a file or folder");
  const Devices devices(options, options.job);
  agree_on_flags(options);
  TrainedModel trained(options, *options.job);
  const Model& model = trained.model;
  const DataRequest request = trained.data_request(options, devices);
  std::optional<DataParts> own = held_out_by_run(options, devices, trained);
  DataParts parts = own ? std::move(*own) : choose_data(options, request);
  trained.model = fitted_to_rows(model, parts);
  const int64_t outputs = class_count(model);
  const std::vector<std::string> known =
      trained.classes.empty() ? numbered_classes(options, parts, outputs) : trained.classes;
  if (known.empty() && !parts.classes.empty() && std::ssize(parts.classes) < outputs) {
    parts.warnings.push_back(
        fmt::format("{} has {} classes, and the model {}. Its weights have no names, so the data's are taken for its "
                    "first outputs, and the scores mean nothing if that is wrong. Give data with every class, or name "
                    "each folder by its output's number.",
                    options.data, parts.classes.size(), outputs));
  }
  const std::unique_ptr<Dataset> data = match_classes(std::move(parts.held_out ? parts.held_out : parts.train),
                                                      parts.classes, known, options.weights.value_or("the model"));
  check_answers(*data, model);

  Session session = trained.load(devices, options, *data, Mode::Evaluation);
  report_data(parts);
  ClassCounts counts;
  const Evaluation scores = evaluate(session.runner(), *data, {request.threads, {}, model.loss}, &counts).value();
  if (!std::isfinite(scores.loss))
    throw RunError("the loss is NaN or infinite. Check the data for NaN or huge values.");

  std::vector<std::string> names = known.empty() ? parts.classes : known;
  // One output for two classes says whether it is the second.
  if (outputs == 1 && names.size() == 2) names = {names.back()};
  const Json classes = classes_as_json(counts, names);
  if (options.json) {
    Json result = {{"loss", scores.loss}};
    if (model.is_language()) result.update({{"perplexity", std::exp(scores.loss)}, {"tokens", scores.labels}});
    if (scores.accuracy) result["accuracy"] = *scores.accuracy;
    if (scores.top5) result["top5"] = *scores.top5;
    result.update({{"samples", scores.samples}, {"skipped_images", parts.skipped.size()}});
    if (!classes.empty()) result["per_class"] = classes;
    if (!counts.confusion.empty()) result["confusion"] = counts.confusion;
    return print_json(result);
  }
  if (model.is_language()) {
    return fmt::print("Perplexity: {:.2f}, and loss {:.4f}, on {} in {} of {}.\n", std::exp(scores.loss), scores.loss,
                      plural(scores.labels, "token"), plural(scores.samples, "row"), printable(data->source()));
  }
  const std::string top5 = scores.top5 ? fmt::format(" (top-5 {:.2f}%)", 100 * *scores.top5) : "";
  fmt::print("{} {:.4f}, on {} of {}.\n",
             scores.accuracy ? fmt::format("Accuracy: {:.2f}%{}, and loss", 100 * *scores.accuracy, top5) : "Loss:",
             scores.loss, plural(scores.samples, "sample"), printable(data->source()));
  if (!classes.empty() && std::ssize(classes) <= ClassCounts::kMostConfused) print_classes(classes);
}

}  // namespace soybean
