#include "tiling/search/pipelines.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "tiling/lower/interleave.h"
#include "tiling/plan/keeping.h"
#include "tiling/plan/stages.h"
#include "tiling/search/split_search.h"
#include "tiling/search/stage_room.h"

namespace soybean {
namespace {

constexpr int kMostStages = 32;
constexpr size_t kMostSimulatedPipelines = 3;
constexpr int kMostRebalancings = 3;
/// More micro-batches under way can make a pipeline this many times as fast.
constexpr double kMostGainFromDepth = 1.3;
constexpr double kNever = std::numeric_limits<double>::infinity();

/// The sides of the plan's first `cuts` cuts, those with the largest `keys` first. Sides that share a machine or a
/// faster link stay together. Keys within a tenth of each other all count as equal.
std::vector<int> sides_by(const std::vector<double>& keys, const Plan& plan, size_t cuts) {
  std::vector<int> sides(keys.size());
  std::iota(sides.begin(), sides.end(), 0);
  if (std::ranges::max(keys) < 1.1 * std::ranges::min(keys)) return sides;
  std::vector<std::vector<std::pair<double, int>>> ranks(keys.size());
  const auto rank_blocks = [&](const auto& block_of) {
    std::map<int, std::vector<double>> blocks;
    for (const int side : sides) blocks[block_of(side)].push_back(keys[side]);
    for (const int side : sides) {
      const std::vector<double>& own = blocks[block_of(side)];
      ranks[side].emplace_back(-std::reduce(own.begin(), own.end()) / static_cast<double>(own.size()), block_of(side));
    }
  };
  const int width = plan.devices_used() / static_cast<int>(keys.size());
  const std::vector<Socket>& sockets = plan.machine.value().sockets;
  if (!sockets.empty()) rank_blocks([&](int side) { return sockets[static_cast<size_t>(side) * width].host; });
  for (int cut = 0; sockets.empty() && cut + 1 < static_cast<int>(cuts); ++cut)
    rank_blocks([&](int side) { return side * width / cut_stride(plan.cuts, cut); });
  rank_blocks(std::identity());
  std::ranges::sort(sides, {}, [&](int side) { return ranks[side]; });
  return sides;
}

class PipelineSearch {
 public:
  PipelineSearch(Trials& trials, const Plan& skeleton) : trials_(trials), list_(trials.list), skeleton_(skeleton) {}

  void run() {
    std::vector<Pipeline> found = estimate_all();
    std::ranges::stable_sort(found, {}, &Pipeline::cost);
    const size_t most = trials_.is_small(skeleton_) ? found.size() : kMostSimulatedPipelines;
    std::vector<Pipeline> fitting;
    std::set<Kind> kinds;
    for (size_t i = 0; i < found.size(); ++i) {
      const bool is_new_kind = kinds.insert(found[i].kind()).second;
      if (!(i < most || is_new_kind || trials_.nothing_fits()) || !trials_.is_near_best(found[i].cost)) continue;
      for (const Pipeline& each : orders_of(found[i])) fitting.push_back(consider_pipeline(each));
    }
    std::ranges::stable_sort(fitting, {}, &Pipeline::cost);
    kinds.clear();
    for (const Pipeline& each : fitting) {
      if (kinds.insert(each.kind()).second && trials_.is_near_best(each.cost) && has_room_to_run_ahead(each.plan))
        fill_bubbles(each);
    }
  }

 private:
  /// Where a model's ends lie.
  using Kind = std::pair<bool, bool>;

  struct Pipeline {
    Plan plan;
    Staging staging;
    /// Its estimate; or once it has been considered its time, which is endless if it is too large.
    double cost = kNever;

    Kind kind() const { return {staging.spread.empty(), staging.with_last.empty()}; }
  };

  const Graph& graph_of(const Plan& plan) const { return *trials_.step_of(plan).graph; }

