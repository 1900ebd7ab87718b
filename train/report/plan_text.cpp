#include "train/report/plan_text.h"

#include <nlohmann/json.hpp>

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "train/report/plan_words.h"
#include "train/report/table.h"

namespace soybean {
namespace {

nlohmann::ordered_json contender_as_json(const Contender& contender) {
  return {{"bytes_per_step", contender.traffic.total},
          {"peak_memory_bytes", contender.peak_memory},
          {"predicted_seconds", contender.timeline.seconds},
          {"transfers_per_step", contender.timeline.transfers},
          {"devices_used", contender.devices_used},
          {"stages", contender.stages},
          {"microbatches", contender.microbatches},
          {"fits", contender.fits},
          {"estimated", contender.is_estimate}};
}

nlohmann::ordered_json device_as_json(const DeviceReport& device, bool is_simulated) {
  const auto known = [](bool is_known, auto value) {
    return is_known ? nlohmann::ordered_json(value) : nlohmann::ordered_json();
  };
  return {{"name", device.name},
          {"layers", device.layers},
          {"peak_memory_bytes", device.peak_memory_bytes},
          {"memory_bytes", known(device.memory_bytes > 0, device.memory_bytes)},
          {"busy_seconds", known(is_simulated, device.usage.busy())},
          {"product_seconds", known(is_simulated, device.usage.products)},
          {"attention_seconds", known(is_simulated, device.usage.attention)},
          {"transfer_seconds", known(is_simulated, device.usage.transfers)}};
}

std::string devices_table(const PlanReport& report) {
  Table table({"device", "", "layers", "memory", "busy"}, 3);
  for (const DeviceRow& row : device_rows(report))
    table.add({row.numbers, row.most.name, row.most.layers, row.memory_in_words(), row.busy_in_words()});
  return table.format();
}

std::string layers_table(const PlanReport& report, bool in_full) {
  constexpr size_t kMostRows = 24;
  const auto bytes = [](int64_t count) { return count > 0 ? format_bytes(count) : "-"; };
  const LayerRows all = fold_blocks(report.layers);
  Table table({"layer", "op", "split", "sent", "memory", "time"}, 3);
  for (const LayerReport& row : in_full ? all : shorten(report.layers, kMostRows))
    table.add({row.name, row.op, row.split, bytes(row.bytes), bytes(row.memory_bytes), format_duration(row.seconds)});
  if (in_full || all.size() <= kMostRows) return table.format();
  return fmt::format("{}  A row here stands for several layers; {} has each.\n", table.format(),
                     report.front == Front::Command ? "--layers" : "plan.in_full()");
}

std::string plans_table(const PlanReport& report) {
  const Contender* yardstick = report.yardstick();
  Table table({"plan", "sent per step", "memory per device", "predicted step", yardstick != nullptr ? "speed-up" : ""},
              1);
  for (const Contender& contender : report.contenders) {
    const std::string about = contender.is_estimate ? "~" : "";
    table.add({contender.name, format_bytes(contender.traffic.total),
               (contender.fits ? "" : "too much: ") + about + format_bytes(contender.peak_memory),
               about + format_duration(contender.timeline.seconds),
               yardstick != nullptr ? report.speedup(contender) : ""});
  }
  return table.format();
}

}  // namespace

std::string plan_as_json(const PlanReport& report) {
  const Plan& plan = report.planned.plan;
  nlohmann::ordered_json result = {{"model", report.model},
                                   {"devices", plan.devices()},
                                   {"cuts", plan.cuts},
                                   {"batch", report.recipe.batch},
                                   {"parameters", report.parameters},
                                   {"trained_parameters", report.trained_parameters}};
  result.update(contender_as_json(report.contenders.front()));
  result.update({{"bytes_per_cut", report.contenders.front().traffic.per_cut},
                 {"workspace_bytes", report.workspace_bytes},
                 {"spare_logit_bytes", report.spare_logit_bytes},
                 {"host_bytes", report.host_bytes},
                 {"shares", plan.shares},
                 {"state_shares", plan.state_shares},
                 {"notes", report.notes},
                 {"search_seconds", report.planned.search_seconds},
                 {"optimal", report.planned.optimal},
                 {"simulated", report.simulated},
                 {"machine", report.machine}});
  if (report.tokens > 0) result["tokens_per_second"] = static_cast<double>(report.tokens) / report.seconds();
  for (const DeviceReport& device : report.devices)
    result["per_device"].push_back(device_as_json(device, report.simulated));
  for (const LayerReport& layer : report.layers) {
    result["layers"].push_back(
        {{"name", layer.name},
         {"op", layer.op},
         {"split", layer.split},
         {"stage", layer.stage >= 0 ? nlohmann::ordered_json(layer.stage + 1) : nlohmann::ordered_json()},
         {"recomputed", plan.recomputed.contains(layer.group)},
         {"bytes", layer.bytes},
         {"memory_bytes", layer.memory_bytes},
         {"predicted_seconds", layer.seconds}});
  }
  for (size_t i = 1; i < report.contenders.size(); ++i)
    result["baselines"][report.contenders[i].name] = contender_as_json(report.contenders[i]);
  return result.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace);
}

std::string plan_as_text(const PlanReport& report, bool in_full) {
  std::string text = fmt::format("{}: {}, on {}\n{}\n", printable(report.model), model_in_words(report),
                                 plural(report.planned.plan.devices(), "device"), speed_in_words(report));
  if (report.simulated) text += limit_in_words(report) + "\n";
  for (const std::string& note : report.notes) text += note + "\n";
  text += fmt::format("\n{}\n{}\n{}\n{}\n{}\n", devices_table(report), layers_table(report, in_full),
                      plans_table(report), printable(report.machine), report.accuracy);
  text += fmt::format("Beside that memory, kernels take up to {} on a device, and a process {} on its host.\n",
                      format_bytes(report.workspace_bytes), format_bytes(report.host_bytes));
  if (report.spare_logit_bytes > 0)
    text += fmt::format("A GPU with memory to spare also keeps {} of logits for each micro-batch under way.\n",
                        format_bytes(report.spare_logit_bytes));
  if (!report.simulated) text += "At this size, times and memory are estimates, and the times count no overlap.\n";
  return text;
}

}  // namespace soybean
