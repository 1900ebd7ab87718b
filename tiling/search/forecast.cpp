#include "tiling/search/forecast.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include <fmt/format.h>

#include "engine/core/text.h"
#include "engine/program/memory_plan.h"
#include "tiling/cost/group_memory.h"
#include "tiling/lower/draft.h"
#include "tiling/lower/interleave.h"

namespace soybean {
namespace {

constexpr int kMostSimulatedDevices = 128;
/// In groups times devices.
constexpr int64_t kMostWorkOfSmallModel = 2000;
/// An estimate is at most this many times a forecast's time, and the memory of its passes. It knows of no fusion.
constexpr double kMostTimeError = 1.5;
constexpr double kMostMemoryError = 2;
/// In groups times devices: about a tenth of a second of lowering.
constexpr int64_t kMostWorkForEveryDevice = 3000;
/// Likewise in groups times passes.
constexpr int64_t kMostWorkForEveryPass = 6000;
/// In groups times passes times a stage's devices: about a second.
constexpr int64_t kMostWorkToShowExactly = 50'000;

/// The plan's time on a machine where a round takes a second, and nothing else takes any.
int64_t estimate_transfers(const Workload& step, const Plan& plan) {
  constexpr double kEndless = 1e30;
  Machine counting{{DeviceKind::Gpu, kEndless, kEndless, 0}, {}};
  double bandwidth = kEndless;
  for (size_t cut = 0; cut < plan.cuts.size(); ++cut) {
    if (cut >= plan.alike.size() || !plan.alike[cut]) bandwidth *= 2;
    counting.crossings.push_back({bandwidth, 1});
  }
  return std::llround(PlanCost(step, plan, counting).total(plan) / plan.stages());
}

Footprint estimate_footprint(const Workload& step, const Plan& plan, const PlanRequest& request) {
  return GroupMemory(*step.graph, plan)
      .footprint(request.input_slots, std::min(passes_in_flight(plan), step.microbatches()));
}

/// For each device, the first that has the same stage, shares and speed. That one has the largest tiles of them.
std::vector<int> first_alike(const Plan& plan) {
  std::vector<int> telling;
  for (int cut = 0; cut < std::ssize(plan.cuts); ++cut) {
    if (plan.is_staged_at(cut) || !ratio_at(plan.shares, cut).empty() || !ratio_at(plan.state_shares, cut).empty())
      telling.push_back(cut);
  }
  std::map<std::vector<double>, int> firsts;
  std::vector<int> like;
  for (int device = 0; device < plan.devices_used(); ++device) {
    std::vector<double> kind = {plan.machine ? plan.machine->of(device).rate() : 0};
    if (plan.machine && !plan.machine->sockets.empty()) kind.push_back(plan.machine->sockets[device].host);
    for (const int cut : telling) kind.push_back(coordinate(plan.cuts, device, cut));
    like.push_back(firsts.try_emplace(kind, device).first->second);
  }
  return like;
}

}  // namespace

/// A plan that has been lowered once, for all predictions.
class Forecaster::Trial {
 public:
  /// One for `every_device` has the request's last step too, and so gives no time.
  Trial(const Forecaster& forecaster, Plan plan, bool every_device = false);

  Timeline timeline() const;
  Footprint footprint();
  const std::vector<Program>& programs() const { return programs_; }

