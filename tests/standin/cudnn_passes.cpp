// cuDNN's three convolution passes, each with its search, its heuristic and its workspace size.

#include <algorithm>
#include <array>

#include "tests/standin/cudnn_algorithms.h"
#include "tests/standin/cudnn_objects.h"
#include "tests/standin/elements.h"

using namespace soybean::standin;

namespace {

struct Buffers {
  const void* first;
  const void* second;
  void* result;
  void* workspace;
  size_t workspace_bytes;
};

/// Of the first operand, the second and the result.
std::array<size_t, 3> buffer_bytes(const Convolution& shape, Pass pass) {
  const size_t x = shape.x_elements() * element_bytes(shape.type);
  const size_t w = shape.w_elements() * element_bytes(shape.type);
  const size_t y = shape.y_elements() * element_bytes(shape.type);
  if (pass == Pass::Forward) return {x, w, y};
  if (pass == Pass::BackwardData) return {w, y, x};
  return {x, y, w};
}

Uses check_buffers(int device, const Convolution& shape, Pass pass, const Buffers& buffers) {
  const auto bytes = buffer_bytes(shape, pass);
  const Range first{buffers.first, bytes[0]}, second{buffers.second, bytes[1]}, result{buffers.result, bytes[2]};
  const Range workspace{buffers.workspace, buffers.workspace_bytes};
  Uses uses;
  if (workspace.bytes > 0) uses.push_back(locate_floats(device, workspace, "the workspace"));
  for (const auto& [range, name] :
       {std::pair{first, "the first operand"}, {second, "the second operand"}, {result, "the result"}}) {
    uses.push_back(locate_elements(device, range, shape.type, name));
    require(!overlap(range, workspace), Fault::Value, name, " overlaps the workspace");
  }
  require(!overlap(result, first) && !overlap(result, second), Fault::Value, "the result overlaps an operand");
  return uses;
}

template <typename Perf>
void report(const std::vector<Offer>& list, int requested, int* returned, Perf* results) {
  require(requested > 0 && returned && results, Fault::Value, "there is no room for results");
  *returned = std::min(requested, static_cast<int>(list.size()));
  for (int i = 0; i < *returned; ++i) {
    const Offer& offer = list[i];
    results[i] = {.algo = static_cast<decltype(Perf::algo)>(offer.algorithm),
                  .status = offer.status,
                  .time = offer.milliseconds,
                  .memory = offer.workspace_bytes,
                  .determinism = offer.deterministic ? CUDNN_DETERMINISTIC : CUDNN_NON_DETERMINISTIC,
                  .mathType = offer.math,
                  .reserved = {}};
  }
}

template <typename Perf>
cudnnStatus_t search(const char* name, cudnnHandle_t handle, const Described& described, const Buffers& buffers,
                     int requested, int* returned, Perf* results) {
  return dnn_call(name, [&] {
    const auto stream = open_stream(current_handle<DnnHandle>(handle)->stream);
    const Convolution shape = described.shape();
    const Uses uses = check_buffers(stream->device, shape, described.pass, buffers);
    const auto list = offers(shape, described.pass, described.math(), buffers.workspace_bytes);
    report(list, requested, returned, results);
    const auto try_all = [=] {
      scribble(buffers.result, buffer_bytes(shape, described.pass)[2]);
      for (const Offer& offer : list) {
        if (offer.status == CUDNN_STATUS_SUCCESS) scribble(buffers.workspace, offer.workspace_bytes);
      }
    };
    note_host_synchronisation();
    block_until(enqueue(stream, {.run = try_all, .uses = uses}));
  });
}

template <typename Perf>
cudnnStatus_t guess(const char* name, cudnnHandle_t handle, const Described& described, int requested, int* returned,
                    Perf* results) {
  return dnn_call(name, [&] {
    current_handle<DnnHandle>(handle);
    auto list = offers(described.shape(), described.pass, described.math(), SIZE_MAX);
    // A heuristic ranks without timing.
    for (Offer& offer : list) offer.milliseconds = -1;
    report(list, requested, returned, results);
  });
}

cudnnStatus_t workspace_size(const char* name, cudnnHandle_t handle, const Described& described, int algorithm,
                             size_t* bytes) {
  return enter(name, dnn_code, [&] {
    current_handle<DnnHandle>(handle);
    require(bytes != nullptr, Fault::Value, "the place for the result is null");
    const auto offer = supported_offer(described.shape(), described.pass, algorithm);
    if (!offer || described.shape().images > machine().settings.most_images) return CUDNN_STATUS_NOT_SUPPORTED;
    *bytes = offer->workspace_bytes;
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t run_pass(const char* name, cudnnHandle_t handle, const Described& described, const Buffers& buffers,
                       int algorithm, const void* alpha, const void* beta) {
  return dnn_call(name, [&] {
    const auto stream = open_stream(current_handle<DnnHandle>(handle)->stream);
    const Convolution shape = described.shape();
    const auto offer = supported_offer(shape, described.pass, algorithm);
    require(offer.has_value(), Fault::Unsupported, "algorithm ", algorithm, " is not supported");
    require(buffers.workspace_bytes >= offer->workspace_bytes, Fault::Value, "algorithm ", algorithm, " needs ",
            offer->workspace_bytes, " bytes of workspace, but has ", buffers.workspace_bytes);
    const float scale = host_scalar(alpha, "alpha");
    const float kept = host_scalar(beta, "beta");
    const auto run = [=] {
      scribble(buffers.workspace, offer->workspace_bytes);
      const auto bytes = buffer_bytes(shape, described.pass);
      std::vector<float> result = widened({buffers.result, bytes[2]}, shape.type);
      convolve(shape, described.pass, scale, widened({buffers.first, bytes[0]}, shape.type).data(),
               widened({buffers.second, bytes[1]}, shape.type).data(), kept, result.data());
      store_as(shape.type, result, buffers.result);
    };
    enqueue(stream, {.run = run, .uses = check_buffers(stream->device, shape, described.pass, buffers)});
    Counts& tally = machine().counts;
    ++tally.convolutions;
    tally.tf32_convolutions += described.math() != CUDNN_FMA_MATH;
    tally.nondeterministic_convolutions += !offer->deterministic;
  });
}

using TensorDesc = cudnnTensorDescriptor_t;
using FilterDesc = cudnnFilterDescriptor_t;
using ConvDesc = cudnnConvolutionDescriptor_t;

}  // namespace

extern "C" {

cudnnStatus_t cudnnFindConvolutionForwardAlgorithmEx(cudnnHandle_t handle, TensorDesc x_desc, const void* x,
                                                     FilterDesc w_desc, const void* w, ConvDesc conv, TensorDesc y_desc,
                                                     void* y, int requested, int* returned,
                                                     cudnnConvolutionFwdAlgoPerf_t* results, void* workspace,
                                                     size_t bytes) {
  return search(__func__, handle, {Pass::Forward, x_desc, w_desc, conv, y_desc}, {x, w, y, workspace, bytes}, requested,
                returned, results);
}

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(cudnnHandle_t handle, TensorDesc x, FilterDesc w, ConvDesc conv,
                                                     TensorDesc y, int requested, int* returned,
                                                     cudnnConvolutionFwdAlgoPerf_t* results) {
  return guess(__func__, handle, {Pass::Forward, x, w, conv, y}, requested, returned, results);
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t handle, TensorDesc x, FilterDesc w, ConvDesc conv,
                                                      TensorDesc y, cudnnConvolutionFwdAlgo_t algorithm,
                                                      size_t* bytes) {
  return workspace_size(__func__, handle, {Pass::Forward, x, w, conv, y}, algorithm, bytes);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void* alpha, TensorDesc x_desc, const void* x,
                                      FilterDesc w_desc, const void* w, ConvDesc conv,
                                      cudnnConvolutionFwdAlgo_t algorithm, void* workspace, size_t bytes,
                                      const void* beta, TensorDesc y_desc, void* y) {
  return run_pass(__func__, handle, {Pass::Forward, x_desc, w_desc, conv, y_desc}, {x, w, y, workspace, bytes},
                  algorithm, alpha, beta);
}

cudnnStatus_t cudnnFindConvolutionBackwardDataAlgorithmEx(cudnnHandle_t handle, FilterDesc w_desc, const void* w,
                                                          TensorDesc dy_desc, const void* dy, ConvDesc conv,
                                                          TensorDesc dx_desc, void* dx, int requested, int* returned,
                                                          cudnnConvolutionBwdDataAlgoPerf_t* results, void* workspace,
                                                          size_t bytes) {
  return search(__func__, handle, {Pass::BackwardData, dx_desc, w_desc, conv, dy_desc}, {w, dy, dx, workspace, bytes},
                requested, returned, results);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(cudnnHandle_t handle, FilterDesc w, TensorDesc dy,
                                                          ConvDesc conv, TensorDesc dx, int requested, int* returned,
                                                          cudnnConvolutionBwdDataAlgoPerf_t* results) {
  return guess(__func__, handle, {Pass::BackwardData, dx, w, conv, dy}, requested, returned, results);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(cudnnHandle_t handle, FilterDesc w, TensorDesc dy,
                                                           ConvDesc conv, TensorDesc dx,
                                                           cudnnConvolutionBwdDataAlgo_t algorithm, size_t* bytes) {
  return workspace_size(__func__, handle, {Pass::BackwardData, dx, w, conv, dy}, algorithm, bytes);
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void* alpha, FilterDesc w_desc, const void* w,
                                           TensorDesc dy_desc, const void* dy, ConvDesc conv,
                                           cudnnConvolutionBwdDataAlgo_t algorithm, void* workspace, size_t bytes,
                                           const void* beta, TensorDesc dx_desc, void* dx) {
  return run_pass(__func__, handle, {Pass::BackwardData, dx_desc, w_desc, conv, dy_desc}, {w, dy, dx, workspace, bytes},
                  algorithm, alpha, beta);
}

cudnnStatus_t cudnnFindConvolutionBackwardFilterAlgorithmEx(cudnnHandle_t handle, TensorDesc x_desc, const void* x,
                                                            TensorDesc dy_desc, const void* dy, ConvDesc conv,
                                                            FilterDesc dw_desc, void* dw, int requested, int* returned,
                                                            cudnnConvolutionBwdFilterAlgoPerf_t* results,
                                                            void* workspace, size_t bytes) {
  return search(__func__, handle, {Pass::BackwardFilter, x_desc, dw_desc, conv, dy_desc}, {x, dy, dw, workspace, bytes},
                requested, returned, results);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(cudnnHandle_t handle, TensorDesc x, TensorDesc dy,
                                                            ConvDesc conv, FilterDesc dw, int requested, int* returned,
                                                            cudnnConvolutionBwdFilterAlgoPerf_t* results) {
  return guess(__func__, handle, {Pass::BackwardFilter, x, dw, conv, dy}, requested, returned, results);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(cudnnHandle_t handle, TensorDesc x, TensorDesc dy,
                                                             ConvDesc conv, FilterDesc dw,
                                                             cudnnConvolutionBwdFilterAlgo_t algorithm, size_t* bytes) {
  return workspace_size(__func__, handle, {Pass::BackwardFilter, x, dw, conv, dy}, algorithm, bytes);
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void* alpha, TensorDesc x_desc, const void* x,
                                             TensorDesc dy_desc, const void* dy, ConvDesc conv,
                                             cudnnConvolutionBwdFilterAlgo_t algorithm, void* workspace, size_t bytes,
                                             const void* beta, FilterDesc dw_desc, void* dw) {
  return run_pass(__func__, handle, {Pass::BackwardFilter, x_desc, dw_desc, conv, dy_desc},
                  {x, dy, dw, workspace, bytes}, algorithm, alpha, beta);
}

}  // extern "C"
