#include <algorithm>

#include "models/onnx/export.h"
#include "models/onnx/import.h"
#include "tests/ops/op_cases.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"

namespace soybean {
namespace {

TEST_CASE("the page's op has a test case, and passes through both readers", "[readers]") {
  CHECK(std::ranges::count(op_cases(), "softsign", &OpCase::name) == 1);

  const Model model = model_from("{input: [3], layers: [{type: linear, out: 2}, {type: softsign}]}");
  const Network network = build_network(model, 2);
  CHECK(network.graph->groups().at(2).op == "softsign");

  const OnnxFile file = export_onnx(model, {network, 0});
  CHECK(file.nodes.at(1).op == "Softsign");
  CHECK(import_onnx(file, "the export").layers.at(1).op.type == "softsign");
}

}  // namespace

}  // namespace soybean
