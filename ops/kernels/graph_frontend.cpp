#include "ops/kernels/graph_frontend.h"

#include <mutex>
#include <unordered_map>

#include "engine/core/error.h"
#include "engine/device/cuda/cuda_context.h"
#include "engine/device/cuda/libraries.h"

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace soybean {
namespace {

namespace fe = cudnn_frontend;

/// Input i has the identifier i + 1.
constexpr int64_t kFirstOutputId = kMaxOperands + 1;

void check_frontend(fe::error_t status) {
  if (status.is_bad()) throw RunError("{}", status.get_message());
}

fe::DataType_t frontend_type(ElementType type) {
  return type == ElementType::BFloat16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::FLOAT;
}

}  // namespace

FrontendGraph::FrontendGraph(ElementType type, const CudnnTarget& target) : type_(type), target_(target) {
  static std::once_flag opened;
  std::call_once(opened, [] { fe::cudnn_dlhandle = library_with("cudnn"); });
  graph_ = std::make_shared<fe::graph::Graph>();
  graph_->set_io_data_type(frontend_type(type))
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  // Told these, cudnn-frontend can do without a second copy of CUDA's runtime, though it opens one if it finds one. A
  // worker's recordings go before its kernels do, so no graph has to keep a plan alive.
  graph_->set_cuda_graph_retention(fe::CudaGraphRetention_t::NONE);
  graph_->set_sm_version(target.compute_capability);
}

FrontendGraph::Value FrontendGraph::input(const Shape& dims, const Shape& strides, ElementType type) {
  return graph_->tensor(
      fe::graph::Tensor_attributes().set_uid(++inputs_).set_dim(dims).set_stride(strides).set_data_type(
          frontend_type(type)));
}

void FrontendGraph::output(const Value& value, const Shape& dims, const Shape& strides, ElementType type) {
  value->set_output(true)
      .set_uid(kFirstOutputId + outputs_++)
      .set_dim(dims)
      .set_stride(strides)
      .set_data_type(frontend_type(type));
}

void FrontendGraph::find_engines(cudnnHandle_t handle) {
  check_frontend(graph_->validate());
  check_frontend(graph_->build_operation_graph(handle));
  check_frontend(graph_->create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}));

  using enum fe::NumericalNote_t;
  std::vector<fe::NumericalNote_t> barred = {DOWN_CONVERT_INPUTS, REDUCED_PRECISION_REDUCTION};
  if (target_.settings.deterministic) barred.push_back(NONDETERMINISTIC);
  if (type_ == ElementType::Float32 && target_.settings.precision == Precision::Fp32) barred.push_back(TENSOR_CORE);
  graph_->deselect_numeric_notes(barred).deselect_workspace_greater_than(target_.workspace_limit);
}

void FrontendGraph::compile_without_gpu(const std::string& properties) {
  const auto device = std::make_shared<fe::DeviceProperties>();
  check_frontend(device->deserialize({properties.begin(), properties.end()}));
  graph_->set_device_properties(device);
  find_engines(nullptr);
  std::string problem;
  for (int64_t plan = 0; plan < graph_->get_execution_plan_count(); ++plan) {
    fe::error_t status = graph_->build_plan_at_index(plan);
    problem = status.get_message();
    // That is the driver's call that loads the compiled code.
    if (status.is_good() || problem.find("cuLibraryLoadData") != std::string::npos) return;
  }
  throw RunError("cuDNN has no engine for it: {}", problem);
}

Kernels FrontendGraph::kernels(CudaContext& context, size_t most) {
  find_engines(context.cudnn());
  Kernels kernels;
  std::string problem;
  for (int64_t plan = 0; plan < graph_->get_execution_plan_count() && kernels.size() < most; ++plan) {
    if (fe::error_t status = graph_->build_plan_at_index(plan); status.is_bad()) {
      problem = status.get_message();
      continue;
    }
    int64_t workspace = 0;
    check_frontend(graph_->get_workspace_size_plan_at_index(plan, workspace));
    const auto body = [graph = graph_, inputs = inputs_, outputs = outputs_, plan, &context,
                       operands = std::unordered_map<int64_t, void*>()](const KernelArgs& args) mutable {
      SOYBEAN_ASSERT(args.stream == &context.stream());
      for (int i = 0; i < inputs; ++i) operands[i + 1] = const_cast<float*>(args.inputs[i]);
      for (int i = 0; i < outputs; ++i) operands[kFirstOutputId + i] = args.outputs[i];
      check_frontend(graph->execute_plan_at_index(context.cudnn(), operands, args.workspace, plan));
    };
    kernels.push_back(make_kernel(body, workspace));
  }
  if (kernels.empty()) throw RunError("cuDNN has no engine for it: {}", problem);
  return kernels;
}

}  // namespace soybean
