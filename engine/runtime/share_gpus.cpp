#include <algorithm>
#include <numeric>

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "engine/runtime/cuda_backend.h"

namespace soybean {

std::vector<int> share_gpus(const std::vector<Gpu>& gpus, Job& job) {
  std::string seen;
  for (const Gpu& gpu : gpus) seen += gpu.uuid;
  const std::vector<std::string> seen_by = job.all_gather(seen, "sharing out the GPUs");
  const Range ranks = job.neighbours();
  const int64_t sharers = std::count(seen_by.begin() + ranks.begin, seen_by.begin() + ranks.end, seen);
  const int64_t earlier = std::count(seen_by.begin() + ranks.begin, seen_by.begin() + job.rank(), seen);
  if (std::ssize(gpus) < sharers) {
    throw InputError(
        "{} ranks on one machine see the same {}. Start at most one rank for each GPU, or use --devices cpu:N.",
        sharers, plural(std::ssize(gpus), "GPU"));
  }
  std::vector<int> own(gpus.size() / sharers);
  std::iota(own.begin(), own.end(), earlier * std::ssize(own));
  return own;
}

}  // namespace soybean
