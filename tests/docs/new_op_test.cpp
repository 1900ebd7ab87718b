#include <algorithm>
#include <set>

#include "models/onnx/export.h"
#include "models/onnx/import.h"
#include "ops/ops.h"
#include "tests/ops/op_cases.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"

namespace soybean {
namespace {

TEST_CASE("the page's op has the right values and gradients under every split", "[new-op]") {
  const std::vector<OpCase> cases = op_cases();
  const auto own = std::ranges::find(cases, "atan", &OpCase::name);
  REQUIRE(own != cases.end());
  check_case(*own);
}

TEST_CASE("the page's op is among the functions that Python is given", "[new-op]") {
  std::set<std::string> names;
#define SOYBEAN_OP(name, ...) names.insert(#name)
#include "op_functions.inc"
#undef SOYBEAN_OP
  CHECK(names.contains("atan"));
}

TEST_CASE("the page's op passes through both readers", "[new-op]") {
  const Model model = model_from("{input: [3], layers: [{type: linear, out: 2}, {type: atan}]}");
  const Network network = build_network(model, 2);
  CHECK(network.graph->groups().at(2).op == "atan");

  const OnnxFile file = export_onnx(model, {network, 0});
  CHECK(file.nodes.at(1).op == "Atan");
  Model again = model;
  again.architecture = import_onnx(file, "the export").architecture({});
  CHECK(std::ranges::count(build_network(again, 2).graph->groups(), "atan", &Group::op) == 1);
}

}  // namespace
}  // namespace soybean
