#include "tests/ops/conv_check.h"

#include <cmath>

#include "tests/ops/reference.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"

namespace soybean {
namespace {

std::vector<float> tile_of(const HostTensor& tensor, const Box& box) {
  std::vector<float> tile(box.volume());
  tensor.read_tile(box, tile.data());
  return tile;
}

HostTensor rounded(const reference::Array& array) {
  HostTensor tensor(array.shape);
  std::copy(array.values.begin(), array.values.end(), tensor.values.begin());
  return tensor;
}

}  // namespace

void check_conv_kernel(const ConvProblem& problem, const ConvRunner& run) {
  const Windows& windows = problem.windows;
  const HostTensor x = gaussian(problem.x, 1);
  const HostTensor f = gaussian({problem.outputs, problem.x[1] / problem.groups, windows[0].size, windows[1].size}, 2);
  const HostTensor y = rounded(reference::conv(reference::Array(x), reference::Array(f), windows, problem.groups));
  Box y_box(y.shape);
  y_box[2] = problem.rows.value_or(y_box[2]);
  y_box[3] = problem.columns.value_or(y_box[3]);
  Box x_box(x.shape);
  for (const int dim : {2, 3}) x_box[dim] = windows[dim - 2].inputs_of(y_box[dim], x.shape[dim]);
  const Box f_box(f.shape);

  // A tile's partial sums are the whole gradients for a dy that is zero outside the tile.
  HostTensor dy(y.shape);
  dy.write_tile(y_box, gaussian(y_box.shape(), 3).values.data());
  const std::vector<reference::Array> gradients = reference::conv_gradients(
      reference::Array(x), reference::Array(f), reference::Array(dy), windows, problem.groups);

  using Part = std::pair<const HostTensor&, const Box&>;
  const auto check = [&](ConvPass pass, Part a, Part b, Part expected) {
    std::vector<float> found(expected.second.volume(), NAN);
    run({pass, windows, {{a.second, b.second}, {expected.second}, {}}}, tile_of(a.first, a.second),
        tile_of(b.first, b.second), found);
    const std::vector<float> wanted = tile_of(expected.first, expected.second);
    CAPTURE(pass, problem.x, problem.outputs, windows[0].size, to_string(y_box));
    CHECK(relative_error(found, {wanted.begin(), wanted.end()}) < 2e-5);
  };
  check(ConvPass::Forward, {x, x_box}, {f, f_box}, {y, y_box});
  check(ConvPass::InputGradient, {dy, y_box}, {f, f_box}, {rounded(gradients[0]), x_box});
  check(ConvPass::FilterGradient, {dy, y_box}, {x, x_box}, {rounded(gradients[1]), f_box});
}

}  // namespace soybean
