#include "ops/attention/attention_cudnn.h"
#include "ops/kernels/graph_frontend.h"

namespace soybean {

std::unique_ptr<CudnnGraph> attention_graph(const CudnnAttention& attention, const CudnnTarget& target) {
  namespace frontend = cudnn_frontend;
  const AttentionTile& tile = attention.tile;
  auto graph = std::make_unique<FrontendGraph>(ElementType::BFloat16, target);
  struct Layout {
    Shape dims;
    Shape strides;
  };
  const int64_t length = tile.queries.size();
  const auto tokens = [&](int64_t heads, int64_t positions, int64_t stride) {
    return Layout{{attention.samples, heads, positions, tile.width}, {positions * stride, tile.width, stride, 1}};
  };
  const auto like_q = [&](bool is_one) { return tokens(tile.heads(), length, tile.query_stride(is_one)); };
  const auto like_k = [&](bool is_one) { return tokens(tile.groups.size(), tile.keys, tile.key_stride(is_one)); };
  const auto rows = [&](int64_t heads, int64_t count, int64_t columns, int64_t stride) {
    return Layout{{attention.samples, heads, count, columns}, {heads * count * stride, count * stride, stride, 1}};
  };
  const Layout lse = rows(tile.heads(), length, 1, 1);
  const auto input = [&](const Layout& layout, ElementType type = ElementType::BFloat16) {
    return graph->input(layout.dims, layout.strides, type);
  };
  const auto output = [&](const FrontendGraph::Value& value, const Layout& layout,
                          ElementType type = ElementType::BFloat16) {
    graph->output(value, layout.dims, layout.strides, type);
  };
  const auto number = [&](double value) {
    return (*graph)->tensor(frontend::graph::Tensor_attributes(static_cast<float>(value)));
  };

  // These add the last inputs.
  const auto masked = [&](auto attributes) {
    attributes.set_attn_scale(static_cast<float>(tile.settings.scale.value()));
    attributes.set_diagonal_alignment(frontend::DiagonalAlignment_t::TOP_LEFT);
    if (attention.right_bound) attributes.set_diagonal_band_right_bound(*attention.right_bound);
    if (attention.left_bound) attributes.set_diagonal_band_left_bound(*attention.left_bound);
    if (attention.bias_rows > 0)
      attributes.set_bias(input(rows(1, attention.bias_rows, tile.keys, attention.row_stride())));
    return attributes;
  };
  const auto dropout_mask = [&] { return input(rows(tile.heads(), length, tile.keys, attention.row_stride())); };
  const double kept = 1 - tile.settings.dropout;

  const auto q = input(like_q(tile.qkv_is_one));
  const auto k = input(like_k(tile.qkv_is_one));
  const auto v = input(like_k(tile.qkv_is_one));
  if (tile.is_gradient) {
    const auto o = input(like_q(false));
    const auto dy = input(like_q(false));
    const auto sums = input(lse, ElementType::Float32);
    auto attributes = masked(frontend::graph::SDPA_backward_attributes());
    if (attention.dropout_elements() > 0) attributes.set_dropout(dropout_mask(), number(1 / kept), number(kept));
    attributes.set_deterministic_algorithm(target.settings.deterministic);
    const auto [dq, dk, dv] = (*graph)->sdpa_backward(q, k, v, o, dy, sums, attributes);
    output(dq, like_q(tile.gradients_are_one));
    output(dk, like_k(tile.gradients_are_one));
    output(dv, like_k(tile.gradients_are_one));
  } else {
    auto attributes = masked(frontend::graph::SDPA_attributes());
    if (attention.dropout_elements() > 0) attributes.set_dropout(dropout_mask(), number(1 / kept));
    const auto [o, sums] = (*graph)->sdpa(q, k, v, attributes.set_generate_stats(true));
    output(o, like_q(false));
    output(sums, lse, ElementType::Float32);
  }
  return graph;
}

}  // namespace soybean
