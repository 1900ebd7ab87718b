#include "ops/norm/norm.h"

#include "engine/core/error.h"
#include "ops/bias/bias.h"
#include "ops/kernels/indexed.h"
#include "ops/kernels/loops.h"
#include "ops/norm/norm_kernels.h"
#include "ops/view/view.h"

namespace soybean::ops {

namespace {

/// The moments of each row are an op of their own, so that a row that is split leaves partial sums of them.
struct RowNorm {
  std::string name;
  Normalising settings;
  Indexed x;
  Indexed moments{"moments", joined(plain_indices(x.dims.size() - 1), {"moment"}), StorageOrder::RowMajor,
                  ElementType::Float64};
  Indexed weight{"weight", {"features"}, StorageOrder::RowMajor, ElementType::Float32};

  /// `first`, and then `last` if the norm has a weight.
  template <typename T>
  std::vector<T> with_weight(std::vector<T> first, const T& last) const {
    if (settings.has_weight) first.push_back(last);
    return first;
  }

  std::vector<Indexed> parameters() const {
    std::vector<Indexed> all = with_weight<Indexed>({}, weight);
    if (settings.has_bias) all.push_back(weight.named("bias"));
    return all;
  }

  Tensors gradient(const GradientArgs& args) const {
    const Indexed dy = x.named("dy");
    const Indexed normal = x.named("normal");
    const Tensors both = {args.dy(), args.output(settings.has_weight ? 1 : 0)};
    const Tensor gain = settings.has_weight ? input_of(args.output(), 2) : Tensor();
    Tensors gradients(2 + parameters().size());
    if (settings.has_weight && (args.wants(2) || args.wants(gradients.size() - 1))) {
      const auto kernel = [body = NormParameterSums{settings.has_bias}](const Tile& tile, Loops loops) {
        return loops.column_sums(body, grid_of(tile.inputs[0]), 1, tile.type);
      };
      std::ranges::copy(apply_loops(name + " dw", signature_of({dy, normal}, parameters()).flops(3), both, kernel),
                        gradients.begin() + 2);
    }
    if (!args.wants(0)) return gradients;
    const Indexed sums = moments.named("sums");
    const Tensor row_sums =
        apply_loops(name + " sums", signature_of(with_weight({dy, normal}, weight), {sums}).flops(2),
                    with_weight(both, gain), by_rows(NormGradientSums{{}, settings}))
            .front();
    Signature signature = signature_of(with_weight({dy, normal, moments, sums}, weight), {x.named("dx")});
    gradients[0] = row_sums.graph()
                       .apply(norm_gradient_op(name + " dx", signature.in_place("dx", "dy").flops(3), settings),
                              with_weight({both[0], both[1], input_of(args.output(), 1), row_sums}, gain))
                       .front();
    return gradients;
  }
};

Tensor normalise_rows(const std::string& name, Tensor x, Tensor weight, Tensor bias, double eps, bool centres) {
  if (bias && !weight) return add_last_bias(normalise_rows(name, x, {}, {}, eps, centres), bias);
  const Indexed rows{"x", ending_in("features", x)};
  const RowNorm norm{name,
                     {1 / static_cast<double>(x.shape().back()), static_cast<float>(eps), centres,
                      static_cast<bool>(weight), static_cast<bool>(bias)},
                     rows};
  const Graph::Joining joining(x.graph(), x.graph().add_group(name));
  const Signature sums = signature_of({rows}, {norm.moments}).extent("moment", 2).whole("moment");
  Tensors inputs = norm.with_weight({x, apply_loops("moments", sums, {x}, by_rows(RowMoments())).front()}, weight);
  if (bias) inputs.push_back(bias);
  std::vector<Indexed> operands = {rows, norm.moments};
  std::ranges::copy(norm.parameters(), std::back_inserter(operands));
  const Signature signature =
      signature_of(operands, norm.with_weight({rows.named("y")}, rows.named("normal"))).flops(2);
  const auto gradient = [norm](const GradientArgs& args) { return norm.gradient(args); };
  return x.graph().apply(normalising_op(name, signature, norm.settings, eps, gradient), inputs).front();
}

}  // namespace

Tensor layer_norm(Tensor x, Tensor weight, Tensor bias, double eps) {
  return normalise_rows("layer_norm", x, weight, bias, eps, true);
}

Tensor rms_norm(Tensor x, Tensor weight, double eps) { return normalise_rows("rms_norm", x, weight, {}, eps, false); }

Tensor group_norm(Tensor x, int64_t groups, Tensor weight, Tensor bias, double eps) {
  const Shape shape = x.shape();
  if (groups < 1 || require_channels("group_norm", x) % groups != 0)
    throw InputError("group_norm: its {} groups do not divide the channels of {}", groups, to_string(shape));
  const Tensor rows = reshape(x, {shape[0], groups, volume(shape) / shape[0] / groups});
  Tensor y = reshape(normalise_rows("group_norm", rows, {}, {}, eps, true), shape);
  if (weight) y = multiply_channels(y, weight);
  return bias ? add_bias(y, bias) : y;
}

}  // namespace soybean::ops
