#include "apps/commands.h"
#include "apps/json_output.h"
#include "apps/plan_page.h"
#include "apps/table.h"
#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/text.h"
#include "tiling/lower/lower.h"
#include "tiling/report/plan_file.h"
#include "train/classifier/choose_model.h"

namespace soybean {
namespace {

Json as_json(const Contender& contender) {
  return {{"bytes_per_step", contender.traffic.total},       {"peak_memory_bytes", contender.peak_memory},
          {"predicted_seconds", contender.timeline.seconds}, {"transfers_per_step", contender.timeline.transfers},
          {"devices_used", contender.devices_used},          {"stages", contender.stages},
          {"microbatches", contender.microbatches},          {"fits", contender.fits}};
}

Json as_json(const PlanReport& report, const Graph& graph) {
  const Plan& plan = report.planned.plan;
  Json result = {{"model", report.model},
                 {"devices", plan.devices()},
                 {"cuts", plan.cuts},
                 {"batch", report.recipe.batch},
                 {"parameters", graph.parameter_count()}};
  result.update(as_json(report.contenders.front()));
  result.update({{"bytes_per_cut", report.contenders.front().traffic.per_cut},
                 {"workspace_bytes", report.workspace_bytes},
                 {"shares", plan.shares},
                 {"state_shares", plan.state_shares},
                 {"notes", report.notes},
                 {"search_seconds", report.planned.search_seconds},
                 {"optimal", report.planned.optimal},
                 {"simulated", report.simulated},
                 {"machine", report.machine}});
  for (const LayerReport& layer : report.layers) {
    result["layers"].push_back({{"name", layer.name},
                                {"op", layer.op},
                                {"split", layer.split},
                                {"stage", layer.stage >= 0 ? Json(layer.stage + 1) : Json()},
                                {"recomputed", plan.recomputed.contains(layer.group)},
                                {"bytes", layer.bytes},
                                {"memory_bytes", layer.memory_bytes},
                                {"predicted_seconds", layer.seconds}});
  }
  for (size_t i = 1; i < report.contenders.size(); ++i)
    result["baselines"][report.contenders[i].name] = as_json(report.contenders[i]);
  return result;
}

void print_report(const PlanReport& report, const Graph& graph) {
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
  fmt::print("{}: {} parameters, {}, on {}\n\n{}\n{}\n{}\n", printable(report.model),
             format_count(graph.parameter_count()), batch_in_words(report.recipe),
             plural(report.planned.plan.devices(), "device"), layers.format(), plans.format(),
             printable(report.machine));
  if (report.workspace_bytes > 0)
    fmt::print("Kernels take up to {} of workspace beside that memory.\n", format_bytes(report.workspace_bytes));
  for (const std::string& note : report.notes) fmt::print("{}\n", note);
  if (!report.simulated) fmt::print("At this size, times and memory are estimates, and the times count no overlap.\n");
}

std::string describe_machine(const Options& options, const Topology& topology, int devices) {
  const std::string stretched = devices > topology.devices() ? fmt::format(", stretched to {} devices", devices) : "";
  return options.topology
             ? fmt::format("Times are predicted for the topology '{}'{}.", topology.name, stretched)
             : fmt::format("Times assume the topology '{}'{}; pass --topology for another.", topology.name, stretched);
}

/// A topology or a saved plan says how many devices there are, unless --devices does.
Options with_devices(Options options, const ModelGraphs& graphs) {
  if (options.devices || options.job->size() > 1) return options;
  if (options.plan) {
    options.devices = std::to_string(read_plan(*options.plan, graphs.workload(), graphs.in_parts()).devices());
  } else if (options.topology) {
    options.devices = std::to_string(read_topology(*options.topology).devices());
  }
  return options;
}

}  // namespace

void run_plan(const Options& options) {
  if (options.save && options.job->leads()) check_can_save_plan(*options.save);
  if (options.html && options.job->leads()) check_can_replace(*options.html, "<!doctype html>", "page");
  const Model model = choose_model(options);
  ModelGraphs graphs = graphs_of(model);
  const Devices devices(with_devices(options, graphs), options.job, false);
  if (!options.job->leads()) return;
  if (options.program && (*options.program >= devices.count() || devices.count() > kMaxWorkers || options.json)) {
    throw InputError("--program takes a device from 0 to {}, for up to {} devices and without --json",
                     devices.count() - 1, kMaxWorkers);
  }

  const Session session(std::move(graphs), devices, options, 0);
  const Workload step = session.graphs().workload();
  const Graph& graph = *step.graph;
  const Plan& plan = session.planning().plan();
  PlanReport report(session);
  report.model = model.name;
  report.machine = describe_machine(options, session.planning().topology, devices.count());

  if (options.save) write_text_file(*options.save, format_plan(step, plan, model.name));
  if (options.html) write_text_file(*options.html, plan_page(report, graph));
  if (options.json) return print_json(as_json(report, graph));
  print_report(report, graph);
  if (!options.program) return;
  const std::vector<PassesToLower> programs = programs_of(step, plan);
  for (const auto& [passes, count] : programs) {
    if (programs.size() > 1)
      fmt::print("\n{} of {}:", count > 1 ? fmt::format("{} micro-batches", count) : "A micro-batch",
                 Workload(*passes.front().graph).batch());
    fmt::print("\n{}", to_string(lower(graph, plan, passes).devices[*options.program]));
  }
}

}  // namespace soybean