 private:
  const Forecaster& forecaster_;
  Plan plan_;
  Workload step_;
  /// For each device, the one that stands for it.
  std::vector<int> like_;
  /// Empty where they are estimated.
  std::vector<Program> programs_;
  std::vector<int> counts_;
  /// The passes that a long pipeline's program lacks.
  int skipped_ = 0;
};

Forecaster::Forecaster(Workload step, const PlanRequest& request)
    : step_(std::move(step)),
      request_(request),
      simulates_(device_count(request.cuts) <= kMostSimulatedDevices),
      routes_(std::make_shared<RouteBook>()) {}

Forecaster::Trial::Trial(const Forecaster& forecaster, Plan plan, bool every_device)
    : forecaster_(forecaster), plan_(std::move(plan)), step_(forecaster.step_of(plan_)), like_(plan_.devices_used()) {
  if (plan_.devices_used() > kMostSimulatedDevices) return;
  std::iota(like_.begin(), like_.end(), 0);
  if (!every_device && std::ssize(plan_.splits) * plan_.devices_used() > kMostWorkForEveryDevice)
    like_ = first_alike(plan_);
  // Routes for every device are large, and seldom wanted twice.
  const std::shared_ptr<RouteBook> routes = every_device ? std::make_shared<RouteBook>() : forecaster.routes_;
  for (PassesToLower& program : programs_of(step_, plan_)) {
    std::vector<PassToLower>& passes = program.passes;
    if (!every_device && step_.passes.size() <= 2 &&
        std::ssize(plan_.splits) * std::ssize(passes) > kMostWorkForEveryPass) {
      skipped_ = std::max(static_cast<int>(passes.size()) - 2 * passes_in_flight(plan_) - 1, 0);
      passes.erase(passes.begin(), passes.begin() + skipped_);
    }
    programs_.push_back(sketch(*step_.graph, plan_, program.passes, like_, routes));
    counts_.push_back(program.count);
  }
  if (!every_device || !forecaster.request_.last_step) return;
  for (const PassesToLower& program : programs_of(forecaster.request_.last_step(step_.microbatches()), plan_))
    programs_.insert(programs_.begin(), sketch(*step_.graph, plan_, program.passes, like_, routes));
}

Timeline Forecaster::Trial::timeline() const {
  const Machine& machine = plan_.machine ? *plan_.machine : forecaster_.request_.machine.value();
  if (programs_.empty()) {
    std::vector<double> costs = PlanCost(step_, plan_, machine).by_group(plan_);
    const double stretch = pipeline_stretch(plan_.stages(), step_.microbatches());
    for (double& cost : costs) cost *= stretch;
    return {std::accumulate(costs.begin(), costs.end(), 0.0), costs, estimate_transfers(step_, plan_)};
  }
  const auto groups = static_cast<int>(step_.graph->groups().size());
  Timeline total{0, std::vector<double>(groups)};
  for (size_t i = 0; i < programs_.size(); ++i) {
    const Timeline one = simulate(programs_[i], machine, groups, skipped_, passes_in_flight(plan_));
    total.usage.resize(like_.size());
    for (size_t device = 0; device < like_.size(); ++device)
      total.usage[device].add(one.usage[like_[device]], counts_[i]);
    total.seconds += counts_[i] * one.seconds;
    total.transfers += counts_[i] * one.transfers;
    // One stage's waits say nothing of the layers in the others.
    const std::vector<double>& parts = plan_.stages() > 1 ? one.kernels : one.per_group;
    for (int group = 0; group < groups; ++group) total.per_group[group] += counts_[i] * parts[group];
  }
  return total;
}

Footprint Forecaster::Trial::footprint() {
  const int slots = forecaster_.request_.input_slots;
  for (Program& program : programs_) {
    for (DeviceProgram& device : program.devices) place_buffers(device);
  }
  if (programs_.empty()) return estimate_footprint(step_, plan_, forecaster_.request_);
  Footprint found = measure_footprint(programs_, slots);
  for (std::vector<int64_t>* bytes : {&found.per_device, &found.lasting}) {
    for (size_t device = 0; device < like_.size(); ++device) (*bytes)[device] = (*bytes)[like_[device]];
  }
  found.is_partial = skipped_ > 0 || std::ranges::any_of(programs_[0].devices, &DeviceProgram::omitted);
  return found;
}

Timeline Forecaster::timeline(const Plan& plan) const { return Trial(*this, plan).timeline(); }

Footprint Forecaster::footprint(const Plan& plan) const { return Trial(*this, plan).footprint(); }

Forecast Forecaster::of(const Plan& plan, std::span<const Forecast> known) const {
  if (const auto found = std::ranges::find(known, plan, &Forecast::plan); found != known.end()) return *found;
  Trial trial(*this, plan);
  return {plan, trial.timeline(), trial.footprint()};
}

bool Forecaster::is_small(int devices) const {
  return std::ssize(step_.graph->groups()) * devices <= kMostWorkOfSmallModel;
}

std::optional<Forecast> Forecaster::rule_out(const Plan& plan, double seconds) const {
  if (!simulates_ || !plan.machine || is_small(device_count(request_.cuts))) return std::nullopt;
  const Workload step = step_of(plan);
  PlanCost cost(step, plan, plan.machine);
  const double stretch = pipeline_stretch(plan.stages(), step.microbatches());
  Forecast rough{plan, {cost.total(plan) * stretch, {}}, estimate_footprint(step, plan, request_), true};
  // Kernels may hide any of the parameters' transfers, and a pipeline's. Each device is given the fullest one's memory.
  cost.set_weights({0, 0});
  const double hidden = plan.stages() > 1 ? 2 : 1;
  int64_t limit = 0;
  for (int device = 0; device < plan.devices_used(); ++device)
    limit = std::max(limit, request_.limit_of(plan.device_id(device)));
  const bool is_slow =
      std::max(cost.total(plan) * stretch / hidden, rough.timeline.seconds / 2 / hidden) > kMostTimeError * seconds;
  const auto lasting = static_cast<double>(rough.footprint.lasting.front());
  const double least =
      0.9 * lasting + (static_cast<double>(rough.footprint.bytes) - lasting) / kMostMemoryError / hidden;
  if (!is_slow && least <= static_cast<double>(limit)) return std::nullopt;
  return rough;
}

Footprint Forecaster::whole_footprint(const Plan& plan) const { return Trial(*this, plan, true).footprint(); }

void Forecaster::complete(Forecast& forecast) const {
  const Plan& plan = forecast.plan;
  const int64_t passes = plan.stages() > 1 ? step_of(plan).microbatches() : 1;
  const int64_t work = std::ssize(plan.splits) * passes * plan.devices_used() / plan.stages();
  if (forecast.footprint.is_complete || (!request_.runs && work > kMostWorkToShowExactly)) return;
  if (forecast.footprint.is_partial || request_.last_step) forecast.footprint = whole_footprint(plan);
  forecast.footprint.is_complete = true;
}

Fit Forecaster::fit(const Forecast& forecast) const {
  const Fit alone = fit_of(forecast.plan, forecast.footprint, request_, 0);
  if (!request_.is_limited() || !request_.limits_cover_workspace || !alone.fits() || forecast.is_estimate) return alone;
  return fit_of(forecast.plan, forecast.footprint, request_, workspace(forecast.plan, forecast.footprint));
}

int64_t Forecaster::workspace(const Plan& plan, const Footprint& footprint) const {
  if (request_.kind == DeviceKind::Gpu) return footprint.gpu_workspace;
  return cpu_workspace_bytes(Trial(*this, plan).programs(), request_.threads);
}

Fit fit_of(const Plan& plan, const Footprint& footprint, const PlanRequest& request, int64_t workspace) {
  Fit worst;
  bool state_fits = true;
  for (int device = 0; device < plan.devices_used(); ++device) {
    const Fit own{footprint.per_device[device] + workspace, request.limit_of(plan.device_id(device)), device};
    // Two loads that round alike may lie on either side of their limits.
    if (std::pair(!own.fits(), own.load()) > std::pair(!worst.fits(), worst.load())) worst = own;
    state_fits = state_fits && footprint.lasting[device] + workspace <= own.limit;
  }
  worst.state_fits = state_fits;
  worst.workspace = workspace;
  return worst;
}

std::string Fit::need_in_words() const {
  return format_bytes(needed) + (workspace > 0 ? fmt::format(" with {} of workspace", format_bytes(workspace)) : "");
}

std::string Fit::advice() const {
  return fmt::format("It takes {} more on each device, or more devices{}", format_bytes(needed - limit),
                     state_fits ? ", shorter rows or a smaller batch."
                                : ". The weights and their state are too large by themselves, whatever the batch.");
}

std::string largest_tensors(const Footprint& footprint) {
  std::vector<std::string> tensors;
  for (const Buffer& buffer : footprint.largest)
    tensors.push_back(buffer.name + " holds " + format_bytes(buffer.bytes()));
  return fmt::to_string(fmt::join(tensors, ", "));
}

double pipeline_stretch(int stages, int64_t microbatches) {
  if (microbatches > kMostPipelinedPasses) return stages;
  return static_cast<double>(microbatches + stages - 1) / static_cast<double>(microbatches);
}

}  // namespace soybean
