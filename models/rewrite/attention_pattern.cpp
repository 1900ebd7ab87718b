#include <numeric>

#include "models/rewrite/patterns.h"
#include "models/rewrite/probe.h"
#include "models/rewrite/views.h"
#include "ops/kernels/form.h"
#include "ops/ops.h"

namespace soybean {

namespace {

/// A score that is lowered by so much has no weight left in float32.
constexpr double kHidingScore = -1e4;

/// x before any multiplications by a number, which go into `scale`.
Tensor unscaled(Tensor x, double& scale) {
  const Tensors sources = formula_sources(x);
  for (const Tensor& source : sources) {
    const std::optional<Probe> found = probe(x, source, {1, -3, 0, 1e4});
    if (!found || found->dim >= 0) continue;
    const double factor = found->values[0];
    if (!(factor > 0) || !are_close(found->values, {factor, -3 * factor, 0, 1e4 * factor})) continue;
    scale *= factor;
    return source;
  }
  return x;
}

/// Whether `mask` has `is_seen` on and below the diagonal of the last two dimensions of `scores`, and `is_hidden`
/// above.
template <typename Seen, typename Hidden>
bool is_triangle(const HostTensor* mask, const Shape& scores, Seen is_seen, Hidden is_hidden) {
  const int64_t keys = scores.back();
  const int64_t queries = scores[scores.size() - 2];
  if (mask == nullptr || mask->shape.size() < 2 || mask->shape.back() != keys ||
      mask->shape[mask->shape.size() - 2] != queries)
    return false;
  for (int64_t i = 0; i < std::ssize(mask->values); ++i) {
    if (!(i % keys <= i / keys % queries ? is_seen(mask->values[i]) : is_hidden(mask->values[i]))) return false;
  }
  return true;
}

/// The scores before a mask that attention can stand for.
Tensor unmasked(Tensor scores, const FixedValues& fixed, bool& causal) {
  const Form::Kind kind = form_of(scores).kind;
  const auto is_zero = [](float value) { return value == 0; };
  const auto hides = [](double value) { return value <= kHidingScore; };
  for (size_t i = 0; i < 2 && kind == Form::Kind::Add; ++i) {
    causal = is_triangle(fixed(input_of(scores, i)), scores.shape(), is_zero, hides);
    if (causal || uniform_value(input_of(scores, i)) == 0.0) return input_of(scores, 1 - i);
  }
  for (size_t i = 1; i <= 2 && kind == Form::Kind::Where; ++i) {
    const auto picks_scores = [&](float condition) { return (condition != 0) == (i == 1); };
    causal = hides(uniform_value(input_of(scores, 3 - i)).value_or(0)) &&
             is_triangle(fixed(input_of(scores)), scores.shape(), picks_scores, std::not_fn(picks_scores));
    if (causal) return input_of(scores, i);
  }
  return scores;
}

/// [..., heads, t, d], or with `transposed` [..., heads, d, t], as [n, t, (heads, d)].
Tensor as_tokens(Tensor x, int64_t heads, bool transposed) {
  const Shape shape = x.shape();
  const int64_t rows = shape[shape.size() - 2];
  const int64_t samples = volume(shape) / (heads * rows * shape.back());
  x = folded_permute(folded_reshape(x, {samples, heads, rows, shape.back()}),
                     transposed ? std::vector{0, 3, 1, 2} : std::vector{0, 2, 1, 3});
  return folded_reshape(x, {samples, x.shape()[1], heads * x.shape()[3]});
}

}  // namespace

std::optional<Match> match_attention(Tensor root, const FixedValues& fixed) {
  if (form_of(root).kind != Form::Kind::MatMul) return std::nullopt;
  const Shape shape = root.shape();
  ops::AttentionSettings settings{shape.size() > 3 ? shape[shape.size() - 3] : 1};
  Tensor weights = input_of(root);
  // With more dimensions, a sample would be several of the op's, whose masks count by samples.
  if (const Form form = form_of(weights); form.kind == Form::Kind::Dropout && shape.size() <= 4) {
    settings.dropout = form.number;
    settings.key = form.key;
    weights = input_of(weights);
  }
  if (form_of(weights).kind != Form::Kind::Softmax) return std::nullopt;
  double scale = 1;
  // The op keeps its scores in float32, so it stands for any cast to that too.
  const Tensor masked = before_casts(input_of(weights));
  const Tensor scores = before_casts(unscaled(before_casts(unmasked(masked, fixed, settings.causal)), scale));
  if (form_of(scores).kind != Form::Kind::MatMul || scores.shape() != weights.shape() ||
      input_of(scores).shape() != shape)
    return std::nullopt;
  const Tensors leaves = {unscaled(input_of(scores), scale), unscaled(input_of(scores, 1), scale), input_of(root, 1)};
  settings.scale = scale;
  const auto build = [=](const Tensors& in) {
    const Tensor q = as_tokens(in[0], settings.heads, false);
    const Tensor k = as_tokens(in[1], settings.heads, true);
    const Tensor seen = ops::attention(q, k, as_tokens(in[2], settings.heads, false), settings);
    return folded_reshape(
        folded_permute(folded_reshape(seen, {q.shape()[0], q.shape()[1], settings.heads, shape.back()}), {0, 2, 1, 3}),
        shape);
  };
  return Match{leaves, build};
}

}  // namespace soybean
