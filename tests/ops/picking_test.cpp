// The ops that pick elements by indices, but for gather and embedding.

#include <algorithm>

#include "engine/graph/graph.h"
#include "ops/ops.h"
#include "tests/ops/formulas.h"
#include "tests/ops/op_cases.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"

namespace soybean {
namespace {

/// For indices along dimension 1 of x[2, 3, 2], or ones that broadcast there.
Array sums_by_index(const Array& x, const Array& indices) {
  return tabulate({2, 4, 2}, [&](const Shape& at) {
    double sum = 0;
    for (int64_t i = 0; i < 3; ++i) {
      if (element_at(indices, {at[0], i, at[2]}) == static_cast<double>(at[1])) sum += element_at(x, {at[0], i, at[2]});
    }
    return sum;
  });
}

TEST_CASE("picks along a dimension, their sums and the largest match the reference under every split", "[ops]") {
  const HostTensor indices = holding({2, 3, 2}, {0, 3, 0, 1, 2, 3, 1, 1, 1, 0, 1, 2});
  const auto taken = [](Given in) {
    return tabulate(in[1].shape, [&](const Shape& at) {
      return element_at(in[0], {at[0], static_cast<int64_t>(element_at(in[1], at)), at[2]});
    });
  };
  const auto scattered = [](Given in) {
    Array column = in[1];
    column.shape = {3, 1};
    return sums_by_index(in[0], column);
  };
  const auto largest = [](Given in) {
    return tabulate({4, 3}, [&](const Shape& at) {
      std::vector<double> row = line_through(in[0], at, 1);
      std::ranges::sort(row, std::greater<>());
      return row[at[1]];
    });
  };
  const auto top = [](const Tensors& in) {
    return ops::take_along(in[0], cast(ops::top_places(in[0], 3, true), ElementType::Int32), 1);
  };
  for (const OpCase& op : std::vector<OpCase>{
           {"take_along",
            {gaussian({2, 4, 2}, 1), indices},
            [](const Tensors& in) { return ops::take_along(in[0], in[1], 1); },
            taken,
            1,
            1},
           {"add_along",
            {gaussian({2, 3, 2}, 2), indices},
            [](const Tensors& in) { return ops::add_along(in[0], in[1], 1, 4); },
            [](Given in) { return sums_by_index(in[0], in[1]); },
            1,
            1},
           {"scatter_add",
            {gaussian({2, 3, 2}, 3), holding({3}, {3, 0, 3})},
            [](const Tensors& in) { return ops::scatter_add(in[0], in[1], 1, 4); },
            scattered,
            1,
            1},
           {"the largest", {gaussian({4, 7}, 4)}, top, largest},
       }) {
    CAPTURE(op.name);
    check_case(op);
    if (op.whole_numbers > 0) check_case(op, ElementType::BFloat16);
  }
}

}  // namespace
}  // namespace soybean
