#include <cmath>

#include "ops/activation/activation_body.h"
#include "tests/support/catch.h"

namespace soybean {
namespace {

TEST_CASE("tanh and ELU keep their digits at every size", "[ops]") {
  for (int step = -3000; step < 600; ++step) {
    const auto size = static_cast<float>(std::exp(0.01 * step));
    for (const float x : {size, -size}) REQUIRE(std::abs(Tanh().value(x) / std::tanh(double{x}) - 1) < 1e-6);
    REQUIRE(std::abs(Elu().value(-size) / std::expm1(-double{size}) - 1) < 1e-6);
  }
  CHECK(Tanh().value(-INFINITY) == -1);
  CHECK(std::isnan(Tanh().value(NAN)));
}

}  // namespace
}  // namespace soybean
