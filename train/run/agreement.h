#pragma once

#include "data/dataset.h"
#include "engine/comm/job.h"
#include "models/model.h"

namespace soybean {

// Ranks that differ would hang, or train nonsense without a sign. Every rank calls these in one order, and each
// throws InputError on all of them, naming what differs.

void agree_on_model(Job& job, const Model& model);
/// A null `data` stands for none.
void agree_on_data(Job& job, const Dataset* data);
}  // namespace soybean
