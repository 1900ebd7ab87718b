#include "ops/attention/attention.h"

#include <cmath>

#include "engine/core/error.h"
#include "ops/attention/attention_frontend.h"
#include "ops/attention/attention_tile.h"

namespace soybean::ops {

namespace {

MakeKernel attention_kernel(const AttentionSettings& settings, bool is_gradient) {
  return [=](const Tile& tile, Loops loops) {
    const AttentionTile shape(settings, tile, is_gradient);
    const auto plain = [&] {
      return through_float32(attention_by_blocks(shape, loops), tile, is_gradient ? 5 : 3, is_gradient ? 3 : 1);
    };
#ifdef SOYBEAN_WITH_CUDNN_FRONTEND
    if (loops.gpu() != nullptr) return fastest_attention(shape, tile, plain, *loops.gpu());
#endif
    return plain();
  };
}

/// `rest` are the inputs after q, k and v. Each of `products` takes two FLOPs for every score and element of a head.
Signature attention_signature(const AttentionSettings& settings, const char* rest, bool has_mask, const char* outputs,
                              double products) {
  Signature signature(fmt::format("q[n,t,(g,r,d)], k[n,s,(g,d)], v[n,s,(g,d)]{}{} -> {}", rest,
                                  has_mask ? ", mask[n,s]" : "", outputs));
  if (has_mask) signature.type("mask", ElementType::Int32);
  signature.extent("g", settings.kv_heads).extent("r", settings.heads / settings.kv_heads).whole("s");
  signature.role("t", IndexRole::Sequence).role("g", IndexRole::Head);
  return signature.type("lse", ElementType::Float32).product().flops(products * (settings.causal ? 1 : 2));
}

}  // namespace

Tensor attention(Tensor q, Tensor k, Tensor v, const AttentionSettings& settings, Tensor mask) {
  AttentionSettings own = settings;
  if (own.kv_heads == 0) own.kv_heads = own.heads;
  const Shape shape = q.shape();
  if (shape.size() != 3 || own.heads < 1 || own.kv_heads < 1 || own.heads % own.kv_heads != 0 ||
      shape[2] % own.heads != 0)
    throw InputError("attention: queries of shape {} cannot have {} heads, with {} for the keys", to_string(shape),
                     own.heads, own.kv_heads);
  if (!(own.dropout >= 0 && own.dropout <= 1))
    throw InputError("attention: its dropout must be from 0 to 1, not {}", own.dropout);
  if (!own.scale) own.scale = std::sqrt(static_cast<double>(own.heads) / static_cast<double>(shape[2]));
  const bool has_mask = static_cast<bool>(mask);
  const auto gradient = [=](const GradientArgs& args) {
    const auto [queries, keys, values] = args.inputs<3>();
    Tensors inputs = {queries, keys, values, args.output(0), args.dy(0), args.output(1)};
    if (has_mask) inputs.push_back(input_of(args.output(), 3));
    const Signature signature = attention_signature(own, ", o[n,t,(g,r,d)], do[n,t,(g,r,d)], lse[n,(g,r),t]", has_mask,
                                                    "dq[n,t,(g,r,d)], dk[n,s,(g,d)], dv[n,s,(g,d)]", 5);
    Tensors gradients = apply_loops("attention gradients", signature, inputs, attention_kernel(own, true));
    if (has_mask) gradients.emplace_back();
    return gradients;
  };
  Tensors inputs = {q, k, v};
  if (has_mask) inputs.push_back(mask);
  return apply_loops("attention", attention_signature(own, "", has_mask, "o[n,t,(g,r,d)], lse[n,(g,r),t]", 2), inputs,
                     attention_kernel(own, false), gradient)
      .front();
}

}  // namespace soybean::ops
