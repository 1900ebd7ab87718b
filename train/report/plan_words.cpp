#include "train/report/plan_words.h"

#include <algorithm>
#include <cmath>

#include "engine/core/text.h"

namespace soybean {
namespace {

/// Up to so many devices have a row each.
constexpr size_t kMostSingleRows = 4;

std::string percent(double share) { return fmt::format("{:.0f}%", 100 * share); }

}  // namespace

std::string model_in_words(const PlanReport& report) {
  return fmt::format("{} parameters, {} trained, {}", format_count(report.parameters),
                     report.trained_parameters == report.parameters ? "all" : format_count(report.trained_parameters),
                     batch_in_words(report.recipe));
}

std::string speed_in_words(const PlanReport& report) {
  const double rate = static_cast<double>(report.tokens > 0 ? report.tokens : report.recipe.batch) / report.seconds();
  return fmt::format("Predicted: {} a step, which is {} {} a second.", format_duration(report.seconds()),
                     rate >= 100 && rate < 1e18 ? format_count(std::llround(rate)) : fmt::format("{:.2g}", rate),
                     report.tokens > 0 ? "tokens" : "samples");
}

std::string limit_in_words(const PlanReport& report) {
  if (!report.simulated) return "";
  const auto busy = [](const DeviceReport& device) { return device.usage.busy(); };
  const Usage& usage = std::ranges::max_element(report.devices, {}, busy)->usage;
  const double step = report.seconds();
  const double waiting = std::max(step - usage.busy(), 0.0);
  double sending = 0;
  for (const DeviceReport& device : report.devices) sending = std::max(sending, device.usage.transfers);
  const Contender& own = report.contenders.front();
  const double filling = step * (1 - 1 / pipeline_stretch(own.stages, own.microbatches));
  const char* limit = waiting > usage.busy() / 2 ? (filling > sending ? "filling the pipeline" : "the links")
                      : usage.others > usage.products + usage.attention ? "the memory's speed, and starting kernels"
                                                                        : "arithmetic";
  return fmt::format("The limit is {}. The busiest device spends {} in products, {}{} in other kernels and {} waiting.",
                     limit, percent(usage.products / step),
                     usage.attention > 0 ? percent(usage.attention / step) + " in attention, " : "",
                     percent(usage.others / step), percent(waiting / step));
}

std::string DeviceRow::memory_in_words() const {
  return format_bytes(most.peak_memory_bytes) + (most.memory_bytes > 0 ? " of " + format_bytes(most.memory_bytes) : "");
}

std::string DeviceRow::busy_in_words() const { return busy < 0 ? "-" : percent(busy); }

std::vector<DeviceRow> device_rows(const PlanReport& report) {
  const std::vector<DeviceReport>& all = report.devices;
  std::vector<DeviceRow> rows;
  for (size_t first = 0, end = 0; first < all.size(); first = end) {
    DeviceReport most = all[first];
    const auto is_alike = [&](const DeviceReport& other) {
      return other.name == most.name && other.layers == most.layers && other.memory_bytes == most.memory_bytes;
    };
    for (end = first + 1; end < all.size() && all.size() > kMostSingleRows && is_alike(all[end]); ++end) {
      most.peak_memory_bytes = std::max(most.peak_memory_bytes, all[end].peak_memory_bytes);
      if (all[end].usage.busy() > most.usage.busy()) most.usage = all[end].usage;
    }
    rows.push_back({end - first > 1 ? fmt::format("{}-{}", first, end - 1) : std::to_string(first), most,
                    report.simulated ? most.usage.busy() / report.seconds() : -1});
  }
  return rows;
}

}  // namespace soybean
