#include "tiling/search/shortlist.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/core/log.h"
#include "engine/core/text.h"

namespace soybean {

Shortlist::Verdict Shortlist::consider(const Plan& plan, bool optimal) {
  const auto known = std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.forecast.plan == plan; });
  if (known != entries_.end()) return known->verdict;
  Entry entry{{plan, {}, {}}, {}, optimal};
  if (request_.objective == Objective::Time) {
    std::optional<Forecast> rough = forecaster_.rule_out(plan, best_cost());
    entry.forecast = rough ? std::move(*rough) : forecaster_.of(plan);
    entry.verdict.cost = entry.forecast.timeline.seconds;
  } else {
    if (request_.is_limited()) entry.forecast.footprint = forecaster_.footprint(plan);
    entry.verdict.cost = static_cast<double>(predict_traffic(forecaster_.step_of(plan), plan).total);
  }
  judge_memory(entry);
  const auto dearer =
      std::ranges::find_if(entries_, [&](const Entry& other) { return other.verdict.cost > entry.verdict.cost; });
  const Verdict verdict = entries_.insert(dearer, std::move(entry))->verdict;
  show_progress();
  return verdict;
}

const Forecast& Shortlist::forecast_of(const Plan& plan) const {
  const auto known = std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.forecast.plan == plan; });
  SOYBEAN_ASSERT(known != entries_.end());
  return known->forecast;
}

void Shortlist::judge_memory(Entry& entry) {
  if (!request_.is_limited()) return;
  entry.verdict.fit = forecaster_.fit(entry.forecast);
}

void Shortlist::show_progress() {
  if (quiet_.seconds() < 3) return;
  quiet_.lap();
  const double best = best_cost();
  log_info(fmt::format("Planning: {} tried, and {}...", plural(std::ssize(entries_), "plan"),
                       std::isinf(best)                        ? "none fits yet"
                       : request_.objective == Objective::Time ? "the best takes " + format_duration(best)
                                                               : "the best sends " + format_bytes(std::llround(best))));
}

double Shortlist::best_cost() const {
  const auto best = std::ranges::find_if(entries_, [](const Entry& entry) { return entry.verdict.fit.fits(); });
  return best != entries_.end() ? best->verdict.cost : std::numeric_limits<double>::infinity();
}

std::vector<Plan> Shortlist::leaders(size_t count) const {
  std::vector<Plan> plans;
  for (const Entry& entry : entries_) {
    if (plans.size() < count && entry.verdict.fit.fits()) plans.push_back(entry.forecast.plan);
  }
  return plans;
}

std::optional<Planned> Shortlist::winner() {
  for (Entry& entry : entries_) {
    if (entry.verdict.is_too_large()) continue;
    Forecast& forecast = entry.forecast;
    if (forecast.is_estimate) forecast = forecaster_.of(forecast.plan);
    if (request_.is_limited()) forecaster_.complete(forecast);
    judge_memory(entry);
    if (entry.verdict.is_too_large()) continue;
    Planned planned{forecast.plan, entry.optimal && &entry == entries_.data()};
    for (const Entry& other : entries_) {
      if (request_.objective == Objective::Time) planned.forecasts.push_back(other.forecast);
    }
    return planned;
  }
  return std::nullopt;
}

NoRoomError Shortlist::refusal() const {
  const Entry& least =
      *std::ranges::min_element(entries_, {}, [](const Entry& entry) { return entry.verdict.fit.load(); });
  return NoRoomError("no plan fits {} per device; the smallest found needs {} ({}). {}",
                     format_bytes(least.verdict.fit.limit), least.verdict.fit.need_in_words(),
                     largest_tensors(least.forecast.footprint), least.verdict.fit.advice());
}

}  // namespace soybean
