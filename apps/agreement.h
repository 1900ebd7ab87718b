#pragma once

#include "apps/options.h"
#include "data/dataset.h"
#include "models/model.h"
#include "tiling/plan/plan.h"

namespace soybean {

// Ranks that differ would hang, or train nonsense without a sign. Every rank calls these in one order, and each
// throws InputError on all of them, naming what differs.

/// The flags that decide which steps are run and what they start from.
void agree_on_flags(const Options& options);
void agree_on_model(Job& job, const Model& model);
/// Null stands for none.
void agree_on_data(Job& job, const Dataset* data);
void agree_on_plan(Job& job, const Plan& plan, const std::string& name);

}  // namespace soybean
