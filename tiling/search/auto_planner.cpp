#include "tiling/search/auto_planner.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "engine/core/error.h"
#include "tiling/plan/keeping.h"
#include "tiling/search/pipelines.h"
#include "tiling/search/split_search.h"

namespace soybean {
namespace {

/// Tries skeletons: which devices, stages, micro-batches and what is kept. For each it searches the splits, and the
/// shortlist judges those plans and the baselines.
class AutoPlanner : private Trials {
 public:
  AutoPlanner(const Workload& planned, const PlanRequest& wanted) : Trials{planned, wanted} {}

  std::optional<Planned> run() {
    const Plan all = device_sets.all();
    if (!could_hold_state(all)) {
      // These plans are tried only so that the error can say what is needed.
      consider_baselines();
      list.consider(SplitSearch(step, request, with_shards(all), false).run({}));
      return list.winner();
    }
    search_devices(all, true);
    consider_baselines();
    if (wants_time()) consider_hybrids(all);
    const bool tries_fewer = request.may_idle && wants_time() && request.pins.empty() && !all.cuts.empty();
    for (const Plan& skeleton : tries_fewer ? device_sets.singles() : std::vector<Plan>()) {
      // Fused kernels take less than their parts, so `ideal_seconds` is no strict bound.
      if (could_hold_state(skeleton) && device_sets.ideal_seconds(skeleton) < 1.5 * list.best_cost())
        search_devices(skeleton, false);
    }
    for (const Plan& skeleton : tries_fewer ? device_sets.fewer() : std::vector<Plan>()) {
      // Where nothing fits, fewer devices can help only by leaving out one with little memory.
      if (device_sets.ideal_seconds(skeleton) >= list.best_cost() || !could_hold_state(skeleton) ||
          (nothing_fits() && request.device_limits.empty()))
        continue;
      search_devices(skeleton, false);
    }
    if (nothing_fits()) try_last_resorts(all);
    for (const Plan& leader : list.leaders(!request.is_limited() ? 0 : is_small(all) ? 2 : 1)) give_back(leader);
    return list.winner();
  }

  NoRoomError refusal() const { return list.refusal(); }

 private:
  /// Whether the skeleton's devices together have room for one copy of the parameters and of their optimizer state.
  bool could_hold_state(const Plan& skeleton) const {
    double room = 0;
    for (int device = 0; device < skeleton.devices_used(); ++device)
      room += static_cast<double>(request.limit_of(skeleton.device_id(device)));
    const Graph& graph = *step.graph;
    const auto take = [&](int id, int64_t bytes) {
      room -= static_cast<double>(volume(graph.tensor(id).shape) * bytes);
    };
    for (const int state : graph.tensors_of(TensorKind::State)) take(state, kElementBytes);
    for (const auto& [id, own] : graph.parameter_groups()) {
      const bool has_master = !own.nodes.empty() && own.access.type != ElementType::Float32;
      take(id, element_bytes(own.access.type) + (has_master ? kElementBytes : 0));
    }
    return room >= 0;
  }

  /// Where transfers take much of a step, stages are likely to win, and so to spare the search for smaller plans.
  void search_devices(const Plan& skeleton, bool thorough) {
    const Shortlist::Verdict plain = search_plainly(skeleton, thorough);
    const bool stages_first =
        wants_time() && !is_small(skeleton) && plain.cost > 1.3 * device_sets.ideal_seconds(skeleton);
    if (stages_first) try_pipelines(*this, skeleton);
    if (is_worth_shrinking(plain)) save_memory(skeleton);
    if (wants_time() && !stages_first) try_pipelines(*this, skeleton);
  }

  /// Searches the skeleton as it stands. Returns the verdict on the cheapest plan that it met.
  Shortlist::Verdict search_plainly(const Plan& skeleton, bool thorough) {
    SplitSearch search(step, request, skeleton, thorough);
    // Without a simulation to choose among guesses at the overlap, more of them would only take time.
    const std::vector<double> exposures = thorough && overlaps(skeleton) && search.is_quick()
                                              ? std::vector{1.0, kUsualExposure, 0.1}
                                              : std::vector{usual_weights(skeleton).update_exposure};
    std::optional<Shortlist::Verdict> cheapest;
    for (const double exposure : exposures) {
      const Shortlist::Verdict verdict = list.consider(search.run({exposure, 0}), thorough && search.is_optimal());
      if (!cheapest || verdict.cost < cheapest->cost) cheapest = verdict;
      if (!is_small(skeleton) && verdict.fit.load() > 2) break;
    }
    return cheapest.value();
  }

  void consider_baselines() {
    for (const Strategy baseline : kBaselines) {
      if (baseline.kind == Strategy::Kind::Pipeline && !wants_time()) continue;
      const Plan plan = fixed_plan(step, request, baseline);
      const auto keeps = [&](const auto& pin) { return plan.splits[pin.first] == pin.second; };
      if (std::ranges::all_of(request.pins, keeps)) consider_recomputing(plan);
    }
  }

