// cuDNN's handles and descriptors, for packed NHWC tensors of float32 or bfloat16.

#include "tests/standin/cudnn_objects.h"

#include <array>

using namespace soybean::standin;

namespace {

/// N, C, H, W, or a filter's K, C, R, S. All zero until set.
using Extents = std::array<int64_t, 4>;

struct TensorDescriptor : Object {
  static constexpr const char* kName = "tensor descriptor";
  Extents extents{};
  cudnnDataType_t type{};
};

struct FilterDescriptor : Object {
  static constexpr const char* kName = "filter descriptor";
  Extents extents{};
  cudnnDataType_t type{};
};

struct ConvolutionDescriptor : Object {
  static constexpr const char* kName = "convolution descriptor";
  bool set = false;
  Convolution window;  ///< without the sizes, which come from the tensors
  cudnnMathType_t math = CUDNN_DEFAULT_MATH;
};

std::string show(const Extents& e) { return text(e[0], "x", e[1], "x", e[2], "x", e[3]); }

Extents checked_extents(cudnnTensorFormat_t format, cudnnDataType_t type, const Extents& extents) {
  require(format == CUDNN_TENSOR_NHWC && (type == CUDNN_DATA_FLOAT || type == CUDNN_DATA_BFLOAT16), Fault::Unsupported,
          "only NHWC floats are modelled");
  int64_t elements = 1;
  for (const int64_t extent : extents) {
    require(extent > 0, Fault::Value, "every extent must be positive, but one is ", extent);
    elements *= extent;
    require(elements < int64_t{1} << 31, Fault::Unsupported, "a tensor must have fewer than 2^31 elements");
  }
  return extents;
}

Convolution shape_of(cudnnConvolutionDescriptor_t convolution, cudnnTensorDescriptor_t input,
                     cudnnFilterDescriptor_t filter) {
  const auto descriptor = lookup<ConvolutionDescriptor>(convolution);
  const Extents x = lookup<TensorDescriptor>(input)->extents;
  const Extents w = lookup<FilterDescriptor>(filter)->extents;
  require(descriptor->set && x[0] > 0 && w[0] > 0, Fault::Value, "a descriptor has not been set");
  Convolution shape = descriptor->window;
  require(x[1] == w[1] * shape.groups && w[0] % shape.groups == 0, Fault::Value, "a filter of ", w[0], " by ", w[1],
          " channels in ", shape.groups, " groups does not fit an input of ", x[1], " channels");
  shape.images = x[0];
  shape.channels = x[1];
  shape.filters = w[0];
  shape.height.input = x[2];
  shape.width.input = x[3];
  shape.height.filter = w[2];
  shape.width.filter = w[3];
  for (const Axis& axis : {shape.height, shape.width}) {
    require(axis.input + 2 * axis.pad >= axis.reach(), Fault::Value, "the filter is larger than the padded input");
  }
  return shape;
}

Extents output_extents(const Convolution& shape) {
  return {shape.images, shape.filters, shape.height.output(), shape.width.output()};
}

}  // namespace

namespace soybean::standin {

Convolution Described::shape() const {
  Convolution result = shape_of(convolution, x, w);
  const cudnnDataType_t type = lookup<FilterDescriptor>(w)->type;
  require(lookup<TensorDescriptor>(x)->type == type && lookup<TensorDescriptor>(y)->type == type, Fault::Value,
          "the types differ");
  result.type = type == CUDNN_DATA_FLOAT ? ElementType::Float32 : ElementType::BFloat16;
  const Extents given = lookup<TensorDescriptor>(y)->extents;
  if (const Extents expected = output_extents(result); given != expected) {
    throw Rejection{Fault::Value, text("the output is described as ", show(given), ", but is ", show(expected))};
  }
  return result;
}

cudnnMathType_t Described::math() const { return lookup<ConvolutionDescriptor>(convolution)->math; }

cudnnStatus_t dnn_code(const Rejection& rejection) {
  if (rejection.fault == Fault::Usage) return CUDNN_STATUS_EXECUTION_FAILED;
  return rejection.fault == Fault::Unsupported ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_BAD_PARAM;
}

}  // namespace soybean::standin

