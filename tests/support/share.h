#pragma once

#include <cstdint>
#include <cstdlib>
#include <vector>

#include "engine/core/random.h"

namespace soybean {

// With SOYBEAN_TEST_SHARE=n, as the slower builds set it, tests try about one in n of their seeds and plans. The same
// ones are chosen every time.

inline bool is_in_share(uint64_t seed) {
  static const char* const text = std::getenv("SOYBEAN_TEST_SHARE");
  static const uint64_t parts = text != nullptr ? std::strtoull(text, nullptr, 10) : 1;
  return parts <= 1 || seed == 0 || Random(0).bits(seed) % parts == 0;
}

/// At least one of the cases, and a share that differs from call to call.
template <typename Case>
std::vector<Case> share_of(const std::vector<Case>& cases) {
  static uint64_t next = 0;
  std::vector<Case> share;
  for (const Case& one : cases) {
    if (is_in_share(++next)) share.push_back(one);
  }
  if (share.empty()) share.push_back(cases.at(Random(1).bits(next) % cases.size()));
  return share;
}

}  // namespace soybean
