#include "tiling/search/auto_planner.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "engine/core/error.h"
#include "tiling/plan/keeping.h"
#include "tiling/plan/stages.h"
#include "tiling/search/search.h"
#include "tiling/search/shortlist.h"
#include "tiling/search/sites.h"

namespace soybean {
namespace {

/// In pairs of tiles: about a second, and about a minute with up to a gigabyte of tables.
constexpr double kQuickExactWork = 1e8;
constexpr double kMostExactWork = 8e9;
/// In groups times devices: up to here, a dozen more searches take no time to speak of.
constexpr int64_t kMostWorkForEveryWay = 2000;
constexpr int kMostStages = 32;
/// The share of the parameters' transfers that is taken to be exposed, where only one guess is tried.
constexpr double kUsualExposure = 0.5;
/// Recomputing all that can be adds about a third to a step, and some of that may be given back.
constexpr double kRecomputingSlack = 1.25;

/// Finds the splits for one frame, by an additive estimate.
class SplitSearch {
 public:
  SplitSearch(const Workload& step, const PlanRequest& request, const Plan& frame, bool is_main)
      : frame_(frame),
        cost_(step, frame, request.objective == Objective::Time ? frame.machine : std::nullopt, request.pins) {
    const double work = exact_search_work(cost_, frame.cuts);
    if (request.search == Search::Exact && work > kMostExactWork) {
      throw InputError("an exact search of this model on {} devices would take too long; use --search auto",
                       frame.devices_used());
    }
    exact_ = frame.cuts.size() <= 1 || request.search == Search::Exact ||
             (request.search == Search::Auto && work <= kQuickExactWork / (is_main ? 1 : 100));
    improves_ = request.search == Search::Auto;
  }

  bool is_optimal() const { return exact_ && is_series_parallel(cost_); }
  double estimate(const Plan& plan) const { return cost_.total(plan); }

  Plan run(CostWeights weights) {
    cost_.set_weights(weights);
    Plan found = exact_ ? search_exactly(cost_, frame_.cuts) : search_recursively(cost_, frame_.cuts);
    if (!exact_ && improves_) found = improve(cost_, std::move(found));
    Plan plan = frame_;
    plan.splits = std::move(found.splits);
    return plan;
  }

 private:
  Plan frame_;
  PlanCost cost_;
  bool exact_ = false;
  bool improves_ = false;
};

/// Tries frames: which devices, stages, micro-batches and what is kept. For each it searches the splits, and the
/// shortlist judges those plans and the baselines.
class AutoPlanner {
 public:
  AutoPlanner(const Workload& step, const PlanRequest& request)
      : step_(step), request_(request), sites_(step, request), list_(step, request) {}

  std::optional<Planned> run() {
    const Plan all = sites_.all();
    if (search_plainly(all, true)) save_memory(all);
    consider_baselines();
    if (wants_time()) try_stages(all);
    for (const Plan& frame :
         request_.may_idle&& wants_time() && request_.pins.empty() ? sites_.fewer() : std::vector<Plan>()) {
      // Where nothing fits, fewer devices can help only by leaving out one with little memory.
      if (sites_.ideal_seconds(frame) >= list_.best_cost() || (nothing_fits() && all.state_shares.empty())) continue;
      if (search_plainly(frame, false)) save_memory(frame);
      try_stages(frame);
    }
    if (nothing_fits()) try_last_resorts(all);
    for (const Plan& leader : list_.leaders(2)) give_back(leader);
    return list_.winner();
  }

  InputError refusal() const { return list_.refusal(); }

 private:
  bool wants_time() const { return request_.objective == Objective::Time; }
  bool nothing_fits() const { return std::isinf(list_.best_cost()); }
  Workload step_of(const Plan& frame) const { return list_.forecast().step_of(frame); }
  bool overlaps(const Plan& frame) const {
    return wants_time() && frame.machine->overlap && list_.forecast().simulates();
  }
  CostWeights usual_weights(const Plan& frame) const { return {overlaps(frame) ? kUsualExposure : 1, 0}; }

