#include "engine/graph/autograd.h"
#include "engine/runtime/executor.h"
#include "ops/loss/cross_entropy.h"
#include "ops/loss/label_losses.h"
#include "tests/ops/op_cases.h"
#include "tests/support/backend_under_test.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/support/share.h"
#include "tests/support/tensor_feed.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"

namespace soybean {
namespace {

constexpr double kKernelTolerance = 2e-5;
/// Four of bfloat16's largest roundings.
constexpr double kNarrowTolerance = 4 * 0x1p-8;

/// The gradient of sum(dy * expected(inputs)) for one input, by central differences.
std::vector<double> finite_differences(const OpCase& op, std::vector<reference::Array> inputs, size_t which,
                                       const HostTensor& dy) {
  constexpr double kStep = 1e-6;
  std::vector<double> gradient;
  for (double& value : inputs[which].values) {
    const double middle = value;
    double rise = 0;
    for (const double side : {1.0, -1.0}) {
      value = middle + side * kStep;
      const reference::Array y = op.expected(inputs);
      for (size_t i = 0; i < y.values.size(); ++i) rise += side * dy.values[i] * y.values[i];
    }
    value = middle;
    gradient.push_back(rise / (2 * kStep));
  }
  return gradient;
}

/// One device; and for each group in turn, each index across two, three and seven, which leaves tiles empty, and each
/// pair across four. The other groups split their first.
std::vector<Plan> plans_to_try(const Graph& graph) {
  std::vector<Plan> plans = {data_parallel_plan(graph, {})};
  for (size_t group = 0; group < graph.groups().size(); ++group) {
    const auto add = [&](const Cuts& cuts, const Split& split) {
      plans.emplace_back(data_parallel_plan(graph, cuts)).splits[group] = split;
    };
    const IndexSpace& space = graph.groups()[group].indices;
    if (space.is_replicated()) add({3}, {kReplicated});
    for (const int first : space.splittable()) {
      for (const int devices : {2, 3, 7}) add({devices}, {first});
      for (const int second : space.splittable()) {
        if (second >= first) add({2, 2}, {first, second});
      }
    }
  }
  return plans;
}

}  // namespace

void check_case(const OpCase& op, ElementType precision) {
  const bool is_narrow = precision == ElementType::BFloat16;
  Graph graph(precision);
  Tensors inputs;
  NamedTensors fed;
  std::vector<reference::Array> arrays;
  for (HostTensor input : op.inputs) {
    const std::string name = "input " + std::to_string(inputs.size());
    const StorageOrder order = op.order.value_or(unmarked_order(static_cast<int>(input.shape.size())));
    const bool is_whole = inputs.size() + op.whole_numbers >= op.inputs.size();
    inputs.push_back(graph.input(name, TensorType{input.shape, is_whole ? ElementType::Int32 : precision, order}));
    for (float& value : input.values) value = is_narrow ? static_cast<float>(BFloat16(value)) : value;
    fed[name] = input;
    arrays.emplace_back(input);
  }
  const Tensor y = op.build(inputs);
  const reference::Array forward = op.expected(arrays);
  REQUIRE(y.shape() == forward.shape);

  fed["dy"] = gaussian(forward.shape, 99);

  // Several inputs may have one tensor as their gradient.
  std::multimap<int, std::vector<double>> expected = {{y.id(), forward.values}};
  const Tensors leaves(inputs.begin(), inputs.begin() + static_cast<int>(op.differentiable));
  const auto expect = [&](Tensor leaf, Tensor gradient) {
    expected.emplace(gradient.id(), finite_differences(op, arrays, leaf.id(), fed["dy"]));
  };
  backward(y, leaves, expect, graph.input("dy", forward.shape));
  REQUIRE(expected.size() == op.differentiable + 1);
  std::set<int> keep;
  for (const auto& [tensor, values] : expected) keep.insert(tensor);

  std::vector<Plan> plans = plans_to_try(graph);
  if (is_narrow) plans = {plans.front(), plans.back()};
  for (const Plan& plan : share_of(plans)) {
    CAPTURE(plan.cuts, plan.splits);
    Executor executor(make_backend_under_test(plan.devices()), {lower(graph, plan, keep)});
    executor.poison_scratch();
    executor.start(0, kCaseState, TensorFeed(fed));
    executor.finish();
    for (const auto& [tensor, values] : expected) {
      CAPTURE(graph.tensor(tensor).name);
      CHECK(relative_error(executor.read_kept(0, tensor).values, values) <
            (is_narrow ? kNarrowTolerance : kKernelTolerance));
    }
  }
}

namespace {

TEST_CASE("each op and its gradient match the reference under every split", "[ops]") {
  for (const OpCase& op : op_cases()) {
    CAPTURE(op.name);
    check_case(op);
  }
}

TEST_CASE("thousands of unlikely words far from zero all count in a label's loss", "[ops]") {
  constexpr int64_t kWords = 8000;
  NamedTensors fed = {{"x", HostTensor({1, kWords})}, {"labels", HostTensor({1})}};
  std::ranges::fill(fed["x"].values, -1017.0F);
  fed["x"].values[0] = -1000;
  Graph graph;
  graph.add_result(
      ops::label_losses(graph.input("x", {1, kWords}), graph.input("labels", TensorType{{1}, ElementType::Int32}), 1));
  for (const Plan& plan : plans_to_try(graph)) {
    Executor executor(make_backend_under_test(plan.devices()), {lower(graph, plan)});
    executor.start(0, {}, TensorFeed(fed));
    CHECK(std::abs(executor.finish().results[0].values[0] - std::log1p((kWords - 1) * std::exp(-17.0))) < 3e-6);
  }
}

}  // namespace
}  // namespace soybean
