#include "tests/ops/reference.h"

#include <cmath>
#include <limits>

#include "engine/core/random.h"

namespace soybean::reference {
namespace {

/// (n, c, h, w) of a row-major element, with zeros for the dimensions that the shape lacks.
std::array<int64_t, 4> coordinates(const Shape& shape, int64_t i) {
  std::array<int64_t, 4> at{};
  for (size_t dim = shape.size(); dim-- > 0; i /= shape[dim]) at[dim] = i % shape[dim];
  return at;
}

template <typename Visit>
void for_each_place(const Shape& shape, Visit visit) {
  for (int64_t n = 0; n < shape[0]; ++n) {
    for (int64_t c = 0; c < shape[1]; ++c) {
      for (int64_t h = 0; h < shape[2]; ++h) {
        for (int64_t w = 0; w < shape[3]; ++w) visit(n, c, h, w);
      }
    }
  }
}

int64_t count_windows(const Window& window, int64_t inputs) {
  const int64_t padded = inputs + 2 * window.padding + window.overhang;
  const int64_t span = (window.size - 1) * window.dilation + 1;
  int64_t count = 0;
  while (count * window.stride + span <= padded) ++count;
  const bool leftover = (count - 1) * window.stride + span < padded && count * window.stride < inputs + window.padding;
  return count + (window.ceil && leftover ? 1 : 0);
}

Shape windowed(const Shape& x, int64_t channels, const Windows& windows) {
  return {x[0], channels, count_windows(windows[0], x[2]), count_windows(windows[1], x[3])};
}

/// Calls `visit(x's offset, f's, y's)` for each product of a convolution.
template <typename Visit>
void for_each_product(const Shape& x, const Shape& f, const Windows& windows, int64_t groups, Visit visit) {
  int64_t y_at = 0;
  for_each_place(windowed(x, f[0], windows), [&](int64_t n, int64_t k, int64_t p, int64_t q) {
    int64_t f_at = k * f[1] * f[2] * f[3];
    for_each_place({1, f[1], f[2], f[3]}, [&](int64_t, int64_t c, int64_t r, int64_t s) {
      const int64_t h = p * windows[0].stride - windows[0].padding + r * windows[0].dilation;
      const int64_t w = q * windows[1].stride - windows[1].padding + s * windows[1].dilation;
      const int64_t channel = k / (f[0] / groups) * f[1] + c;
      if (h >= 0 && h < x[2] && w >= 0 && w < x[3]) visit(((n * x[1] + channel) * x[2] + h) * x[3] + w, f_at, y_at);
      ++f_at;
    });
    ++y_at;
  });
}

}  // namespace

Array conv(const Array& x, const Array& f, const Windows& windows, int64_t groups) {
  Array y(windowed(x.shape, f.shape[0], windows));
  for_each_product(x.shape, f.shape, windows, groups,
                   [&](int64_t i, int64_t j, int64_t k) { y.values[k] += x.values[i] * f.values[j]; });
  return y;
}

std::vector<Array> conv_gradients(const Array& x, const Array& f, const Array& dy, const Windows& windows,
                                  int64_t groups) {
  std::vector<Array> gradients = {Array(x.shape), Array(f.shape)};
  for_each_product(x.shape, f.shape, windows, groups, [&](int64_t i, int64_t j, int64_t k) {
    gradients[0].values[i] += dy.values[k] * f.values[j];
    gradients[1].values[j] += dy.values[k] * x.values[i];
  });
  return gradients;
}

Array linear(const Array& x, const Array& w) {
  Array y({x.shape[0], w.shape[0]});
  for_each_place({1, x.shape[0], w.shape[0], x.shape[1]}, [&](int64_t, int64_t n, int64_t k, int64_t c) {
    y.values[n * w.shape[0] + k] += x.values[n * x.shape[1] + c] * w.values[k * x.shape[1] + c];
  });
  return y;
}

Array add_bias(Array x, const Array& b) {
  const int64_t area = volume(x.shape) / (x.shape[0] * x.shape[1]);
  for (int64_t i = 0; i < std::ssize(x.values); ++i) x.values[i] += b.values[i / area % x.shape[1]];
  return x;
}

Array relu(Array x) {
  for (double& value : x.values) value = std::max(value, 0.0);
  return x;
}

Array pool(const Array& x, const Windows& windows, bool max, bool count_padding) {
  Array y(windowed(x.shape, x.shape[1], windows));
  for_each_place(y.shape, [&](int64_t n, int64_t c, int64_t p, int64_t q) {
    double most = -std::numeric_limits<double>::infinity();
    double sum = 0;
    double count = 0;
    for_each_place({1, 1, windows[0].size, windows[1].size}, [&](int64_t, int64_t, int64_t r, int64_t s) {
      const int64_t h = p * windows[0].stride - windows[0].padding + r;
      const int64_t w = q * windows[1].stride - windows[1].padding + s;
      if (count_padding && h < x.shape[2] + windows[0].padding_after() && w < x.shape[3] + windows[1].padding_after())
        ++count;
      if (h < 0 || h >= x.shape[2] || w < 0 || w >= x.shape[3]) return;
      if (!count_padding) ++count;
      most = std::max(most, x.at(n, c, h, w));
      sum += x.at(n, c, h, w);
    });
    y.at(n, c, p, q) = max ? most : sum / count;
  });
  return y;
}

Array local_response_norm(const Array& x, const LrnSettings& settings) {
  Array y(x.shape);
  for_each_place(x.shape, [&](int64_t n, int64_t c, int64_t h, int64_t w) {
    double squares = 0;
    for (int64_t d = 0; d < x.shape[1]; ++d) {
      if (std::abs(d - c) <= settings.size / 2) squares += x.at(n, d, h, w) * x.at(n, d, h, w);
    }
    const double base = settings.k + settings.alpha / static_cast<double>(settings.size) * squares;
    y.at(n, c, h, w) = x.at(n, c, h, w) / std::pow(base, settings.beta);
  });
  return y;
}

Array dropout(Array x, double p, std::string_view key, const StepState& state) {
  const Random random = Random(state.seed).fork(key).fork(state.step);
  for (size_t i = 0; i < x.values.size(); ++i) x.values[i] *= random.uniform(i) < p ? 0 : 1 / (1 - p);
  return x;
}

Array adaptive_avg_pool(const Array& x, int64_t height, int64_t width) {
  Array y({x.shape[0], x.shape[1], height, width});
  const auto bin = [](int64_t p, int64_t inputs, int64_t outputs) {
    const double step = static_cast<double>(inputs) / static_cast<double>(outputs);
    return Range{std::llround(std::floor(static_cast<double>(p) * step + 1e-9)),
                 std::llround(std::ceil(static_cast<double>(p + 1) * step - 1e-9))};
  };
  for (int64_t i = 0; i < std::ssize(y.values); ++i) {
    const auto [n, c, p, q] = coordinates(y.shape, i);
    const Range rows = bin(p, x.shape[2], height);
    const Range columns = bin(q, x.shape[3], width);
    for (int64_t h = rows.begin; h < rows.end; ++h) {
      for (int64_t w = columns.begin; w < columns.end; ++w)
        y.values[i] += x.at(n, c, h, w) / static_cast<double>(rows.size() * columns.size());
    }
  }
  return y;
}

Array map(Array x, const std::function<double(double)>& function) {
  for (double& value : x.values) value = function(value);
  return x;
}

Array combine(Array a, Array b, const std::function<double(double, double)>& function) {
  if (b.shape.size() == 1) b.shape.insert(b.shape.begin(), 1);
  b.shape.resize(4, 1);
  for (int64_t i = 0; i < std::ssize(a.values); ++i) {
    const auto [n, c, h, w] = coordinates(a.shape, i);
    a.values[i] = function(a.values[i], b.at(n % b.shape[0], c, h % b.shape[2], w % b.shape[3]));
  }
  return a;
}

Array batch_norm(const std::vector<Array>& inputs, double eps) {
  const auto channel_means = [](const Array& x) {
    Array means({x.shape[1]});
    for (int64_t i = 0; i < std::ssize(x.values); ++i) {
      means.values[coordinates(x.shape, i)[1]] +=
          x.values[i] * static_cast<double>(x.shape[1]) / static_cast<double>(x.values.size());
    }
    return means;
  };
  const Array centred = combine(inputs[0], inputs.size() > 3 ? inputs[3] : channel_means(inputs[0]), std::minus<>());
  const Array variance = inputs.size() > 3 ? inputs[4] : channel_means(combine(centred, centred, std::multiplies<>()));
  const Array normal =
      combine(centred, variance, [&](double value, double square) { return value / std::sqrt(square + eps); });
  return add_bias(combine(normal, inputs[1], std::multiplies<>()), inputs[2]);
}

Array concat(const std::vector<Array>& parts, int dim) {
  Array y({0});
  y.shape = parts[0].shape;
  y.shape[dim] = 0;
  for (const Array& part : parts) y.shape[dim] += part.shape[dim];
  const int64_t rows = volume({y.shape.begin(), y.shape.begin() + dim});
  for (int64_t row = 0; row < rows; ++row) {
    for (const Array& part : parts) {
      const int64_t length = std::ssize(part.values) / rows;
      y.values.insert(y.values.end(), part.values.begin() + row * length, part.values.begin() + (row + 1) * length);
    }
  }
  return y;
}

Array pad(const Array& x, const std::array<int64_t, 4>& sides, double value) {
  Array y({x.shape[0], x.shape[1], sides[0] + x.shape[2] + sides[2], sides[1] + x.shape[3] + sides[3]});
  y.values.assign(y.values.size(), value);
  for (int64_t i = 0; i < std::ssize(x.values); ++i) {
    const auto [n, c, h, w] = coordinates(x.shape, i);
    y.at(n, c, h + sides[0], w + sides[1]) = x.values[i];
  }
  return y;
}

Array transpose(const Array& x, const std::array<int, 3>& order) {
  Array y({x.shape[0], x.shape[1 + order[0]], x.shape[1 + order[1]], x.shape[1 + order[2]]});
  for (int64_t i = 0; i < std::ssize(x.values); ++i) {
    const std::array<int64_t, 4> at = coordinates(x.shape, i);
    y.at(at[0], at[1 + order[0]], at[1 + order[1]], at[1 + order[2]]) = x.values[i];
  }
  return y;
}

Array flatten(Array x) {
  x.shape = {x.shape[0], volume(x.shape) / x.shape[0]};
  return x;
}

Array softmax_cross_entropy(const Array& x, const Array& labels) {
  Array loss(Shape{});
  for (int64_t n = 0; n < x.shape[0]; ++n) {
    const double* row = &x.values[n * x.shape[1]];
    double sum = 0;
    for (int64_t k = 0; k < x.shape[1]; ++k) sum += std::exp(row[k]);
    loss.values[0] += (std::log(sum) - row[static_cast<int64_t>(labels.values[n])]) / static_cast<double>(x.shape[0]);
  }
  return loss;
}

}  // namespace soybean::reference