  Plan in_parts(Plan frame, int64_t microbatches) const {
    frame.microbatches = microbatches > step_.microbatches() ? microbatches : 0;
    return frame;
  }
  int64_t most_microbatches() const {
    return request_.in_parts ? std::min<int64_t>(step_.batch(), 1 << 16) : step_.microbatches();
  }
  Plan with_shards(Plan frame) const {
    frame.sharded = shardable_groups(*step_of(frame).graph);
    return frame;
  }

  /// Returns whether the cheapest plan that it met is too large.
  bool search_plainly(const Plan& frame, bool is_main) {
    SplitSearch search(step_, request_, frame, is_main);
    // Without a simulation to choose among guesses at the overlap, more of them would only take time.
    const std::vector<double> exposures = is_main && overlaps(frame)
                                              ? std::vector{1.0, kUsualExposure, 0.1}
                                              : std::vector{usual_weights(frame).update_exposure};
    std::optional<Shortlist::Verdict> cheapest;
    for (const double exposure : exposures) {
      const Shortlist::Verdict verdict = list_.consider(search.run({exposure, 0}), is_main && search.is_optimal());
      if (!cheapest || verdict.cost < cheapest->cost) cheapest = verdict;
    }
    return cheapest.value().is_too_large();
  }

  void consider_baselines() {
    for (const Strategy baseline : kBaselines) {
      if (baseline.kind == Strategy::Kind::Pipeline && !wants_time()) continue;
      const Plan plan = fixed_plan(step_, request_, baseline);
      const auto keeps = [&](const auto& pin) { return plan.splits[pin.first] == pin.second; };
      if (std::ranges::all_of(request_.pins, keeps)) consider_recomputing(plan);
    }
  }

  /// Considers a plan and, if only its passes are too large, the same with recomputation. Returns the first's verdict.
  Shortlist::Verdict consider_recomputing(Plan plan) {
    const Shortlist::Verdict verdict = list_.consider(plan);
    if (!verdict.is_too_large() || !verdict.fit->state_fits) return verdict;
    plan.recomputed = recomputable_groups(*step_of(plan).graph, plan);
    list_.consider(plan, false, kRecomputingSlack);
    return verdict;
  }

  /// With and without shards, it doubles the micro-batches until a plan fits, or is dearer than one that does.
  void save_memory(const Plan& frame) {
    for (const bool shards : {false, true}) {
      if (shards && frame.cuts.empty()) continue;
      for (int64_t parts = step_.microbatches();; parts = std::min(2 * parts, most_microbatches())) {
        const Plan rung = shards ? with_shards(in_parts(frame, parts)) : in_parts(frame, parts);
        const Shortlist::Verdict verdict =
            consider_recomputing(SplitSearch(step_of(rung), request_, rung, false).run(usual_weights(rung)));
        if (!verdict.is_too_large() || !verdict.fit->state_fits || parts == most_microbatches()) break;
      }
    }
    if (std::ssize(step_.graph->groups()) * frame.devices_used() <= kMostWorkForEveryWay) price_memory(frame);
  }

  /// Charges for memory: the price rises until a plan fits, and is then bisected towards the least that does.
  void price_memory(const Plan& frame) {
    if (frame.cuts.empty()) return;
    SplitSearch search(step_of(frame), request_, frame, true);
    const Plan free = search.run({});
    const double unit =
        std::max(search.estimate(free), 1e-9) / static_cast<double>(list_.forecast().footprint(free).bytes);
    const auto is_enough = [&](double exponent) {
      return !list_.consider(search.run({1, unit * std::exp2(exponent)})).is_too_large();
    };
    double high = -6;
    while (!is_enough(high)) {
      high += 2;
      if (high > 14) return;
    }
    for (const double step : {1.0, 0.5, 0.25}) {
      if (is_enough(high - step)) high -= step;
    }
  }