  Pipeline placed(Pipeline pipeline) const {
    Plan& plan = pipeline.plan;
    if (plan.splits.empty()) plan.splits.assign(graph_of(plan).groups().size(), Split(plan.cuts.size()));
    place_stages(graph_of(plan), pipeline.staging, plan);
    return pipeline;
  }

  std::vector<int> fastest_first(size_t cuts) const {
    return sides_by(speeds_of_sides(*trials_.step.graph, skeleton_, cuts), skeleton_, cuts);
  }

  std::vector<int> roomiest_first(size_t cuts) const {
    const std::vector<double> speeds = speeds_of_sides(*trials_.step.graph, skeleton_, cuts);
    std::vector<double> rooms(speeds.size(), kNever);
    for (int device = 0; device < skeleton_.devices_used(); ++device) {
      const size_t side = device * speeds.size() / skeleton_.devices_used();
      const auto limit = static_cast<double>(trials_.request.limit_of(skeleton_.device_id(device)));
      rooms[side] = std::min(rooms[side], limit / speeds[side]);
    }
    return sides_by(rooms, skeleton_, cuts);
  }

  /// The pipeline itself; and before it, where memory is short, the roomiest first and the devices as they are listed.
  std::vector<Pipeline> orders_of(const Pipeline& pipeline) {
    std::vector<Pipeline> all = {pipeline};
    if (!list_.consider(pipeline.plan).is_too_large() && has_room_to_run_ahead(pipeline.plan)) return all;
    std::vector<int> listed = pipeline.staging.order;
    std::ranges::sort(listed);
    for (const std::vector<int>& order : {listed, roomiest_first(pipeline.staging.cuts)}) {
      if (std::ranges::any_of(all, [&](const Pipeline& other) { return other.staging.order == order; })) continue;
      Pipeline other = pipeline;
      other.staging.order = order;
      all.insert(all.begin(), placed(std::move(other)));
    }
    return all;
  }

  std::vector<Pipeline> estimate_all() {
    const Workload& step = trials_.step;
    const Cuts& all = skeleton_.cuts;
    std::vector<Pipeline> found;
    int stages = 1;
    for (size_t cuts = 1; cuts <= all.size() && stages * all[cuts - 1] <= kMostStages; ++cuts) {
      stages *= all[cuts - 1];
      // Four micro-batches for each stage; up to eight, of a sample for each of a stage's devices; or the quickest.
      const int64_t samples_for_each = step.batch() / (skeleton_.devices_used() / stages);
      std::set<int64_t> choices;
      for (const int64_t parts :
           {int64_t{4} * stages, std::min(int64_t{8} * stages, samples_for_each), quickest_parts(stages)})
        choices.insert(evened(std::clamp<int64_t>(parts, step.microbatches(), trials_.most_microbatches())));
      const Staging staging{.cuts = cuts, .order = fastest_first(cuts)};
      for (const int64_t parts : choices) estimate({trials_.in_parts(skeleton_, parts), staging}, stages, found);
    }
    return found;
  }

  /// Equal micro-batches spare a large model a graph.
  int64_t evened(int64_t parts) const {
    if (trials_.is_small(skeleton_)) return parts;
    return std::min(even_microbatches(trials_.step.batch(), parts), trials_.most_microbatches());
  }

  /// A step's kernels in the fewest micro-batches, and what each further one adds: its launches, and a pass over the
  /// weights.
  std::pair<double, double> price_parts() const {
    const Workload& step = trials_.step;
    const Processor& processor = skeleton_.machine.value().processor;
    const auto seconds_of = [&](const Workload& own) {
      return pass_seconds(*own.graph, processor) * own.microbatches();
    };
    const int64_t most = trials_.most_microbatches();
    const double fewest = seconds_of(step);
    double each =
        (seconds_of(trials_.request.in_parts(most)) - fewest) / static_cast<double>(most - step.microbatches());
    for (const auto& [id, own] : step.graph->parameter_groups()) {
      // The sum of a gradient is read and written.
      if (!own.nodes.empty())
        each += 3.0 * kElementBytes * static_cast<double>(volume(step.graph->tensor(id).shape)) /
                processor.memory_bandwidth;
    }
    return {fewest, each};
  }

