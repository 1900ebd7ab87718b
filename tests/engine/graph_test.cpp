#include "engine/core/error.h"
#include "engine/graph/autograd.h"
#include "ops/conv/conv.h"
#include "ops/linear/linear.h"
#include "ops/relu/relu.h"
#include "ops/view/view.h"
#include "tests/support/catch.h"

namespace soybean {
namespace {

std::vector<std::string> splittable_names(const Group& group) {
  std::vector<std::string> names;
  for (const int index : group.indices.splittable()) names.push_back(group.indices[index].name);
  std::sort(names.begin(), names.end());
  return names;
}

TEST_CASE("shapes and legal splits follow from signatures", "[engine]") {
  using Names = std::vector<std::string>;
  Graph graph;
  const Windows windows = {{{3, 2, 1}, {3, 1, 0}}};
  const Tensor plain = conv(graph.input("x", {2, 3, 9, 7}), graph.parameter("f", {6, 3, 3, 3}), windows);
  const Tensor grouped = conv(plain, graph.parameter("g", {4, 3, 3, 3}), windows, 2);
  CHECK(plain.shape() == Shape{2, 6, 5, 5});
  CHECK(flatten(grouped).shape() == Shape{2, 4 * 3 * 3});
  CHECK(splittable_names(graph.groups()[0]) == Names{"c", "k", "n", "p", "q"});
  CHECK(splittable_names(graph.groups()[1]) == Names{"groups", "n", "p", "q"});
  CHECK(splittable_names(graph.groups()[2]) == Names{"c", "n"});
}

TEST_CASE("shapes that do not fit are named with their op", "[engine]") {
  Graph graph;
  CHECK_FAILS(InputError, "linear: x [2, 3] and w [4, 5] do not fit",
              linear(graph.input("x", {2, 3}), graph.parameter("w", {4, 5})));
  CHECK_FAILS(InputError, "expected ']'", Signature("x[n,c -> y[n]"));
}

TEST_CASE("autograd adds no gradient that nothing needs", "[engine]") {
  Graph graph;
  const Tensor first = graph.parameter("first", {4, 3});
  const Tensor second = graph.parameter("second", {5, 4});
  const Tensor y = linear(relu(linear(graph.input("x", {2, 3}), first)), second);
  std::vector<int> order;
  backward(
      y, {first, second}, [&](Tensor leaf, Tensor /*gradient*/) { order.push_back(leaf.id()); },
      graph.input("dy", {2, 5}));
  CHECK(order == std::vector{second.id(), first.id()});
  CHECK(graph.groups()[0].nodes.size() == 2);
  CHECK(graph.groups()[2].nodes.size() == 3);
}

TEST_CASE("the gradients of a parameter that two ops read are summed in its own group", "[engine]") {
  Graph graph;
  const Tensor w = graph.parameter("w", {3, 3});
  const Tensor y = linear(linear(graph.input("x", {2, 3}), w), w);
  int sum = -1;
  backward(
      y, {w}, [&](Tensor /*leaf*/, Tensor gradient) { sum = gradient.id(); }, graph.input("dy", {2, 3}));
  const Node& node = graph.producer(sum);
  CHECK(node.parameter == w.id());
  CHECK(graph.producer(node.inputs[0]).group == 1);
  CHECK(graph.producer(node.inputs[1]).group == 0);
}

}  // namespace
}  // namespace soybean
