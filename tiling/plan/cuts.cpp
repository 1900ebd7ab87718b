#include "tiling/plan/cuts.h"

#include <functional>
#include <numeric>

#include "engine/core/error.h"

namespace soybean {

Cuts factor_devices(int devices) {
  SOYBEAN_ASSERT(devices >= 1);
  Cuts cuts;
  for (int factor = 2; devices > 1; ++factor) {
    for (; devices % factor == 0; devices /= factor) cuts.insert(cuts.begin(), factor);
  }
  return cuts;
}

int device_count(const Cuts& cuts) { return cut_stride(cuts, -1); }

int cut_stride(const Cuts& cuts, int cut) {
  return std::accumulate(cuts.begin() + (cut + 1), cuts.end(), 1, std::multiplies<>());
}

int coordinate(const Cuts& cuts, int device, int cut) { return device / cut_stride(cuts, cut) % cuts[cut]; }

int parting_cut(const Cuts& cuts, int a, int b) {
  SOYBEAN_ASSERT(a != b);
  int cut = 0;
  while (coordinate(cuts, a, cut) == coordinate(cuts, b, cut)) ++cut;
  return cut;
}

Cuts join_alike(const Cuts& cuts, const Alike& alike) {
  Cuts tiers;
  for (size_t cut = 0; cut < cuts.size(); ++cut) {
    if (cut == 0 || cut >= alike.size() || !alike[cut]) tiers.push_back(1);
    tiers.back() *= cuts[cut];
  }
  return tiers;
}

}  // namespace soybean