  /// More micro-batches fill a pipeline better, and each has its price.
  int64_t quickest_parts(int stages) {
    const int64_t batch = trials_.step.batch();
    if (trials_.most_microbatches() <= trials_.step.microbatches()) return trials_.step.microbatches();
    if (!prices_) prices_ = price_parts();
    const int width = skeleton_.devices_used() / stages;
    const auto total = [&, prices = *prices_](int64_t parts) {
      return (prices.first / width + prices.second * static_cast<double>(parts)) * pipeline_stretch(stages, parts);
    };
    int64_t best = std::min<int64_t>(stages, batch);
    for (int64_t parts = best; parts <= std::min(batch / width, kMostPipelinedPasses); ++parts) {
      if (batch % parts == 0 && total(parts) < 0.98 * total(best)) best = parts;
    }
    return best;
  }

  /// Searches the splits within the stages.
  void estimate(Pipeline bare, int stages, std::vector<Pipeline>& found) const {
    const int64_t parts = std::max<int64_t>(bare.plan.microbatches, trials_.step.microbatches());
    // With one micro-batch, stages only save memory.
    if (parts == 1 && !trials_.nothing_fits()) return;
    const double stretch = pipeline_stretch(stages, parts);
    const double launches = static_cast<double>(parts * std::ssize(trials_.step.graph->groups())) *
                            skeleton_.machine.value().processor.kernel_latency / stages;
    // Groups that span the stages do not wait for them to fill, and may be half of a small model.
    const double least = (trials_.device_sets.ideal_seconds(skeleton_) + launches) *
                         (trials_.is_huge(skeleton_) ? stretch : (1 + stretch) / 2);
    if (least >= list_.best_cost()) return;
    const Workload step = trials_.step_of(bare.plan);
    using Ends = std::pair<std::set<int>, std::set<int>>;
    for (const Ends& ends : std::set<Ends>{
             {}, {spreadable_groups(*step.graph, stages), {}}, {{}, groups_tied_to_last_product(*step.graph)}}) {
      std::tie(bare.staging.spread, bare.staging.with_last) = ends;
      SplitSearch search(step, trials_.request, placed(bare).plan, false);
      Plan plan = search.run(trials_.usual_weights(skeleton_));
      const double cost = search.estimate(plan, stretch);
      found.push_back({std::move(plan), bare.staging, cost});
    }
  }

  /// Considers a pipeline. If it is too large, it balances the stages again within their room, until it fits, and for a
  /// small model until that settles. Returns the quickest that fits.
  Pipeline consider_within_room(Pipeline pipeline) {
    Plan& plan = pipeline.plan;
    Pipeline best = {plan, pipeline.staging};
    for (int round = 0;; ++round) {
      const Shortlist::Verdict verdict = list_.consider(plan);
      if (!verdict.is_too_large() && verdict.cost < best.cost) best = {plan, pipeline.staging, verdict.cost};
      const bool goes_on =
          verdict.is_too_large() ? verdict.cost < list_.best_cost() : round > 0 && trials_.is_small(plan);
      if (!goes_on || round == kMostRebalancings || plan.stages() == 1) return best;
      // The room is only judged, so a little stays free after the first round, and more if that was not enough.
      const int64_t margin = verdict.fit.limit / 250 * (verdict.is_too_large() ? round : 1);
      const StageRoom room(trials_.step_of(plan), trials_.request, pipeline.staging, list_.forecast_of(plan),
                           verdict.fit.workspace + margin);
      const std::vector<Split> before = plan.splits;
      if (!place_stages(graph_of(plan), pipeline.staging, plan, std::cref(room)) || plan.splits == before) return best;
      if (!plan.recomputed.empty()) plan.recomputed = recomputable_groups(graph_of(plan), plan);
    }
  }

