#include "train/run/metrics_log.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "engine/core/file.h"

namespace soybean {

namespace {

std::ofstream open_to_append(const std::filesystem::path& path) {
  std::ofstream file(path, std::ios::app);
  if (!file)
    throw InputError("cannot write in {}: {}. Give another --out.", path.parent_path().string(), last_system_error());
  return file;
}

}  // namespace

std::vector<std::pair<std::string, double>> named_scores(const Evaluation& evaluation) {
  std::vector<std::pair<std::string, double>> scores = {{"val_loss", evaluation.loss}};
  if (evaluation.accuracy) scores.emplace_back("val_accuracy", *evaluation.accuracy);
  if (evaluation.top5) scores.emplace_back("val_top5", *evaluation.top5);
  return scores;
}

LoggedSteps read_metrics(const std::filesystem::path& path, int64_t step) {
  LoggedSteps logged;
  std::ifstream file(path, std::ios::binary);
  const auto flat = [](int depth, auto /*event*/, auto& /*value*/) { return depth <= 2; };
  // A line without its newline was cut short.
  for (std::string text; std::getline(file, text) && !file.eof();) {
    const auto line = nlohmann::json::parse(text, flat, false);
    const auto number = [&](const char* key) {
      return line.contains(key) && line[key].is_number() ? line[key].get<double>() : -1;
    };
    const auto share = [&](const char* key) { return number(key) < 0 ? std::nullopt : std::optional(number(key)); };
    if (number("step") < 0 || number("step") > static_cast<double>(step)) break;
    logged.bytes += std::ssize(text) + 1;
    logged.step = std::llround(number("step"));
    if (number("step") != static_cast<double>(step)) continue;
    if (line.contains("loss")) logged.loss = number("loss");
    if (line.contains("val_loss"))
      logged.evaluation = {number("val_loss"), share("val_accuracy"), share("val_top5"),
                           std::llround(number("val_samples"))};
  }
  return logged;
}

MetricsLog::MetricsLog(std::filesystem::path path, const LoggedSteps& logged)
    : path_(std::move(path)), file_(open_to_append(path_)), events_(path_.parent_path(), logged.step) {
  if (std::filesystem::is_regular_file(path_)) std::filesystem::resize_file(path_, logged.bytes);
}

void MetricsLog::append(const std::string& line) {
  if (!(file_ << line << '\n' << std::flush))
    throw RunError("cannot write {}: {}", path_.string(), last_system_error());
}

void MetricsLog::record(const StepRecord& step) {
  nlohmann::ordered_json line = {{"step", step.step},
                                 {"epoch", step.epoch},
                                 {"loss", step.loss},
                                 {"lr", step.lr},
                                 {"seconds", step.seconds},
                                 {"data_wait_seconds", step.data_wait_seconds},
                                 {"bytes_sent", step.bytes_sent}};
  std::vector<std::pair<std::string, double>> scalars = {
      {"loss", step.loss}, {"lr", step.lr}, {"seconds", step.seconds}};
  if (step.grad_norm) line["grad_norm"] = scalars.emplace_back("grad_norm", *step.grad_norm).second;
  append(line.dump());
  events_.record(step.step, scalars);
}

void MetricsLog::record(int64_t step, const Evaluation& evaluation) {
  nlohmann::ordered_json line = {{"step", step}};
  for (const auto& [key, score] : named_scores(evaluation)) line[key] = score;
  line["val_samples"] = evaluation.samples;
  append(line.dump());
  events_.record(step, named_scores(evaluation));
}

}  // namespace soybean