  void try_last_resorts(const Plan& all) {
    // A fast device with little memory cannot take its share by speed.
    if (all.shares != all.state_shares) {
      Plan by_memory = all;
      by_memory.shares = all.state_shares;
      save_memory(by_memory);
    }
    for (const int64_t parts : std::set<int64_t>{step_.microbatches(), most_microbatches()}) {
      if (!nothing_fits()) return;
      Plan frugal = with_shards(in_parts(all, parts));
      const Plan plain = SplitSearch(step_of(frugal), request_, frugal, false).run({});
      frugal.recomputed = recomputable_groups(*step_of(frugal).graph, plain);
      price_memory(frugal);
    }
    if (nothing_fits()) price_memory(all);
    if (!nothing_fits() || !wants_time()) return;
    PlanRequest by_bytes = request_;
    by_bytes.objective = Objective::Bytes;
    if (const std::optional<Planned> found = AutoPlanner(step_, by_bytes).run()) list_.consider(found->plan);
  }

  /// Makes stages of the first cut's sides, then of the first two cuts', and so on.
  void try_stages(const Plan& frame) {
    if (!request_.pins.empty() || !list_.forecast().simulates()) return;
    int stages = 1;
    for (size_t cuts = 1; cuts <= frame.cuts.size(); ++cuts) {
      stages *= frame.cuts[cuts - 1];
      if (stages > kMostStages) return;
      // Four micro-batches for each stage; or up to eight, of a sample for each of a stage's devices.
      const int64_t samples_for_each = step_.batch() / (frame.devices_used() / stages);
      std::set<int64_t> choices;
      for (const int64_t parts : {int64_t{4} * stages, std::min(int64_t{8} * stages, samples_for_each)})
        choices.insert(std::clamp<int64_t>(parts, step_.microbatches(), most_microbatches()));
      for (const int64_t parts : choices) try_pipelines(in_parts(frame, parts), cuts, stages, parts);
    }
  }

  void try_pipelines(const Plan& frame, size_t stage_cuts, int stages, int64_t parts) {
    const double stretch = pipeline_stretch(stages, parts);
    const double launches = static_cast<double>(parts * std::ssize(step_.graph->groups())) *
                            frame.machine->processor.kernel_latency / stages;
    // Groups that span the stages fill some of the time that those would idle.
    const double least_stretch = (1 + stretch) / 2;
    if ((sites_.ideal_seconds(frame) + launches) * least_stretch >= list_.best_cost()) return;
    const Workload step = step_of(frame);
    for (const std::set<int>& spread : std::set{spreadable_groups(*step.graph, stages), {}}) {
      Plan staged = frame;
      staged.splits.assign(step.graph->groups().size(), Split(frame.cuts.size()));
      place_stages(*step.graph, stage_cuts, spread, staged);
      for (const bool shards : {false, true}) {
        SplitSearch search(step, request_, shards ? with_shards(staged) : staged, false);
        const Plan plan = search.run(usual_weights(frame));
        if (search.estimate(plan) * (spread.empty() ? stretch : least_stretch) >= 1.1 * list_.best_cost()) break;
        const Shortlist::Verdict verdict = consider_recomputing(plan);
        if (!verdict.is_too_large() || verdict.fit->state_fits || stages == frame.devices_used()) break;
      }
    }
  }

  /// Recomputes, and then shards, only the first groups of those that a plan does: about as few as will fit.
  void give_back(Plan plan) {
    for (const auto saving : {&Plan::recomputed, &Plan::sharded}) {
      const std::vector<int> groups((plan.*saving).begin(), (plan.*saving).end());
      size_t count = groups.size();
      for (size_t step = count / 2; step > 0 && 8 * step + 8 > groups.size(); step /= 2) {
        Plan less = plan;
        less.*saving = {groups.begin(), groups.begin() + static_cast<int64_t>(count - step)};
        const std::optional<Fit> fit = list_.consider(less, false, kRecomputingSlack).fit;
        if (!fit || !fit->fits()) continue;
        plan = std::move(less);
        count -= step;
      }
    }
  }

  const Workload& step_;
  const PlanRequest& request_;
  Sites sites_;
  Shortlist list_;
};

}  // namespace

Planned plan_automatically(const Workload& step, const PlanRequest& request) {
  AutoPlanner planner(step, request);
  std::optional<Planned> found = planner.run();
  if (!found) throw planner.refusal();
  return std::move(*found);
}

}  // namespace soybean
