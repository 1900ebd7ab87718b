#include "ops/conv/conv_frontend.h"

#include <cudnn_frontend.h>

#include <mutex>

#include "engine/core/error.h"
#include "ops/conv/conv_pieces.h"

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace soybean {
namespace {

namespace fe = cudnn_frontend;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;
using Dims = std::vector<int64_t>;

/// Input i has the identifier i + 1.
constexpr int64_t kOutputId = kMaxOperands + 1;
/// An engine with an epilogue is compiled when it is built, which takes far longer.
constexpr size_t kMostEngines = 4;
constexpr size_t kMostFusedEngines = 2;

void check_frontend(fe::error_t status) {
  if (status.is_bad()) throw RunError("{}", status.get_message());
}

Dims channels_last(const Dims& dims) { return {dims[1] * dims[2] * dims[3], 1, dims[1] * dims[3], dims[1]}; }
fe::DataType_t frontend_type(ElementType type) {
  return type == ElementType::BFloat16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::FLOAT;
}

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

Node add_step(fe::graph::Graph& graph, const Node& value, Step step, const Node& operand) {
  using enum fe::PointwiseMode_t;
  fe::graph::Pointwise_attributes attributes;
  if (step.kind == Step::Kind::Clip || step.kind == Step::Kind::Mask) {
    attributes.set_mode(step.kind == Step::Kind::Clip ? RELU_FWD : RELU_BWD);
    if (!step.is_relu()) attributes.set_relu_lower_clip(step.least).set_relu_upper_clip(step.most);
  } else {
    attributes.set_mode(step.kind == Step::Kind::Multiply ? MUL : ADD);
  }
  return operand ? graph.pointwise(value, operand, attributes) : graph.pointwise(value, attributes);
}

}  // namespace

ConvGraph::ConvGraph(const ConvTile& conv, const Chain& chain) : type_(conv.type), is_fused_(!chain.empty()) {
  static std::once_flag opened;
  std::call_once(opened, [] { fe::cudnn_dlhandle = library_with("cudnn"); });
  graph_ = std::make_shared<fe::graph::Graph>();
  graph_->set_intermediate_data_type(fe::DataType_t::FLOAT).set_compute_data_type(fe::DataType_t::FLOAT);
  const auto input = [&](int i, const Dims& dims, ElementType type) {
    return graph_->tensor(fe::graph::Tensor_attributes()
                              .set_uid(i + 1)
                              .set_dim(dims)
                              .set_stride(channels_last(dims))
                              .set_data_type(frontend_type(type)));
  };
  const Dims x = {conv.batch, conv.groups * conv.inputs, conv.rows.inputs, conv.columns.inputs};
  const Dims f = {conv.groups * conv.outputs, conv.inputs, conv.rows.size, conv.columns.size};
  const Dims y = {conv.batch, conv.groups * conv.outputs, conv.rows.outputs, conv.columns.outputs};
  const Dims& result = conv.pass == ConvPass::Forward ? y : conv.pass == ConvPass::InputGradient ? x : f;
  const Node first = input(0, conv.pass == ConvPass::Forward ? x : y, type_);
  const Node second = input(1, conv.pass == ConvPass::FilterGradient ? x : f, type_);

  Node value = conv.pass == ConvPass::Forward
                   ? graph_->conv_fprop(first, second, window_of<fe::graph::Conv_fprop_attributes>(conv))
               : conv.pass == ConvPass::InputGradient
                   ? graph_->conv_dgrad(first, second, window_of<fe::graph::Conv_dgrad_attributes>(conv))
                   : graph_->conv_wgrad(first, second, window_of<fe::graph::Conv_wgrad_attributes>(conv));
  value->set_dim(result).set_stride(channels_last(result));
  for (int i = 0; i < chain.length; ++i) {
    const Step step = chain.steps[i];
    Node operand;
    if (step.has_operand())
      operand = step.kind == Step::Kind::Bias ? input(inputs_++, {1, result[1], 1, 1}, ElementType::Float32)
                                              : input(inputs_++, result, type_);
    value = add_step(*graph_, value, step, operand);
    value->set_dim(result).set_stride(channels_last(result));
  }
  value->set_output(true).set_uid(kOutputId).set_data_type(frontend_type(type_));
  check_frontend(graph_->validate());
}

Kernels ConvGraph::kernels(CudaContext& context) {
  // Told these, it has no need of CUDA's runtime, which it would open a second copy of. A worker's recordings go before
  // its kernels do, so no graph has to keep a plan alive.
  graph_->set_cuda_graph_retention(fe::CudaGraphRetention_t::NONE);
  graph_->set_sm_version(context.compute_capability());
  check_frontend(graph_->build_operation_graph(context.cudnn()));
  check_frontend(graph_->create_execution_plans({fe::HeurMode_t::A}));

  using enum fe::NumericalNote_t;
  std::vector<fe::NumericalNote_t> barred = {DOWN_CONVERT_INPUTS, REDUCED_PRECISION_REDUCTION};
  if (context.settings().deterministic) barred.push_back(NONDETERMINISTIC);
  if (type_ == ElementType::Float32 && context.settings().precision == Precision::Fp32) barred.push_back(TENSOR_CORE);
  graph_->deselect_numeric_notes(barred).deselect_workspace_greater_than(context.workspace_limit());

  Kernels kernels;
  for (int64_t plan = 0;
       plan < graph_->get_execution_plan_count() && kernels.size() < (is_fused_ ? kMostFusedEngines : kMostEngines);
       ++plan) {
    if (graph_->build_plan_at_index(plan).is_bad()) continue;
    int64_t workspace = 0;
    check_frontend(graph_->get_workspace_size_plan_at_index(plan, workspace));
    const auto body = [graph = graph_, inputs = inputs_, plan, &context,
                       operands = std::unordered_map<int64_t, void*>()](const KernelArgs& args) mutable {
      SOYBEAN_ASSERT(args.stream == &context.stream());
      for (int i = 0; i < inputs; ++i) operands[i + 1] = const_cast<float*>(args.inputs[i]);
      operands[kOutputId] = args.outputs[0];
      check_frontend(graph->execute_plan_at_index(context.cudnn(), operands, args.workspace, plan));
    };
    kernels.push_back(make_kernel(body, workspace));
  }
  if (kernels.empty()) throw RunError("cuDNN has no engine for it");
  return kernels;
}

}  // namespace soybean
