#include "tiling/search/shortlist.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/core/log.h"
#include "engine/core/text.h"

namespace soybean {

Shortlist::Verdict Shortlist::consider(const Plan& plan, bool optimal, double slack) {
  if (const auto known = std::ranges::find(entries_, plan, &Entry::plan); known != entries_.end())
    return known->verdict;
  Entry entry{plan, {}, optimal, ""};
  std::optional<Forecast::Trial> trial;
  entry.verdict.cost = request_.objective == Objective::Time
                           ? trial.emplace(forecast_, plan).timeline().seconds
                           : static_cast<double>(predict_traffic(forecast_.step_of(plan), plan).total);
  if (!request_.is_limited()) {
    entry.verdict.fit.emplace();
  } else if (entry.verdict.cost < slack * best_cost()) {
    judge_memory(entry, (trial ? *trial : trial.emplace(forecast_, plan)).footprint());
  }
  const auto dearer =
      std::ranges::find_if(entries_, [&](const Entry& other) { return other.verdict.cost > entry.verdict.cost; });
  const Verdict verdict = entries_.insert(dearer, std::move(entry))->verdict;
  show_progress();
  return verdict;
}

void Shortlist::judge_memory(Entry& entry, const Footprint& footprint) {
  if (!workspace_) workspace_ = request_.limits_cover_workspace ? forecast_.cpu_workspace(entry.plan) : 0;
  entry.verdict.fit = fit_of(entry.plan, footprint, request_, *workspace_);
  entry.largest = largest_tensors(footprint);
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
  const auto best =
      std::ranges::find_if(entries_, [](const Entry& entry) { return entry.verdict.fit && entry.verdict.fit->fits(); });
  return best != entries_.end() ? best->verdict.cost : std::numeric_limits<double>::infinity();
}

std::vector<Plan> Shortlist::leaders(size_t count) const {
  std::vector<Plan> plans;
  for (const Entry& entry : entries_) {
    if (plans.size() < count && entry.verdict.fit && entry.verdict.fit->fits()) plans.push_back(entry.plan);
  }
  return plans;
}

std::optional<Planned> Shortlist::winner() {
  for (Entry& entry : entries_) {
    if (entry.verdict.is_too_large()) continue;
    if (request_.is_limited()) judge_memory(entry, forecast_.whole_footprint(entry.plan));
    if (!entry.verdict.is_too_large()) return Planned{entry.plan, entry.optimal && &entry == entries_.data()};
  }
  return std::nullopt;
}

InputError Shortlist::refusal() const {
  const Entry& least =
      *std::ranges::min_element(entries_, {}, [](const Entry& entry) { return entry.verdict.fit.value().load(); });
  const Fit& fit = least.verdict.fit.value();
  return InputError("no plan fits {} per device; the smallest found needs {} ({}). Add devices or lower --batch.",
                    format_bytes(fit.limit), format_bytes(fit.needed), least.largest);
}

}  // namespace soybean
