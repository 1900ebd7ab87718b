#include "tiling/search/auto_planner.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <set>
#include <utility>

#include "engine/core/error.h"
#include "tiling/plan/keeping.h"
#include "tiling/plan/stages.h"
#include "tiling/search/device_sets.h"
#include "tiling/search/shortlist.h"
#include "tiling/search/split_search.h"

namespace soybean {
namespace {

/// In groups times devices.
constexpr int64_t kLeastHugeWork = 50'000;
constexpr int kMostStages = 32;
constexpr size_t kMostSimulatedPipelines = 3;
/// Overlap can make a plan this many times as fast as its estimate.
constexpr double kEstimateSlack = 1.15;
/// The share of the parameters' transfers that is taken to be exposed, where only one guess is tried.
constexpr double kUsualExposure = 0.5;

/// Tries skeletons: which devices, stages, micro-batches and what is kept. For each it searches the splits, and the
/// shortlist judges those plans and the baselines.
class AutoPlanner {
 public:
  AutoPlanner(const Workload& step, const PlanRequest& request)
      : step_(step), request_(request), device_sets_(step, request), list_(step, request) {}

  std::optional<Planned> run() {
    const Plan all = device_sets_.all();
    if (!could_hold_state(all)) {
      // These plans are tried only so that the error can say what is needed.
      consider_baselines();
      list_.consider(SplitSearch(step_, request_, with_shards(all), false).run({}));
      return list_.winner();
    }
    search_devices(all, true);
    consider_baselines();
    if (wants_time()) consider_hybrids(all);
    const bool tries_fewer = request_.may_idle && wants_time() && request_.pins.empty() && !all.cuts.empty();
    for (const Plan& skeleton : tries_fewer ? device_sets_.singles() : std::vector<Plan>()) {
      // Fused kernels take less than their parts, so `ideal_seconds` is no strict bound.
      if (could_hold_state(skeleton) && device_sets_.ideal_seconds(skeleton) < 1.5 * list_.best_cost())
        search_devices(skeleton, false);
    }
    for (const Plan& skeleton : tries_fewer ? device_sets_.fewer() : std::vector<Plan>()) {
      // Where nothing fits, fewer devices can help only by leaving out one with little memory.
      if (device_sets_.ideal_seconds(skeleton) >= list_.best_cost() || !could_hold_state(skeleton) ||
          (nothing_fits() && request_.device_limits.empty()))
        continue;
      search_devices(skeleton, false);
    }
    if (nothing_fits()) try_last_resorts(all);
    for (const Plan& leader : list_.leaders(!request_.is_limited() ? 0 : is_small(all) ? 2 : 1)) give_back(leader);
    return list_.winner();
  }

  NoRoomError refusal() const { return list_.refusal(); }

 private:
  bool wants_time() const { return request_.objective == Objective::Time; }
  bool is_small(const Plan& skeleton) const { return list_.forecaster().is_small(skeleton.devices_used()); }

  /// Whether one forecast takes about a second.
  bool is_huge(const Plan& skeleton) const {
    return std::ssize(step_.graph->groups()) * skeleton.devices_used() > kLeastHugeWork;
  }

