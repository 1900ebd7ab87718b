#pragma once

#include <cstdint>
#include <vector>

namespace soybean {

/// The numbers of the cores that a process is bound to, in rising order; by default, this one.
std::vector<int> bound_cores(int process = 0);

/// The cores this process may use, by its affinity and its control group's quota.
int available_cores();

/// The bytes this process could allocate without swapping, by the system's estimate and its control group's limit.
int64_t available_memory();

}  // namespace soybean
