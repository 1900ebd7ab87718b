#pragma once

#include <vector>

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

/// The cuts with each run of alike ones as a single cut, a *tier*. Transfers cross a tier in one round.
Cuts join_alike(const Cuts& cuts, const Alike& alike);

}  // namespace soybean