extern "C" {

size_t cudnnGetVersion() { return CUDNN_VERSION; }

const char* cudnnGetErrorString(cudnnStatus_t status) {
  switch (status) {
    case CUDNN_STATUS_SUCCESS:
      return "CUDNN_STATUS_SUCCESS";
    case CUDNN_STATUS_NOT_INITIALIZED:
      return "CUDNN_STATUS_NOT_INITIALIZED";
    case CUDNN_STATUS_BAD_PARAM:
      return "CUDNN_STATUS_BAD_PARAM";
    case CUDNN_STATUS_BAD_PARAM_SIZE_INSUFFICIENT:
      return "CUDNN_STATUS_BAD_PARAM_SIZE_INSUFFICIENT";
    case CUDNN_STATUS_NOT_SUPPORTED:
      return "CUDNN_STATUS_NOT_SUPPORTED";
    case CUDNN_STATUS_EXECUTION_FAILED:
      return "CUDNN_STATUS_EXECUTION_FAILED";
    default:
      return "CUDNN_UNKNOWN_STATUS";
  }
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return enter("cudnnCreate", dnn_code, [&] {
    if (!has_gpu()) return CUDNN_STATUS_NOT_INITIALIZED;
    require_no_ban();
    create(handle, std::make_shared<DnnHandle>());
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  return dnn_call("cudnnDestroy", [&] {
    require_no_ban();
    current_handle<DnnHandle>(handle);
    destroy<DnnHandle>(handle);
  });
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return dnn_call("cudnnSetStream", [&] { current_handle<DnnHandle>(handle)->set_stream(stream); });
}

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* tensor) {
  return dnn_call("cudnnCreateTensorDescriptor", [&] { create(tensor, std::make_shared<TensorDescriptor>()); });
}

cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) {
  return dnn_call("cudnnDestroyTensorDescriptor", [&] { destroy<TensorDescriptor>(tensor); });
}

cudnnStatus_t cudnnSetTensor4dDescriptor(cudnnTensorDescriptor_t tensor, cudnnTensorFormat_t format,
                                         cudnnDataType_t type, int n, int c, int h, int w) {
  return dnn_call("cudnnSetTensor4dDescriptor", [&] {
    lookup<TensorDescriptor>(tensor)->extents = checked_extents(format, type, {n, c, h, w});
    lookup<TensorDescriptor>(tensor)->type = type;
  });
}

cudnnStatus_t cudnnCreateFilterDescriptor(cudnnFilterDescriptor_t* filter) {
  return dnn_call("cudnnCreateFilterDescriptor", [&] { create(filter, std::make_shared<FilterDescriptor>()); });
}

cudnnStatus_t cudnnDestroyFilterDescriptor(cudnnFilterDescriptor_t filter) {
  return dnn_call("cudnnDestroyFilterDescriptor", [&] { destroy<FilterDescriptor>(filter); });
}

cudnnStatus_t cudnnSetFilter4dDescriptor(cudnnFilterDescriptor_t filter, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int k, int c, int h, int w) {
  return dnn_call("cudnnSetFilter4dDescriptor", [&] {
    lookup<FilterDescriptor>(filter)->extents = checked_extents(format, type, {k, c, h, w});
    lookup<FilterDescriptor>(filter)->type = type;
  });
}

cudnnStatus_t cudnnCreateConvolutionDescriptor(cudnnConvolutionDescriptor_t* convolution) {
  return dnn_call("cudnnCreateConvolutionDescriptor",
                  [&] { create(convolution, std::make_shared<ConvolutionDescriptor>()); });
}

cudnnStatus_t cudnnDestroyConvolutionDescriptor(cudnnConvolutionDescriptor_t convolution) {
  return dnn_call("cudnnDestroyConvolutionDescriptor", [&] { destroy<ConvolutionDescriptor>(convolution); });
}

cudnnStatus_t cudnnSetConvolution2dDescriptor(cudnnConvolutionDescriptor_t convolution, int pad_h, int pad_w,
                                              int stride_h, int stride_w, int dilation_h, int dilation_w,
                                              cudnnConvolutionMode_t mode, cudnnDataType_t type) {
  return dnn_call("cudnnSetConvolution2dDescriptor", [&] {
    const auto descriptor = lookup<ConvolutionDescriptor>(convolution);
    require(pad_h >= 0 && pad_w >= 0, Fault::Value, "padding must not be negative");
    require(stride_h > 0 && stride_w > 0 && dilation_h > 0 && dilation_w > 0, Fault::Value,
            "strides and dilations must be positive");
    require(type == CUDNN_DATA_FLOAT, Fault::Unsupported, "only float arithmetic is modelled");
    descriptor->set = true;
    descriptor->window.height = {.pad = pad_h, .stride = stride_h, .dilation = dilation_h};
    descriptor->window.width = {.pad = pad_w, .stride = stride_w, .dilation = dilation_w};
    descriptor->window.flipped = mode == CUDNN_CONVOLUTION;
  });
}

cudnnStatus_t cudnnSetConvolutionGroupCount(cudnnConvolutionDescriptor_t convolution, int groups) {
  return dnn_call("cudnnSetConvolutionGroupCount", [&] {
    require(groups > 0, Fault::Value, "the group count must be positive");
    lookup<ConvolutionDescriptor>(convolution)->window.groups = groups;
  });
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t convolution, cudnnMathType_t math) {
  return dnn_call("cudnnSetConvolutionMathType", [&] { lookup<ConvolutionDescriptor>(convolution)->math = math; });
}

cudnnStatus_t cudnnGetConvolution2dForwardOutputDim(cudnnConvolutionDescriptor_t convolution,
                                                    cudnnTensorDescriptor_t input, cudnnFilterDescriptor_t filter,
                                                    int* n, int* c, int* h, int* w) {
  return dnn_call("cudnnGetConvolution2dForwardOutputDim", [&] {
    require(n && c && h && w, Fault::Value, "a place for the result is null");
    const Extents extents = output_extents(shape_of(convolution, input, filter));
    size_t next = 0;
    for (int* place : {n, c, h, w}) *place = static_cast<int>(extents[next++]);
  });
}

}  // extern "C"