  /// Returns the quickest form of it that fits without recomputation.
  Pipeline consider_pipeline(const Pipeline& pipeline) {
    const Shortlist::Verdict verdict = list_.consider(pipeline.plan);
    Pipeline plain = consider_within_room(pipeline);
    if (std::optional<Plan> plan = trials_.recomputing(pipeline.plan, verdict))
      consider_within_room({std::move(*plan), pipeline.staging});
    if (plain.cost == kNever) {
      if (trials_.is_worth_shrinking(verdict)) consider_leaner(pipeline);
      return plain;
    }
    const int stages = plain.plan.stages();
    if (trials_.step_of(plain.plan).microbatches() <= stages || plain.cost >= kMostGainFromDepth * list_.best_cost() ||
        !has_room_to_run_ahead(plain.plan))
      return plain;
    for (const int in_flight : {2 * stages, stages + stages / 2}) {
      Pipeline deeper = plain;
      deeper.plan.in_flight = in_flight;
      if (passes_in_flight(deeper.plan) == passes_in_flight(plain.plan)) break;
      const bool has_room = !list_.consider(deeper.plan).is_too_large();
      if (deeper = consider_within_room(deeper); deeper.cost < plain.cost) return deeper;
      if (has_room) break;
    }
    return plain;
  }

  /// Stages of equal parameters, with any copies of those sharded.
  void consider_leaner(Pipeline pipeline) {
    pipeline.staging.by = Balance::Parameters;
    Plan plan = placed(std::move(pipeline)).plan;
    if (plan.stages() < plan.devices_used()) {
      SplitSearch search(trials_.step_of(plan), trials_.request, trials_.with_shards(plan), false);
      plan = search.run(trials_.usual_weights(plan));
      const double stretch = pipeline_stretch(plan.stages(), trials_.step_of(plan).microbatches());
      if (!trials_.is_near_best(search.estimate(plan, stretch))) return;
    }
    trials_.consider_recomputing(plan);
  }

  /// Whether more micro-batches under way are worth a forecast. They take memory in the first stage.
  bool has_room_to_run_ahead(const Plan& plan) const {
    if (trials_.is_small(plan)) return true;
    const Footprint& footprint = list_.forecast_of(plan).footprint;
    const StageNumbers stages(plan);
    for (int device = 0; device < plan.devices_used(); ++device) {
      const int64_t held = footprint.per_device[device];
      const int64_t one_more = (held - footprint.lasting[device]) / passes_in_flight(plan);
      if (stages.of_device(device) == 0 && held + one_more > trials_.request.limit_of(plan.device_id(device)))
        return false;
    }
    return true;
  }

  /// Gives the earlier stages more of the work, and lets them run further ahead for as long as that pays and fits.
  void fill_bubbles(Pipeline pipeline) {
    pipeline.staging.staggered_for = trials_.step_of(pipeline.plan).microbatches();
    pipeline = placed(std::move(pipeline));
    const int stages = pipeline.plan.stages();
    const int64_t most = std::min<int64_t>(int64_t{4} * stages, trials_.step_of(pipeline.plan).microbatches());
    double before = kNever;
    for (int in_flight = 2 * stages; stages > 1 && in_flight <= most; in_flight += stages / 2) {
      pipeline.plan.in_flight = in_flight;
      pipeline = consider_within_room(std::move(pipeline));
      if (pipeline.cost >= 0.99 * before) return;
      before = pipeline.cost;
    }
  }

  Trials& trials_;
  Shortlist& list_;
  const Plan& skeleton_;
  std::optional<std::pair<double, double>> prices_;
};

}  // namespace

void try_pipelines(Trials& trials, const Plan& skeleton) {
  if (trials.request.pins.empty() && trials.list.forecaster().simulates()) PipelineSearch(trials, skeleton).run();
}

}  // namespace soybean
