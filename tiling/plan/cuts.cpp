#include "tiling/plan/cuts.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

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

double fraction_of(int side, const Cuts& cuts, const Shares& shares, size_t cut) {
  const std::span<const int64_t> ratio = ratio_at(shares, cut);
  return ratio.empty() ? 1.0 / cuts[cut]
                       : static_cast<double>(ratio[side]) / std::accumulate(ratio.begin(), ratio.end(), 0.0);
}

Shares shares_by(const Cuts& cuts, const std::vector<double>& amounts) {
  Shares shares;
  for (int cut = 0; cut < std::ssize(cuts); ++cut) {
    std::vector<double> sums(cuts[cut]);
    for (int device = 0; device < std::ssize(amounts); ++device) sums[coordinate(cuts, device, cut)] += amounts[device];
    const auto [least, most] = std::ranges::minmax(sums);
    if (most <= 1.1 * least) continue;
    shares.resize(cuts.size());
    // Halves, thirds, quarters and fifths of the largest come out exact.
    int64_t divisor = 0;
    for (const double sum : sums)
      divisor = std::gcd(divisor, shares[cut].emplace_back(std::max<int64_t>(std::llround(60 * sum / most), 1)));
    for (int64_t& share : shares[cut]) share /= divisor;
  }
  return shares;
}

Ownership::Ownership(Alike links, Shares of_state) : alike(std::move(links)), shares(std::move(of_state)) {
  for (size_t cut = 1; cut < alike.size(); ++cut)
    alike[cut] = alike[cut] && ratio_at(shares, cut).empty() && ratio_at(shares, cut - 1).empty();
}

Shares Ownership::tier_shares(const Cuts& cuts) const {
  Shares tiers;
  for (size_t cut = 0; cut < std::min(cuts.size(), shares.size()); ++cut) {
    if (cut == 0 || cut >= alike.size() || !alike[cut]) tiers.push_back(shares[cut]);
  }
  return tiers;
}

}  // namespace soybean
