#pragma once

#include "tiling/search/planner.h"

namespace soybean {

/// The strategy `auto`. Throws InputError if no plan that it finds fits the limits.
///
/// It makes *skeletons*: plans with their devices, shares, stages, micro-batches and sharding, but no splits. A
/// SplitSearch fills in each one's splits by an additive cost, and a Shortlist judges the whole plans by the objective
/// itself. The cheapest that fits wins. The candidates come in this order:
///
/// 1. All devices, with no stages. Overlap is not additive, so under the objective of time it searches three times,
///    supposing that kernels leave 100%, 50% and 10% of the parameters' transfers exposed. A huge graph, like the later
///    skeletons, gets one search at 50%. Without overlap or a simulation there is one at 100%.
/// 2. If that plan is too large, smaller ones. With and without sharded weights, the micro-batches double until a plan
///    fits, or is dearer than one that does. A plan whose state fits and whose passes do not is also tried with
///    recomputation. For a small model, a rising price on each byte held finds other splits.
/// 3. Pipelines (pipelines.h), under time; before 2 for a large model on slow links.
/// 4. The baselines that keep to the pins, likewise with recomputation; and under time the hybrids whose estimates are
///    near the best. Under bytes, `pipeline` is left out.
/// 5. `DeviceSets::singles` and `fewer`, as in 1 to 3, under time, if there are no pins and the request `may_idle`.
/// 6. If nothing fits yet: work shared by memory and not by speed; then sharding, recomputation and a price on memory
///    together; and last, the plan for the objective of bytes.
///
/// A set of devices is passed over if it cannot hold the state, or if even perfect sharing of the kernels could not
/// beat the best so far. For a pipeline, that bound also counts its launches and half of its idle time. At the end, the
/// best plans give back about as much recomputation and sharding as the limits allow, from the last layers. A model is
/// *small* if its groups times the devices are at most 2,000.
///
/// The search is a heuristic, and can miss a plan. But it never refuses a limit that one of those baselines meets.
Planned plan_automatically(const Workload& step, const PlanRequest& request);

}  // namespace soybean
