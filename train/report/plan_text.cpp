#include "train/report/plan_text.h"

#include <nlohmann/json.hpp>

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "train/report/table.h"

namespace soybean {
namespace {

nlohmann::ordered_json contender_as_json(const Contender& contender) {
  return {{"bytes_per_step", contender.traffic.total},       {"peak_memory_bytes", contender.peak_memory},
          {"predicted_seconds", contender.timeline.seconds}, {"transfers_per_step", contender.timeline.transfers},
          {"devices_used", contender.devices_used},          {"stages", contender.stages},
          {"microbatches", contender.microbatches},          {"fits", contender.fits}};
}

}  // namespace

std::string plan_as_json(const PlanReport& report, const Graph& graph) {
  const Plan& plan = report.planned.plan;
  nlohmann::ordered_json result = {{"model", report.model},
                                   {"devices", plan.devices()},
                                   {"cuts", plan.cuts},
                                   {"batch", report.recipe.batch},
                                   {"parameters", graph.parameter_count()}};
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

std::string plan_as_text(const PlanReport& report, const Graph& graph) {
  const auto bytes = [](int64_t count) { return count > 0 ? format_bytes(count) : "-"; };
  Table layers({"layer", "op", "split", "sent", "memory", "time"}, 3);
  std::vector<std::string> names;
  std::vector<std::string> splits;
  for (const LayerReport& layer : report.layers) {
    names.push_back(layer.name);
    splits.push_back(layer.op + " " + layer.split);
  }
  for (const Repeat& repeat : find_repeats(names, splits)) {
    for (size_t i = 0; i < repeat.length; ++i) {
      LayerReport all = report.layers[repeat.first + i];
      for (size_t block = 1; block < repeat.count; ++block) {
        const LayerReport& layer = report.layers[repeat.first + block * repeat.length + i];
        all.bytes += layer.bytes;
        all.memory_bytes += layer.memory_bytes;
        all.seconds += layer.seconds;
      }
      layers.add({repeated_name(names, repeat, i), all.op, all.split, bytes(all.bytes), bytes(all.memory_bytes),
                  format_duration(all.seconds)});
    }
  }
  Table plans({"plan", "sent per step", "memory per device", "predicted step", "speed-up"}, 1);
  for (const Contender& contender : report.contenders) {
    plans.add({contender.name, format_bytes(contender.traffic.total),
               (contender.fits ? "" : "too much: ") + format_bytes(contender.peak_memory),
               format_duration(contender.timeline.seconds), fmt::format("{:.2f}", report.speedup(contender))});
  }
  std::string text = fmt::format("{}: {} parameters, {}, on {}\n\n{}\n{}\n{}\n", printable(report.model),
                                 format_count(graph.parameter_count()), batch_in_words(report.recipe),
                                 plural(report.planned.plan.devices(), "device"), layers.format(), plans.format(),
                                 printable(report.machine));
  text += fmt::format("Beside that memory, kernels take up to {} on a device, and a process {} on its host.\n",
                      format_bytes(report.workspace_bytes), format_bytes(report.host_bytes));
  if (report.spare_logit_bytes > 0)
    text += fmt::format("A GPU with memory to spare also keeps {} of logits for each micro-batch under way.\n",
                        format_bytes(report.spare_logit_bytes));
  for (const std::string& note : report.notes) text += note + "\n";
  if (!report.simulated) text += "At this size, times and memory are estimates, and the times count no overlap.\n";
  return text;
}

}  // namespace soybean
