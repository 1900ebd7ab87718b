#include "ops/conv/conv_frontend.h"

#include "ops/conv/conv_pieces.h"
#include "ops/kernels/graph_frontend.h"

namespace soybean {
namespace {

namespace fe = cudnn_frontend;

Shape channels_last(const Shape& dims) { return {dims[1] * dims[2] * dims[3], 1, dims[1] * dims[3], dims[1]}; }
template <typename Attributes>
Attributes window_of(const ConvTile& conv) {
  const Sliding& h = conv.rows;
  const Sliding& w = conv.columns;
  Attributes attributes;
  attributes.set_stride({h.stride, w.stride}).set_dilation({h.dilation, w.dilation});
  // More engines take even padding, so that is used wherever it gives the same windows.
  const auto after = [](const Sliding& axis) {
    return EvenPadding(axis).extent == axis.inputs ? axis.lead : axis.trail();
  };
  attributes.set_pre_padding({h.lead, w.lead}).set_post_padding({after(h), after(w)});
  return attributes;
}

FrontendGraph::Value add_step(const FrontendGraph& graph, const FrontendGraph::Value& value, ChainStep step,
                              const FrontendGraph::Value& operand) {
  using enum fe::PointwiseMode_t;
  fe::graph::Pointwise_attributes attributes;
  if (step.kind == ChainStep::Kind::Clip || step.kind == ChainStep::Kind::Mask) {
    attributes.set_mode(step.kind == ChainStep::Kind::Clip ? RELU_FWD : RELU_BWD);
    if (!step.is_relu()) attributes.set_relu_lower_clip(step.least).set_relu_upper_clip(step.most);
  } else {
    attributes.set_mode(step.kind == ChainStep::Kind::Multiply ? MUL : ADD);
  }
  return operand ? graph->pointwise(value, operand, attributes) : graph->pointwise(value, attributes);
}

}  // namespace

std::unique_ptr<CudnnGraph> conv_graph(const ConvTile& conv, const Chain& chain, const CudnnTarget& target) {
  auto made = std::make_unique<FrontendGraph>(conv.type, target);
  FrontendGraph& graph = *made;
  const auto input = [&](const Shape& dims, ElementType type) { return graph.input(dims, channels_last(dims), type); };
  const Shape x = {conv.batch, conv.groups * conv.inputs, conv.rows.inputs, conv.columns.inputs};
  const Shape f = {conv.groups * conv.outputs, conv.inputs, conv.rows.size, conv.columns.size};
  const Shape y = {conv.batch, conv.groups * conv.outputs, conv.rows.outputs, conv.columns.outputs};
  const Shape& result = conv.pass == ConvPass::Forward ? y : conv.pass == ConvPass::InputGradient ? x : f;
  const FrontendGraph::Value first = input(conv.pass == ConvPass::Forward ? x : y, conv.type);
  const FrontendGraph::Value second = input(conv.pass == ConvPass::FilterGradient ? x : f, conv.type);

  FrontendGraph::Value value =
      conv.pass == ConvPass::Forward
          ? graph->conv_fprop(first, second, window_of<fe::graph::Conv_fprop_attributes>(conv))
      : conv.pass == ConvPass::InputGradient
          ? graph->conv_dgrad(first, second, window_of<fe::graph::Conv_dgrad_attributes>(conv))
          : graph->conv_wgrad(first, second, window_of<fe::graph::Conv_wgrad_attributes>(conv));
  value->set_dim(result).set_stride(channels_last(result));
  for (int i = 0; i < chain.length; ++i) {
    const ChainStep step = chain.steps[i];
    FrontendGraph::Value operand;
    if (step.has_operand())
      operand = step.kind == ChainStep::Kind::Bias ? input({1, result[1], 1, 1}, ElementType::Float32)
                                                   : input(result, conv.type);
    value = add_step(graph, value, step, operand);
    value->set_dim(result).set_stride(channels_last(result));
  }
  graph.output(value, result, channels_last(result), conv.type);
  return made;
}

}  // namespace soybean
