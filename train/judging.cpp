#include "train/judging.h"

#include <cmath>
#include <limits>

namespace soybean {

std::vector<Difference> judge(const std::vector<Comparison>& comparisons, double tolerance) {
  const auto share = [](double part, double size) {
    const double ratio = part <= 0 ? 0 : part / size;
    return std::isnan(ratio) ? std::numeric_limits<double>::infinity() : ratio;
  };
  std::vector<Difference> differences;
  for (const Comparison& each : comparisons) {
    // Where rounding moves the reference without bound, nothing can be told.
    double allowed = std::isnan(each.moved) ? INFINITY : kRoundingAllowance * each.moved + each.floor.value_or(0);
    if (each.distance > allowed + tolerance * each.size) allowed += each.doubt;
    const double excess = std::isinf(allowed) ? 0 : each.distance - allowed;
    differences.push_back(
        {each.name, share(excess, each.size), each.floor ? 0 : tolerance + share(allowed, each.size)});
  }
  sort_worst_first(differences);
  return differences;
}

}  // namespace soybean
