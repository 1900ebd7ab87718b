#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/core/box.h"

namespace soybean {

/// The factors of a device count, the slowest link first: 8 = 2·2·2, 6 = 3·2, and one device has none. A device's
/// number is its coordinates at the cuts, read as digits, so the last cut parts neighbours.
using Cuts = std::vector<int>;

inline constexpr int kMaxDevices = 4096;

/// The prime factors of `devices`, the largest first.
Cuts factor_devices(int devices);

int device_count(const Cuts& cuts);
/// How many consecutive devices lie on one side of `cut`.
int cut_stride(const Cuts& cuts, int cut);
/// On which side of `cut` a device lies.
int coordinate(const Cuts& cuts, int device, int cut);
/// The slowest cut that parts two different devices.
int parting_cut(const Cuts& cuts, int a, int b);

/// For each cut, whether its links are like those of the cut before it. Entries that are missing are false.
using Alike = std::vector<bool>;

/// The cuts with each run of alike ones as a single cut, a *tier*. Transfers cross a tier in one round, so eight GPUs
/// on one switch make one collective of eight, and not three of two.
Cuts join_alike(const Cuts& cuts, const Alike& alike);

/// For each cut, the ratio of its sides' parts. Where one is empty or missing, they are equal.
using Shares = std::vector<std::vector<int64_t>>;

/// The most that a number in a ratio may be.
inline constexpr int64_t kMostShare = 1000;

inline std::span<const int64_t> ratio_at(const Shares& shares, size_t cut) {
  return cut < shares.size() ? std::span(shares[cut]) : std::span<const int64_t>();
}

/// What one side of a cut takes of `range`. Parts are whole samples, heads or features, so a small range follows the
/// shares only roughly.
inline Range side_of(Range range, int side, const Cuts& cuts, const Shares& shares, size_t cut) {
  const std::span<const int64_t> ratio = ratio_at(shares, cut);
  return ratio.empty() ? range.part(side, cuts[cut]) : range.part_in_ratio(side, ratio);
}

/// The fraction of a range that one side of a cut takes.
double fraction_of(int side, const Cuts& cuts, const Shares& shares, size_t cut);

/// Shares in proportion to the devices' `amounts`, summed over each side and rounded to sixtieths of the largest. A cut
/// whose sides are within a tenth of each other is shared evenly.
Shares shares_by(const Cuts& cuts, const std::vector<double>& amounts);

/// How the devices that have copies of a parameter's tile divide it into shards: tier by tier, from the fastest.
struct Ownership {
  /// A cut with unequal shares is a tier by itself.
  Alike alike;
  Shares shares;

  Ownership(Alike links, Shares of_state);
  Shares tier_shares(const Cuts& cuts) const;
};

}  // namespace soybean
