#include "ops/attention/attention_frontend.h"

#include "engine/device/cuda/cuda_context.h"
#include "ops/kernels/graph_frontend.h"

namespace soybean {

namespace {

/// cuDNN lines a causal mask up with the first key or with the last.
bool starts_the_sequence(const AttentionTile& tile) { return tile.queries.begin == 0; }

FrontendGraph attention_graph(const AttentionTile& tile, int compute_capability) {
  namespace frontend = cudnn_frontend;
  FrontendGraph graph(ElementType::BFloat16);
  graph->set_sm_version(compute_capability);
  struct Dense {
    Shape dims;
    Shape strides;
  };
  const auto tokens = [&](int64_t heads, int64_t length) {
    return Dense{{tile.samples.size(), heads, length, tile.width},
                 {length * heads * tile.width, tile.width, heads * tile.width, 1}};
  };
  const int64_t length = tile.queries.size();
  const Dense queries = tokens(tile.heads(), length);
  const Dense keys = tokens(tile.groups.size(), tile.keys);
  const Dense sums{{tile.samples.size(), tile.heads(), length, 1}, {tile.heads() * length, length, 1, 1}};
  const auto input = [&](const Dense& dense, ElementType type = ElementType::BFloat16) {
    return graph.input(dense.dims, dense.strides, type);
  };
  const auto output = [&](const FrontendGraph::Value& value, const Dense& dense,
                          ElementType type = ElementType::BFloat16) {
    graph.output(value, dense.dims, dense.strides, type);
  };
  const auto settled = [&](auto attributes) {
    attributes.set_attn_scale(static_cast<float>(tile.settings.scale.value()));
    if (tile.settings.causal) {
      attributes.set_diagonal_alignment(starts_the_sequence(tile) ? frontend::DiagonalAlignment_t::TOP_LEFT
                                                                  : frontend::DiagonalAlignment_t::BOTTOM_RIGHT);
      attributes.set_diagonal_band_right_bound(0);
    }
    return attributes;
  };
  const auto q = input(queries);
  const auto k = input(keys);
  const auto v = input(keys);
  if (tile.is_gradient) {
    const auto o = input(queries);
    const auto dy = input(queries);
    const auto lse = input(sums, ElementType::Float32);
    const auto gradients =
        graph->sdpa_backward(q, k, v, o, dy, lse, settled(frontend::graph::SDPA_backward_attributes()));
    for (size_t i = 0; i < gradients.size(); ++i) output(gradients[i], i == 0 ? queries : keys);
  } else {
    const auto results = graph->sdpa(q, k, v, settled(frontend::graph::SDPA_attributes()).set_generate_stats(true));
    output(results[0], queries);
    output(results[1], sums, ElementType::Float32);
  }
  graph.validate();
  return graph;
}

}  // namespace

bool suits_cudnn(const AttentionTile& tile, ElementType type, int compute_capability) {
  const bool lines_up = !tile.settings.causal || starts_the_sequence(tile) || tile.queries.end == tile.keys;
  return type == ElementType::BFloat16 && compute_capability >= 80 && tile.width % 8 == 0 && tile.width <= 128 &&
         !tile.has_mask && tile.settings.dropout == 0 && lines_up;
}

void check_attention_graph(const AttentionTile& tile, int compute_capability) {
  attention_graph(tile, compute_capability);
}

std::unique_ptr<Kernel> fastest_attention(const AttentionTile& shape, const Tile& tile,
                                          FunctionRef<std::unique_ptr<Kernel>()> plain, CudaContext& context) {
  // cuDNN's backward pass adds with atomics.
  if (!suits_cudnn(shape, tile.type, context.compute_capability()) ||
      (shape.is_gradient && context.settings().deterministic))
    return plain();
  ProductTile trial{
      fmt::format("{}attention{} of {} over {}, in heads of {} at a scale of {}",
                  shape.settings.causal ? "causal " : "", shape.is_gradient ? "'s gradients" : "",
                  to_string(tile.inputs[0]), to_string(tile.inputs[1]), shape.width, shape.settings.scale.value()),
      tile.type,
      {tile.inputs[0].volume(), tile.inputs[1].volume()},
      {1, tile.outputs[0].volume()},
      {}};
  // lse is the last of the inputs or of the outputs.
  for (size_t i = 2; i < tile.inputs.size(); ++i)
    trial.more_inputs.push_back({tile.inputs[i].volume(), i == 5 ? ElementType::Float32 : tile.type});
  for (size_t i = 1; i < tile.outputs.size(); ++i)
    trial.more_outputs.push_back({tile.outputs[i].volume(), shape.is_gradient ? tile.type : ElementType::Float32});
  const FastPath path{"cuDNN's attention",
                      [&] { return attention_graph(shape, context.compute_capability()).kernels(context, 1); }};
  return choose_proven(trial, plain, {path}, context);
}

}  // namespace soybean