  /// Whether the skeleton's devices together have room for one copy of the parameters and of their optimizer state.
  bool could_hold_state(const Plan& skeleton) const {
    double room = 0;
    for (int device = 0; device < skeleton.devices_used(); ++device)
      room += static_cast<double>(request_.limit_of(skeleton.device_id(device)));
    const Graph& graph = *step_.graph;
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
  bool is_worth_shrinking(const Shortlist::Verdict& verdict) const {
    return verdict.is_too_large() && verdict.cost < list_.best_cost();
  }
  /// Whether a large model's pipeline has no room to speak of for more micro-batches under way.
  bool is_nearly_full(const Plan& plan, const Shortlist::Verdict& verdict) const {
    return !is_small(plan) && verdict.fit.load() > 0.95;
  }

  bool nothing_fits() const { return std::isinf(list_.best_cost()); }
  Workload step_of(const Plan& skeleton) const { return list_.forecaster().step_of(skeleton); }
  bool overlaps(const Plan& skeleton) const {
    return wants_time() && skeleton.machine->overlap && list_.forecaster().simulates();
  }
  CostWeights usual_weights(const Plan& skeleton) const { return {overlaps(skeleton) ? kUsualExposure : 1, 0}; }

  Plan in_parts(Plan skeleton, int64_t microbatches) const {
    skeleton.microbatches = microbatches > step_.microbatches() ? microbatches : 0;
    return skeleton;
  }
  int64_t most_microbatches() const {
    return request_.in_parts ? std::min<int64_t>(step_.batch(), 1 << 16) : step_.microbatches();
  }
  Plan with_shards(Plan skeleton) const {
    skeleton.sharded = shardable_groups(*step_of(skeleton).graph);
    return skeleton;
  }

  /// Where transfers take much of a step, stages are likely to win, and so to spare the search for smaller plans.
  void search_devices(const Plan& skeleton, bool thorough) {
    const Shortlist::Verdict plain = search_plainly(skeleton, thorough);
    const bool stages_first =
        wants_time() && !is_small(skeleton) && plain.cost > 1.3 * device_sets_.ideal_seconds(skeleton);
    if (stages_first) try_stages(skeleton);
    if (is_worth_shrinking(plain)) save_memory(skeleton);
    if (wants_time() && !stages_first) try_stages(skeleton);
  }

  /// Searches the skeleton as it stands. Returns the verdict on the cheapest plan that it met.
  Shortlist::Verdict search_plainly(const Plan& skeleton, bool thorough) {
    SplitSearch search(step_, request_, skeleton, thorough);
    // Without a simulation to choose among guesses at the overlap, more of them would only take time.
    const std::vector<double> exposures = thorough && overlaps(skeleton) && search.is_quick()
                                              ? std::vector{1.0, kUsualExposure, 0.1}
                                              : std::vector{usual_weights(skeleton).update_exposure};
    std::optional<Shortlist::Verdict> cheapest;
    for (const double exposure : exposures) {
      const Shortlist::Verdict verdict = list_.consider(search.run({exposure, 0}), thorough && search.is_optimal());
      if (!cheapest || verdict.cost < cheapest->cost) cheapest = verdict;
      if (!is_small(skeleton) && verdict.fit.load() > 2) break;
    }
    return cheapest.value();
  }

  void consider_baselines() {
    for (const Strategy baseline : kBaselines) {
      if (baseline.kind == Strategy::Kind::Pipeline && !wants_time()) continue;
      const Plan plan = fixed_plan(step_, request_, baseline);
      const auto keeps = [&](const auto& pin) { return plan.splits[pin.first] == pin.second; };
      if (std::ranges::all_of(request_.pins, keeps)) consider_recomputing(plan);
    }
  }

  /// Considers those whose estimates are near the best.
  void consider_hybrids(const Plan& all) {
    if (!request_.pins.empty() || !list_.forecaster().simulates()) return;
    const double slack = is_small(all) ? 2 : kEstimateSlack;
    std::map<std::tuple<int, bool, Cuts>, PlanCost> costs;
    std::multimap<double, Plan> near;
    for (const Strategy& strategy : hybrids_of(all.devices_used())) {
      const Hybrid& hybrid = strategy.hybrid;
      const double stretch = pipeline_stretch(hybrid.pipeline, step_.microbatches());
      if (device_sets_.ideal_seconds(all) * stretch >= slack * list_.best_cost()) continue;
      Plan plan = fixed_plan(step_, request_, strategy);
      PlanCost& cost =
          costs.try_emplace({hybrid.pipeline, hybrid.shards, plan.cuts}, step_, plan, plan.machine).first->second;
      cost.set_weights({overlaps(all) ? 0.1 : 1, 0});
      const double estimate = cost.total(plan) * stretch;
      if (estimate < slack * list_.best_cost()) near.emplace(estimate, std::move(plan));
    }
    for (const auto& [estimate, plan] : near) {
      if (estimate < slack * list_.best_cost()) list_.consider(plan);
    }
  }

  /// Considers a plan and, if only its passes are too large, the same with recomputation. Returns the first's verdict.
  Shortlist::Verdict consider_recomputing(Plan plan) {
    const Shortlist::Verdict verdict = list_.consider(plan);
    if (!is_worth_shrinking(verdict) || !verdict.fit.state_fits) return verdict;
    // Recomputing all takes about a third longer, and a part of that may be given back.
    if (!is_small(plan) && wants_time() && verdict.cost * 1.18 >= list_.best_cost()) return verdict;
    plan.recomputed = recomputable_groups(*step_of(plan).graph, plan);
    list_.consider(plan);
    return verdict;
  }

  /// With and without shards, it doubles the micro-batches until a plan fits, or is dearer than one that does.
  void save_memory(const Plan& skeleton) {
    for (const bool shards : {false, true}) {
      if (shards && skeleton.cuts.empty()) continue;
      for (int64_t parts = step_.microbatches(), factor = 2;; parts = std::min(factor * parts, most_microbatches())) {
        const Plan rung = shards ? with_shards(in_parts(skeleton, parts)) : in_parts(skeleton, parts);
        SplitSearch search(step_of(rung), request_, rung, false);
        const Plan plan = search.run(usual_weights(rung));
        if (!is_small(skeleton) && search.estimate(plan) >= kEstimateSlack * list_.best_cost()) break;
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
    SplitSearch search(step_of(skeleton), request_, skeleton, true);
    const Plan free = search.run({});
    const double unit =
        std::max(search.estimate(free), 1e-9) / static_cast<double>(list_.forecaster().footprint(free).bytes);
    const auto is_enough = [&](double exponent) {
      return !is_worth_shrinking(list_.consider(search.run({1, unit * std::exp2(exponent)})));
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

  /// A plan with stages that has not been simulated.
  struct Pipeline {
    double estimate = 0;
    Plan plan;
    size_t stage_cuts = 0;
    std::set<int> spread;
  };

  /// Makes stages of the first cut's sides, then of the first two cuts', and so on, and simulates the likeliest.
  void try_stages(const Plan& skeleton) {
    if (!request_.pins.empty() || !list_.forecaster().simulates()) return;
    std::vector<Pipeline> found;
    int stages = 1;
    for (size_t cuts = 1; cuts <= skeleton.cuts.size() && stages * skeleton.cuts[cuts - 1] <= kMostStages; ++cuts) {
      stages *= skeleton.cuts[cuts - 1];
      // Four micro-batches for each stage; up to eight, of a sample for each of a stage's devices; or the quickest.
      const int64_t samples_for_each = step_.batch() / (skeleton.devices_used() / stages);
      std::set<int64_t> choices;
      for (const int64_t parts :
           {int64_t{4} * stages, std::min(int64_t{8} * stages, samples_for_each), quickest_parts(skeleton, stages)})
        choices.insert(evened(std::clamp<int64_t>(parts, step_.microbatches(), most_microbatches()), skeleton));
      for (const int64_t parts : choices) estimate_pipelines(in_parts(skeleton, parts), cuts, stages, found);
    }
    std::ranges::stable_sort(found, {}, &Pipeline::estimate);
    const size_t most = is_small(skeleton) ? found.size() : kMostSimulatedPipelines;
    const Pipeline* best = nullptr;
    double least = std::numeric_limits<double>::infinity();
    for (size_t i = 0; i < found.size() && (i < most || nothing_fits()); ++i) {
      if (found[i].estimate >= kEstimateSlack * list_.best_cost()) continue;
      const double cost = consider_pipeline(found[i]);
      if (cost < least) best = &found[i];
      least = std::min(least, cost);
    }
    if (least < kEstimateSlack * list_.best_cost() && !is_nearly_full(skeleton, list_.consider(best->plan)))
      fill_bubbles(*best);
  }

  /// Equal micro-batches spare a large model a graph.
  int64_t evened(int64_t parts, const Plan& skeleton) const {
    return is_small(skeleton) ? parts : std::min(even_microbatches(step_.batch(), parts), most_microbatches());
  }

  /// More micro-batches fill a pipeline better, and each costs its launches and a pass over the weights.
  int64_t quickest_parts(const Plan& skeleton, int stages) const {
    const int64_t batch = step_.batch();
    if (most_microbatches() <= step_.microbatches()) return step_.microbatches();
    const auto seconds_of = [&](const Workload& step) {
      double seconds = 0;
      for (int group = 0; group < std::ssize(step.graph->groups()); ++group)
        seconds += group_seconds(*step.graph, group, skeleton.machine->processor);
      return seconds * step.microbatches();
    };
    const double fewest = seconds_of(step_);
    double each = (seconds_of(request_.in_parts(most_microbatches())) - fewest) /
                  static_cast<double>(most_microbatches() - step_.microbatches());
    for (const auto& [id, own] : step_.graph->parameter_groups()) {
      // The sum of a gradient is read and written.
      if (!own.nodes.empty())
        each += 3.0 * kElementBytes * static_cast<double>(volume(step_.graph->tensor(id).shape)) /
                skeleton.machine->processor.memory_bandwidth;
    }
    const int width = skeleton.devices_used() / stages;
    const auto total = [&](int64_t parts) {
      return (fewest / width + each * static_cast<double>(parts)) * pipeline_stretch(stages, parts);
    };
    int64_t best = std::min<int64_t>(stages, batch);
    for (int64_t parts = best; parts <= std::min(batch / width, kMostPipelinedPasses); ++parts) {
      if (batch % parts == 0 && total(parts) < 0.98 * total(best)) best = parts;
    }
    return best;
  }

  /// Gives the earlier stages more of the work, and lets them run further ahead for as long as that pays and fits.
  void fill_bubbles(const Pipeline& pipeline) {
    Plan plan = staged(pipeline.plan, pipeline.stage_cuts, pipeline.spread, Balance::Staggered);
    const int stages = plan.stages();
    const int64_t most = std::min<int64_t>(int64_t{4} * stages, step_of(plan).microbatches());
    double before = std::numeric_limits<double>::infinity();
    for (plan.in_flight = 2 * stages; stages > 1 && plan.in_flight <= most; plan.in_flight += stages / 2) {
      const Shortlist::Verdict verdict = list_.consider(plan);
      if (verdict.is_too_large() || verdict.cost > 0.99 * before) return;
      before = verdict.cost;
    }
  }

  void estimate_pipelines(const Plan& skeleton, size_t stage_cuts, int stages, std::vector<Pipeline>& found) {
    const int64_t parts = std::max<int64_t>(skeleton.microbatches, step_.microbatches());
    // With one micro-batch, stages only save memory.
    if (parts == 1 && !nothing_fits()) return;
    const double stretch = pipeline_stretch(stages, parts);
    const double launches = static_cast<double>(parts * std::ssize(step_.graph->groups())) *
                            skeleton.machine->processor.kernel_latency / stages;
    // Groups that span the stages do not wait for them to fill, and may be half of a small model.
    const double least =
        (device_sets_.ideal_seconds(skeleton) + launches) * (is_huge(skeleton) ? stretch : (1 + stretch) / 2);
    if (least >= list_.best_cost()) return;
    const Workload step = step_of(skeleton);
    for (const std::set<int>& spread : std::set{spreadable_groups(*step.graph, stages), {}}) {
      SplitSearch search(step, request_, staged(skeleton, stage_cuts, spread, Balance::Time), false);
      Plan plan = search.run(usual_weights(skeleton));
      const double estimate = search.estimate(plan, stretch);
      found.push_back({estimate, std::move(plan), stage_cuts, spread});
    }
  }

  Plan staged(Plan skeleton, size_t stage_cuts, const std::set<int>& spread, Balance by,
              const std::vector<double>& weights = {}) const {
    const Graph& graph = *step_of(skeleton).graph;
    if (skeleton.splits.empty()) skeleton.splits.assign(graph.groups().size(), Split(skeleton.cuts.size()));
    place_stages(graph, stage_cuts, spread, skeleton, by, weights);
    return skeleton;
  }

  /// Considers a pipeline. If that fits, it tries more micro-batches in flight. If not, it relieves the fullest stages,
  /// recomputes, or tries stages of equal parameters, with any copies of them sharded. Returns the least time with the
  /// stages as they are, or infinity.
  double consider_pipeline(const Pipeline& pipeline) {
    const Shortlist::Verdict verdict = list_.consider(pipeline.plan);
    const bool is_relieved = is_worth_shrinking(verdict) && consider_relieved(pipeline, verdict.fit);
    consider_recomputing(pipeline.plan);
    if (is_worth_shrinking(verdict) && !is_relieved) consider_leaner(pipeline);
    if (verdict.is_too_large()) return std::numeric_limits<double>::infinity();
    Plan deeper = pipeline.plan;
    deeper.in_flight = 2 * deeper.stages();
    if (step_of(deeper).microbatches() <= deeper.stages() || verdict.cost >= 1.3 * list_.best_cost() ||
        is_nearly_full(deeper, verdict))
      return verdict.cost;
    const Shortlist::Verdict second = list_.consider(deeper);
    return second.is_too_large() ? verdict.cost : std::min(verdict.cost, second.cost);
  }

  /// Moves layers away from each stage that is too full, a few times over. Returns whether that made the plan fit.
  bool consider_relieved(const Pipeline& pipeline, Fit fit) {
    const int stages = pipeline.plan.stages();
    std::vector<double> weights(stages, 1);
    for (int round = 0; round < 3 && stages > 1 && fit.load() < 1.6; ++round) {
      const double before = fit.load();
      weights[fit.device / (pipeline.plan.devices_used() / stages)] /=
          std::pow(1.02 * before, stages / (stages - 1.0) * 1.2);
      const Shortlist::Verdict verdict =
          list_.consider(staged(pipeline.plan, pipeline.stage_cuts, pipeline.spread, Balance::Time, weights));
      if (!is_worth_shrinking(verdict) || verdict.fit.load() > before) return !verdict.is_too_large();
      fit = verdict.fit;
    }
    return false;
  }

  void consider_leaner(const Pipeline& pipeline) {
    const Plan leaner = staged(pipeline.plan, pipeline.stage_cuts, pipeline.spread, Balance::Parameters);
    if (leaner.stages() == leaner.devices_used()) {
      consider_recomputing(leaner);
      return;
    }
    SplitSearch search(step_of(leaner), request_, with_shards(leaner), false);
    const Plan plan = search.run(usual_weights(leaner));
    const double stretch = pipeline_stretch(plan.stages(), step_of(plan).microbatches());
    if (search.estimate(plan, stretch) < kEstimateSlack * list_.best_cost()) consider_recomputing(plan);
  }

  /// Recomputes, and then shards, only the first groups of those that a plan does: about as few as will fit.
  void give_back(Plan plan) {
    for (const auto saving : {&Plan::recomputed, &Plan::sharded}) {
      const std::vector<int> groups((plan.*saving).begin(), (plan.*saving).end());
      // Most of the gathering is hidden, so there is little to gain.
      if (is_huge(plan) && saving == &Plan::sharded) continue;
      const size_t finest = is_huge(plan) ? 4 : 8;
      size_t count = groups.size();
      for (size_t step = count / 2; step > 0 && finest * step + finest > groups.size(); step /= 2) {
        Plan less = plan;
        less.*saving = {groups.begin(), groups.begin() + static_cast<int64_t>(count - step)};
        if (list_.consider(less).is_too_large()) continue;
        plan = std::move(less);
        count -= step;
      }
    }
  }

  const Workload& step_;
  const PlanRequest& request_;
  DeviceSets device_sets_;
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
