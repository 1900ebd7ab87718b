#pragma once

#include <optional>
#include <vector>

#include "engine/core/error.h"
#include "engine/core/stopwatch.h"
#include "tiling/search/forecast.h"

namespace soybean {

/// The plans that a search has tried, judged by the objective itself and held to the limits. Under time each is
/// lowered and simulated, and under bytes its traffic is counted. It logs its progress every three seconds. The step's
/// graphs and the request must outlive it.
class Shortlist {
 public:
  struct Verdict {
    double cost = 0;
    Fit fit;

    bool is_too_large() const { return !fit.fits(); }
  };

  Shortlist(const Workload& step, const PlanRequest& request) : request_(request), forecaster_(step, request) {}

  const Forecaster& forecaster() const { return forecaster_; }
  Verdict consider(const Plan& plan, bool optimal = false);
  /// That of a plan which has been considered. It lasts until the next is.
  const Forecast& forecast_of(const Plan& plan) const;

  /// The cost of the cheapest that fits; infinite if none does.
  double best_cost() const;
  /// The few cheapest that fit.
  std::vector<Plan> leaders(size_t count) const;
  /// The cheapest that fits on every device, the earliest of equals; nothing if none does.
  std::optional<Planned> winner();
  /// The error for when none does.
  NoRoomError refusal() const;

 private:
  struct Entry {
    /// Under the objective of bytes it has no timeline, and a footprint only if there are limits.
    Forecast forecast;
    Verdict verdict;
    bool optimal = false;
  };

  void judge_memory(Entry& entry);
  void show_progress();

  const PlanRequest& request_;
  Forecaster forecaster_;
  /// In order of cost.
  std::vector<Entry> entries_;
  Stopwatch quiet_;
};

}  // namespace soybean
