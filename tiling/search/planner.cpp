#include "tiling/search/planner.h"

#include <cmath>

#include "engine/core/error.h"
#include "engine/core/stopwatch.h"
#include "engine/core/text.h"
#include "tiling/plan/baselines.h"
#include "tiling/search/forecast.h"
#include "tiling/search/search.h"

namespace soybean {
namespace {

/// In pairs of tiles: about a second, and about a minute with up to a gigabyte of tables.
constexpr double kQuickExactWork = 1e8;
constexpr double kMostExactWork = 8e9;

const std::vector<std::string>& strategy_names() {
  static const std::vector<std::string> names = {"auto", "data", "model", "owt", "tensor", "random:SEED"};
  return names;
}

Plan fixed_plan(const Graph& graph, const Cuts& cuts, Strategy strategy) {
  switch (strategy.kind) {
    case Strategy::Kind::Data:
      return data_parallel_plan(graph, cuts);
    case Strategy::Kind::Model:
      return model_parallel_plan(graph, cuts);
    case Strategy::Kind::Owt:
      return owt_plan(graph, cuts);
    case Strategy::Kind::Tensor:
      return tensor_parallel_plan(graph, cuts);
    default:
      return random_plan(graph, cuts, strategy.seed);
  }
}

std::string largest_tensors(const Footprint& footprint) {
  std::vector<std::string> tensors;
  for (const Buffer& buffer : footprint.largest)
    tensors.push_back(buffer.name + " holds " + format_bytes(buffer.bytes()));
  return join(tensors, ", ");
}

/// Searches additive estimates for a few good plans, and judges those and the baselines by the objective itself.
class AutoPlanner {
 public:
  AutoPlanner(const Workload& step, const PlanRequest& request)
      : step_(step),
        request_(request),
        forecast_(step, request),
        cost_(step, request.cuts, request.objective == Objective::Time ? request.machine : std::nullopt, request.pins,
              request.alike()) {
    const double work = exact_search_work(cost_, request.cuts);
    if (request.search == Search::Exact && work > kMostExactWork) {
      throw InputError("an exact search of this model on {} devices would take too long; use --search auto",
                       device_count(request.cuts));
    }
    exact_ = request.cuts.size() <= 1 || request.search == Search::Exact ||
             (request.search == Search::Auto && work <= kQuickExactWork);
  }

  Planned run() {
    // Without a simulation to choose among guesses at the overlap, more of them would only take time.
    const bool overlaps = request_.objective == Objective::Time && request_.machine->overlap && forecast_.simulates();
    for (const double exposure : overlaps ? std::vector{1.0, 0.5, 0.1} : std::vector{1.0})
      consider(search({exposure, 0}), exact_ && is_series_parallel(cost_));
    for (const Strategy baseline : kBaselines) {
      const Plan plan = fixed_plan(*step_.graph, request_.cuts, baseline);
      const auto keeps = [&](const auto& pin) { return plan.splits[pin.first] == pin.second; };
      if (std::all_of(request_.pins.begin(), request_.pins.end(), keeps)) consider(plan, false);
    }
    if (fits(candidates_.front())) return {candidates_.front().plan, candidates_.front().optimal};

    price_memory();
    for (Candidate& candidate : candidates_) {
      if (fits(candidate)) return {candidate.plan};
    }
    const Footprint& least =
        *std::min_element(candidates_.begin(), candidates_.end(), [](const Candidate& a, const Candidate& b) {
           return a.footprint->bytes < b.footprint->bytes;
         })->footprint;
    throw InputError("no plan fits {} per device; the smallest found needs {} ({}). Add devices or lower --batch.",
                     format_bytes(*request_.memory_limit), format_bytes(least.bytes), largest_tensors(least));
  }

 private:
  struct Candidate {
    Plan plan;
    double cost = 0;
    bool optimal = false;
    std::optional<Footprint> footprint;
  };