  /// Considers those whose estimates are near the best.
  void consider_hybrids(const Plan& all) {
    if (!request.pins.empty() || !list.forecaster().simulates()) return;
    const double slack = is_small(all) ? 2 : kEstimateSlack;
    std::map<std::tuple<int, bool, Cuts>, PlanCost> costs;
    std::multimap<double, Plan> near;
    for (const Strategy& strategy : hybrids_of(all.devices_used())) {
      const Hybrid& hybrid = strategy.hybrid;
      const double stretch = pipeline_stretch(hybrid.pipeline, step.microbatches());
      if (device_sets.ideal_seconds(all) * stretch >= slack * list.best_cost()) continue;
      Plan plan = fixed_plan(step, request, strategy);
      PlanCost& cost =
          costs.try_emplace({hybrid.pipeline, hybrid.shards, plan.cuts}, step, plan, plan.machine).first->second;
      cost.set_weights({overlaps(all) ? 0.1 : 1, 0});
      const double estimate = cost.total(plan) * stretch;
      if (estimate < slack * list.best_cost()) near.emplace(estimate, std::move(plan));
    }
    for (const auto& [estimate, plan] : near) {
      if (estimate < slack * list.best_cost()) list.consider(plan);
    }
  }

  /// With and without shards, it doubles the micro-batches until a plan fits, or is dearer than one that does.
  void save_memory(const Plan& skeleton) {
    for (const bool shards : {false, true}) {
      if (shards && skeleton.cuts.empty()) continue;
      for (int64_t parts = step.microbatches(), factor = 2;; parts = std::min(factor * parts, most_microbatches())) {
        const Plan rung = shards ? with_shards(in_parts(skeleton, parts)) : in_parts(skeleton, parts);
        SplitSearch search(step_of(rung), request, rung, false);
        const Plan plan = search.run(usual_weights(rung));
        if (!is_small(skeleton) && !is_near_best(search.estimate(plan))) break;
        const Shortlist::Verdict verdict = consider_recomputing(plan);
        if (!is_worth_shrinking(verdict) || !verdict.fit.state_fits || parts == most_microbatches()) break;
        // Each rung of a large model takes long to build. Without recomputation, the next would be too large as well.
        factor = !is_small(skeleton) && verdict.fit.load() > 4 ? 4 : 2;
      }
    }
    if (is_small(skeleton)) price_memory(skeleton);
  }

  /// Charges for memory: the price rises until a plan fits, and is then bisected towards the least that does.
  void price_memory(const Plan& skeleton) {
    if (skeleton.cuts.empty()) return;
    SplitSearch search(step_of(skeleton), request, skeleton, true);
    const Plan free = search.run({});
    const double unit =
        std::max(search.estimate(free), 1e-9) / static_cast<double>(list.forecaster().footprint(free).bytes);
    const auto is_enough = [&](double exponent) {
      return !is_worth_shrinking(list.consider(search.run({1, unit * std::exp2(exponent)})));
    };
    double high = -6;
    while (!is_enough(high)) {
      high += 2;
      if (high > 14) return;
    }
    for (const double stride : {1.0, 0.5, 0.25}) {
      if (is_enough(high - stride)) high -= stride;
    }
  }

  void try_last_resorts(const Plan& all) {
    // A fast device with little memory cannot take its share by speed.
    if (all.shares != all.state_shares) {
      Plan by_memory = all;
      by_memory.shares = all.state_shares;
      save_memory(by_memory);
    }
    for (const int64_t parts : std::set<int64_t>{step.microbatches(), most_microbatches()}) {
      if (!nothing_fits()) return;
      Plan frugal = with_shards(in_parts(all, parts));
      const Plan plain = SplitSearch(step_of(frugal), request, frugal, false).run({});
      frugal.recomputed = recomputable_groups(*step_of(frugal).graph, plain);
      price_memory(frugal);
    }
    if (nothing_fits()) price_memory(all);
    if (!nothing_fits() || !wants_time()) return;
    PlanRequest by_bytes = request;
    by_bytes.objective = Objective::Bytes;
    if (const std::optional<Planned> found = AutoPlanner(step, by_bytes).run()) list.consider(found->plan);
  }

  /// Recomputes, and then shards, only the first groups of those that a plan does: about as few as will fit.
  void give_back(Plan plan) {
    for (const auto saving : {&Plan::recomputed, &Plan::sharded}) {
      const std::vector<int> groups((plan.*saving).begin(), (plan.*saving).end());
      // Most of the gathering is hidden, so there is little to gain.
      if (is_huge(plan) && saving == &Plan::sharded) continue;
      const size_t finest = is_huge(plan) ? 4 : 8;
      size_t count = groups.size();
      for (size_t stride = count / 2; stride > 0 && finest * stride + finest > groups.size(); stride /= 2) {
        Plan less = plan;
        less.*saving = {groups.begin(), groups.begin() + static_cast<int64_t>(count - stride)};
        if (list.consider(less).is_too_large()) continue;
        plan = std::move(less);
        count -= stride;
      }
    }
  }
};

}  // namespace

Planned plan_automatically(const Workload& step, const PlanRequest& request) {
  AutoPlanner planner(step, request);
  std::optional<Planned> found = planner.run();
  if (!found) throw planner.refusal();
  return std::move(*found);
}

}  // namespace soybean
