#include "train/classifier/metrics_log.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "engine/core/file.h"

namespace soybean {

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
    if (number("step") < 0 || number("step") > static_cast<double>(step)) break;
    logged.bytes += std::ssize(text) + 1;
    logged.step = std::llround(number("step"));
    if (number("step") != static_cast<double>(step)) continue;
    if (line.contains("loss")) logged.loss = number("loss");
    if (line.contains("val_loss"))
      logged.evaluation = {number("val_loss"), number("val_accuracy"), number("val_top5"),
                           std::llround(number("val_samples"))};
  }
  return logged;
}

MetricsLog::MetricsLog(std::filesystem::path path, int64_t bytes)
    : path_(std::move(path)), file_(path_, std::ios::app) {
  if (!file_)
    throw InputError("cannot write in {}: {}. Give another --out.", path_.parent_path().string(), last_system_error());
  if (std::filesystem::is_regular_file(path_)) std::filesystem::resize_file(path_, bytes);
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
  if (step.grad_norm) line["grad_norm"] = *step.grad_norm;
  append(line.dump());
}

void MetricsLog::record(int64_t step, const Evaluation& evaluation) {
  const nlohmann::ordered_json line = {{"step", step},
                                       {"val_loss", evaluation.loss},
                                       {"val_accuracy", evaluation.accuracy},
                                       {"val_top5", evaluation.top5},
                                       {"val_samples", evaluation.samples}};
  append(line.dump());
}

}  // namespace soybean
