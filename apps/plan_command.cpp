#include "apps/commands.h"
#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/text.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/topology_file.h"
#include "tiling/report/plan_file.h"
#include "train/report/plan_page.h"
#include "train/report/plan_text.h"
#include "train/run/choose_model.h"

namespace soybean {
namespace {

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
  const PlanReport report(session, model.name, Front::Command);

  if (options.save) write_text_file(*options.save, format_plan(step, plan, model.name));
  if (options.html) write_text_file(*options.html, plan_page(report, graph));
  if (options.json) return fmt::print("{}\n", plan_as_json(report));
  fmt::print("{}", plan_as_text(report, options.layers));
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
