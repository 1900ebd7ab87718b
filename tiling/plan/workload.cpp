#include "tiling/plan/workload.h"

#include <algorithm>

namespace soybean {

int Workload::microbatches() const {
  int count = 0;
  for (const Pass& pass : passes) count += pass.count;
  return count;
}

int64_t Workload::batch() const {
  int64_t samples = 0;
  for (const Pass& pass : passes) {
    const auto batched = std::ranges::find_if(pass.graph->tensors(), &TensorInfo::is_batched);
    if (batched != pass.graph->tensors().end()) samples += pass.count * batched->shape.front();
  }
  return samples;
}

}  // namespace soybean
