#include "tests/ops/op_cases.h"

#include <algorithm>
#include <cmath>

#include "ops/ops.h"
#include "tests/support/samples.h"

namespace soybean {
namespace {

using Arrays = std::vector<reference::Array>;

OpCase conv_case(std::string name, const Shape& x, int64_t out, const Windows& windows, int64_t groups = 1) {
  return {std::move(name),
          {gaussian(x, 1), gaussian({out, x[1] / groups, windows[0].size, windows[1].size}, 2)},
          [=](const Tensors& in) { return conv(in[0], in[1], windows, groups); },
          [=](const Arrays& in) { return reference::conv(in[0], in[1], windows, groups); }};
}

OpCase pool_case(std::string name, bool max, const Shape& x, const Windows& windows, bool count_padding = true) {
  return {std::move(name),
          {gaussian(x, 3)},
          [=](const Tensors& in) { return max ? max_pool(in[0], windows) : avg_pool(in[0], windows, count_padding); },
          [=](const Arrays& in) { return reference::pool(in[0], windows, max, count_padding); }};
}

OpCase bias_case(const Shape& x) {
  return {"bias " + to_string(x),
          {gaussian(x, 4), gaussian({x[1]}, 5)},
          [](const Tensors& in) { return add_bias(in[0], in[1]); },
          [](const Arrays& in) { return reference::add_bias(in[0], in[1]); }};
}

OpCase dropout_case(const Shape& x) {
  return {"dropout " + to_string(x),
          {gaussian(x, 6)},
          [](const Tensors& in) { return dropout(in[0], 0.25, "key"); },
          [](const Arrays& in) { return reference::dropout(in[0], 0.25, "key", kCaseState); }};
}

OpCase lrn_case(const Shape& x, const LrnSettings& settings) {
  return {"lrn " + to_string(x),
          {gaussian(x, 7)},
          [=](const Tensors& in) { return local_response_norm(in[0], settings); },
          [=](const Arrays& in) { return reference::local_response_norm(in[0], settings); }};
}

OpCase unary_case(std::string name, const std::function<Tensor(Tensor)>& op,
                  const std::function<double(double)>& function) {
  return {std::move(name),
          {gaussian({3, 5, 2, 3}, 13)},
          [=](const Tensors& in) { return op(in[0]); },
          [=](const Arrays& in) { return reference::map(in[0], function); }};
}

OpCase multiply_case(const Shape& a, const Shape& b) {
  return {"multiply by " + to_string(b),
          {gaussian(a, 14), gaussian(b, 15)},
          [](const Tensors& in) { return multiply(in[1], in[0]); },
          [](const Arrays& in) { return reference::combine(in[0], in[1], std::multiplies<>()); }};
}

OpCase batch_norm_case(const Shape& x, bool frozen) {
  std::vector<HostTensor> inputs = {gaussian(x, 16), gaussian({x[1]}, 17), gaussian({x[1]}, 18)};
  if (frozen) inputs.insert(inputs.end(), 2, gaussian({x[1]}, 19));
  for (float& variance : inputs.back().values) variance = 0.5F + variance * variance;
  return {"batch_norm " + to_string(x) + (frozen ? " frozen" : ""), inputs,
          [=](const Tensors& in) {
            return frozen ? frozen_batch_norm(in[0], {in[1], in[2], in[3], in[4]}, 0.01)
                          : batch_norm(in[0], {in[1], in[2], {}, {}}, 0.01, 0.1);
          },
          [](const Arrays& in) { return reference::batch_norm(in, 0.01); }, 3};
}

OpCase adaptive_case(const Shape& x, int64_t height, int64_t width) {
  return {"adaptive_avg_pool " + to_string(x),
          {gaussian(x, 20)},
          [=](const Tensors& in) {
            return adaptive_avg_pool(in[0], {height, width});
          },
          [=](const Arrays& in) { return reference::adaptive_avg_pool(in[0], height, width); }};
}

OpCase concat_case(Shape shape, int dim, const Shape& extents) {
  std::vector<HostTensor> parts;
  for (const int64_t extent : extents) {
    shape[dim] = extent;
    parts.push_back(gaussian(shape, 21 + parts.size()));
  }
  return {"concat " + to_string(extents), parts, [=](const Tensors& in) { return concat(in, dim); },
          [=](const Arrays& in) { return reference::concat(in, dim); }};
}

OpCase loss_case(float offset) {
  HostTensor logits = gaussian({5, 7}, 8);
  for (float& logit : logits.values) logit = 3 * logit + offset;
  HostTensor labels({5});
  labels.values = {0, 6, 3, 3, 5};
  return {"cross-entropy near " + std::to_string(offset),
          {logits, labels},
          [](const Tensors& in) { return softmax_cross_entropy(in[0], in[1]); },
          [](const Arrays& in) { return reference::softmax_cross_entropy(in[0], in[1]); },
          1,
          1};
}

OpCase soft_loss_case() {
  HostTensor targets = gaussian({5, 7}, 9);
  for (float& target : targets.values) target = std::abs(target) / 4;
  const auto expected = [](const Arrays& in) {
    reference::Array loss(Shape{});
    for (size_t first = 0; first < 35; first += 7) {
      double sum = 0;
      for (size_t i = first; i < first + 7; ++i) sum += std::exp(in[0].values[i]);
      for (size_t i = first; i < first + 7; ++i)
        loss.values[0] += in[1].values[i] * (std::log(sum) - in[0].values[i]) / 5;
    }
    return loss;
  };
  return {"soft cross-entropy",
          {gaussian({5, 7}, 8), targets},
          [](const Tensors& in) { return soft_cross_entropy(in[0], in[1]); },
          expected,
          1};
}

OpCase penalty_case(const std::string& name, const Shape& x, Tensor (*loss)(Tensor, Tensor),
                    double (*penalty)(double, double)) {
  const auto expected = [=](const Arrays& in) {
    reference::Array mean(Shape{});
    for (size_t i = 0; i < in[0].values.size(); ++i)
      mean.values[0] += penalty(in[0].values[i], in[1].values[i]) / static_cast<double>(volume(x));
    return mean;
  };
  return {name, {gaussian(x, 8), gaussian(x, 9)}, [=](const Tensors& in) { return loss(in[0], in[1]); }, expected, 1};
}

OpCase in_order(StorageOrder order, OpCase op) {
  op.name += order == StorageOrder::RowMajor ? ", row-major" : ", channels-last";
  op.order = order;
  return op;
}

OpCase flatten_case(const Shape& x) {
  return {"flatten " + to_string(x),
          {gaussian(x, 12)},
          [](const Tensors& in) { return flatten(in[0]); },
          [](const Arrays& in) { return reference::flatten(in[0]); }};
}

OpCase mean_case(const Shape& x) {
  return {"mean " + to_string(x),
          {gaussian(x, 36)},
          [](const Tensors& in) { return mean(in[0]); },
          [](const Arrays& in) {
            reference::Array y(Shape{});
            for (const double value : in[0].values) y.values[0] += value / static_cast<double>(in[0].values.size());
            return y;
          }};
}

}  // namespace

std::vector<OpCase> op_cases() {
  // A window is {size, stride, padding, dilation, ceil}.
  return {
      conv_case("conv 3x3", {3, 4, 6, 5}, 5, {{{3, 1, 1}, {3, 1, 1}}}),
      conv_case("conv 11x11 stride 4", {1, 2, 23, 14}, 2, {{{11, 4, 2}, {11, 4, 2}}}),
      conv_case("conv with a halo wider than a tile", {2, 2, 4, 5}, 3, {{{7, 1, 3}, {5, 1, 2}}}),
      conv_case("conv dilated and lopsided", {2, 3, 9, 8}, 2, {{{3, 2, 1, 2}, {2, 1, 0, 3}}}),
      conv_case("conv that skips rows", {2, 2, 9, 8}, 3, {{{1, 3, 0}, {2, 3, 0}}}),
      conv_case("conv whose edges see only padding", {1, 2, 2, 3}, 2, {{{1, 1, 3}, {2, 2, 4}}}),
      conv_case("conv in groups", {2, 6, 5, 4}, 9, {{{3, 1, 1}, {3, 2, 1}}}, 3),
      conv_case("conv depthwise", {2, 4, 5, 4}, 4, {{{3, 1, 1}, {3, 1, 0}}}, 4),
      {"linear",
       {gaussian({5, 7}, 9), gaussian({3, 7}, 10)},
       [](const Tensors& in) { return linear(in[0], in[1]); },
       [](const Arrays& in) { return reference::linear(in[0], in[1]); }},
      bias_case({5, 7}),
      bias_case({3, 5, 4, 3}),
      {"relu",
       {gaussian({3, 5, 4, 3}, 11)},
       [](const Tensors& in) { return relu(in[0]); },
       [](const Arrays& in) { return reference::relu(in[0]); }},
      pool_case("max_pool overlapping", true, {2, 5, 7, 8}, {{{3, 2}, {3, 2}}}),
      pool_case("max_pool padded, ceil", true, {2, 3, 6, 5}, {{{3, 2, 1, 1, true}, {2, 2, 1, 1, true}}}),
      pool_case("max_pool that skips rows", true, {2, 3, 9, 6}, {{{2, 3}, {2, 2}}}),
      pool_case("avg_pool overlapping", false, {2, 5, 7, 4}, {{{3, 1, 1}, {2, 1}}}),
      pool_case("avg_pool padded, ceil", false, {2, 3, 6, 8}, {{{3, 2, 1, 1, true}, {3, 2, 0, 1, true}}}),
      lrn_case({2, 9, 3, 2}, {5, 0.8, 0.75, 2}),
      lrn_case({2, 3, 2, 2}, {9, 2, 0.5, 1}),
      dropout_case({5, 11}),
      dropout_case({3, 5, 4, 3}),
      flatten_case({3, 5, 2, 3}),
      flatten_case({3, 2, 2, 3, 2}),
      in_order(StorageOrder::RowMajor, flatten_case({3, 5, 2, 3})),
      in_order(StorageOrder::ChannelsLast, flatten_case({3, 5, 4})),
      mean_case({3, 5, 2, 3}),
      mean_case({2, 3, 1, 2, 3, 2}),
      mean_case({}),
      dropout_case({2, 3, 2, 3, 2}),
      in_order(StorageOrder::RowMajor, dropout_case({3, 5, 4, 3})),
      in_order(StorageOrder::RowMajor, concat_case({2, 0, 3, 2}, 1, {3, 1, 4})),
      concat_case({2, 2, 3, 2, 0}, 4, {3, 2}),
      unary_case(
          "scale", [](Tensor x) { return scale(x, -0.3); }, [](double x) { return -0.3 * x; }),
      conv_case("conv with uneven padding", {2, 2, 6, 5}, 3, {{{3, 2, 0, 1, false, 1}, {4, 1, 2, 1, false, -1}}}),
      pool_case("max_pool with uneven padding", true, {2, 3, 5, 6}, {{{2, 2, 0, 1, false, 1}, {3, 2, 0, 1, false, 1}}}),
      pool_case("avg_pool that does not count padding", false, {2, 3, 6, 5}, {{{3, 2, 0, 1, false, 1}, {3, 1, 1}}},
                false),
      adaptive_case({3, 4, 5, 4}, 1, 1),
      adaptive_case({2, 3, 7, 2}, 3, 5),
      unary_case("sigmoid", sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }),
      unary_case(
          "tanh", [](Tensor x) { return tanh(x); }, [](double x) { return std::tanh(x); }),
      unary_case(
          "leaky_relu", [](Tensor x) { return leaky_relu(x, 0.2); }, [](double x) { return std::max(x, 0.2 * x); }),
      unary_case(
          "clip", [](Tensor x) { return clip(x, -0.25, 0.5); }, [](double x) { return std::clamp(x, -0.25, 0.5); }),
      unary_case(
          "a tensor added to itself", [](Tensor x) { return add(x, x); }, [](double x) { return 2 * x; }),
      {"add",
       {gaussian({3, 5, 2, 3}, 30), gaussian({3, 5, 2, 3}, 31)},
       [](const Tensors& in) { return add(in[0], in[1]); },
       [](const Arrays& in) { return reference::combine(in[0], in[1], std::plus<>()); }},
      {"affine",
       {gaussian({3, 3, 2, 3}, 32)},
       [](const Tensors& in) {
         return affine(in[0], {2}, {1, -3, 0.5});
       },
       [](const Arrays& in) {
         reference::Array shift({3});
         shift.values = {1, -3, 0.5};
         return reference::combine(in[0], shift, [](double x, double b) { return 2 * x + b; });
       }},
      multiply_case({3, 5, 2, 3}, {3, 5, 2, 3}),
      multiply_case({3, 5, 7, 6}, {3, 5, 1, 1}),
      multiply_case({4, 5}, {5}),
      batch_norm_case({5, 3, 4, 3}, false),
      batch_norm_case({6, 9}, false),
      batch_norm_case({3, 4, 2, 3}, true),
      concat_case({2, 0, 3, 2}, 1, {3, 1, 4}),
      concat_case({2, 3, 0, 2}, 2, {2, 5}),
      concat_case({3, 0}, 1, {6, 2}),
      {"pad",
       {gaussian({2, 3, 3, 4}, 33)},
       [](const Tensors& in) {
         return pad(in[0], {4, 0, 1, 2}, 0.5);
       },
       [](const Arrays& in) {
         return reference::pad(in[0], {4, 0, 1, 2}, 0.5);
       }},
      {"transpose",
       {gaussian({2, 3, 4, 5}, 34)},
       [](const Tensors& in) {
         return transpose(in[0], {2, 0, 1});
       },
       [](const Arrays& in) {
         return reference::transpose(in[0], {2, 0, 1});
       }},
      {"unflatten",
       {gaussian({3, 30}, 35)},
       [](const Tensors& in) {
         return unflatten(in[0], {5, 2, 3});
       },
       [](Arrays in) {
         in[0].shape = {3, 5, 2, 3};
         return in[0];
       }},
      loss_case(0),
      loss_case(100),
      soft_loss_case(),
      penalty_case("mse", {3, 2, 4, 3}, mse_loss, [](double x, double t) { return (x - t) * (x - t); }),
      penalty_case("l1", {5, 7}, l1_loss, [](double x, double t) { return std::abs(x - t); }),
      penalty_case("bce", {5, 7}, binary_cross_entropy_with_logits,
                   [](double x, double t) { return std::log1p(std::exp(x)) - t * x; }),
  };
}

}  // namespace soybean