  Plan search(CostWeights weights) {
    cost_.set_weights(weights);
    if (exact_) return search_exactly(cost_, request_.cuts);
    const Plan plan = search_recursively(cost_, request_.cuts);
    return request_.search == Search::Auto ? improve(cost_, plan) : plan;
  }

  /// Keeps the candidates in order of cost; the earlier wins a tie.
  Candidate& consider(Plan plan, bool optimal) {
    plan.alike = request_.alike();
    for (Candidate& candidate : candidates_) {
      if (candidate.plan == plan) return candidate;
    }
    const double cost = request_.objective == Objective::Time ? forecast_.timeline(plan).seconds
                                                              : static_cast<double>(predict_traffic(step_, plan).total);
    const auto dearer =
        std::find_if(candidates_.begin(), candidates_.end(), [&](const Candidate& other) { return other.cost > cost; });
    return *candidates_.insert(dearer, {plan, cost, optimal, {}});
  }

  bool fits(Candidate& candidate) const {
    if (!request_.memory_limit) return true;
    if (!candidate.footprint) candidate.footprint = forecast_.footprint(candidate.plan);
    return candidate.footprint->bytes <= *request_.memory_limit;
  }

  /// Charges for memory: the price rises until a plan fits, and is then bisected towards the least that does.
  void price_memory() {
    const double unit =
        std::max(candidates_.front().cost, 1e-9) / static_cast<double>(candidates_.front().footprint->bytes);
    const auto fits_at = [&](double exponent) {
      return fits(consider(search({1, unit * std::exp2(exponent)}), false));
    };
    double high = -6;
    while (!fits_at(high)) {
      high += 2;
      if (high > 14) return;
    }
    for (const double step : {1.0, 0.5, 0.25}) {
      if (fits_at(high - step)) high -= step;
    }
  }

  const Workload& step_;
  const PlanRequest& request_;
  Forecast forecast_;
  PlanCost cost_;
  bool exact_ = false;
  std::vector<Candidate> candidates_;
};

}  // namespace

Strategy Strategy::parse(std::string_view text) {
  constexpr std::string_view kRandom = "random:";
  if (text.starts_with(kRandom)) {
    const std::optional<int64_t> seed = parse_integer(text.substr(kRandom.size()));
    if (!seed || *seed < 0) throw InputError("strategy '{}' needs a whole number for its seed, as in random:7", text);
    return {Kind::Random, static_cast<uint64_t>(*seed)};
  }
  const std::vector<std::string>& names = strategy_names();
  const auto found = std::find(names.begin(), names.end(), text);
  if (found == names.end()) throw InputError("there is no strategy '{}'; {}", text, suggest(text, names));
  return {static_cast<Kind>(found - names.begin())};
}

std::string Strategy::name() const {
  return kind == Kind::Random ? fmt::format("random:{}", seed) : strategy_names()[static_cast<size_t>(kind)];
}

void require_fit(const Workload& step, const Plan& plan, const PlanRequest& request, std::string_view name) {
  if (!request.memory_limit) return;
  const Footprint footprint = Forecast(step, request).footprint(plan);
  if (footprint.bytes <= *request.memory_limit) return;
  throw InputError(
      "the {} plan needs {} per device, and the limit is {} ({}). Use --strategy auto, add devices or lower --batch.",
      name, format_bytes(footprint.bytes), format_bytes(*request.memory_limit), largest_tensors(footprint));
}

Planned make_plan(const Workload& step, const PlanRequest& request) {
  const Stopwatch stopwatch;
  Planned planned;
  if (request.strategy.kind == Strategy::Kind::Auto) {
    planned = AutoPlanner(step, request).run();
  } else {
    planned.plan = fixed_plan(*step.graph, request.cuts, request.strategy);
    planned.plan.alike = request.alike();
    require_fit(step, planned.plan, request, request.strategy.name());
  }
  planned.search_seconds = stopwatch.seconds();
  return planned;
}

}  // namespace soybean
