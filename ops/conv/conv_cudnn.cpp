#include "ops/conv/conv_cudnn.h"

#include <array>
#include <map>

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "engine/device/cuda/cuda_context.h"

namespace soybean {
namespace {

int narrow(int64_t value) { return static_cast<int>(value); }

/// cuDNN's view of one piece. Everything is channels-last, though its sizes are listed as N, C, H, W.
struct Descriptors {
  Owned<cudnnTensorDescriptor_t, SOYBEAN_LAZY(cudnnDestroyTensorDescriptor)> x;
  Owned<cudnnTensorDescriptor_t, SOYBEAN_LAZY(cudnnDestroyTensorDescriptor)> y;
  Owned<cudnnFilterDescriptor_t, SOYBEAN_LAZY(cudnnDestroyFilterDescriptor)> f;
  Owned<cudnnConvolutionDescriptor_t, SOYBEAN_LAZY(cudnnDestroyConvolutionDescriptor)> conv;

  Descriptors(const ConvPieces& pieces, int64_t images) {
    const ConvTile& tile = pieces.tile;
    const cudnnDataType_t type = tile.type == ElementType::BFloat16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT;
    const auto describe = [&](auto& tensor, int64_t channels, int64_t height, int64_t width) {
      create_into(tensor, "cudnnCreateTensorDescriptor", SOYBEAN_LAZY(cudnnCreateTensorDescriptor));
      SOYBEAN_LIBRARY(cudnnSetTensor4dDescriptor, tensor.get(), CUDNN_TENSOR_NHWC, type, narrow(images),
                      narrow(tile.groups * channels), narrow(height), narrow(width));
    };
    describe(x, tile.inputs, pieces.rows.extent, pieces.columns.extent);
    describe(y, tile.outputs, tile.rows.outputs, tile.columns.outputs);
    create_into(f, "cudnnCreateFilterDescriptor", SOYBEAN_LAZY(cudnnCreateFilterDescriptor));
    SOYBEAN_LIBRARY(cudnnSetFilter4dDescriptor, f.get(), type, CUDNN_TENSOR_NHWC, narrow(tile.groups * tile.outputs),
                    narrow(tile.inputs), narrow(tile.rows.size), narrow(tile.columns.size));
    create_into(conv, "cudnnCreateConvolutionDescriptor", SOYBEAN_LAZY(cudnnCreateConvolutionDescriptor));
    SOYBEAN_LIBRARY(cudnnSetConvolution2dDescriptor, conv.get(), narrow(pieces.rows.padding),
                    narrow(pieces.columns.padding), narrow(tile.rows.stride), narrow(tile.columns.stride),
                    narrow(tile.rows.dilation), narrow(tile.columns.dilation), CUDNN_CROSS_CORRELATION,
                    CUDNN_DATA_FLOAT);
    SOYBEAN_LIBRARY(cudnnSetConvolutionGroupCount, conv.get(), narrow(tile.groups));
  }
};

struct Pointers {
  std::byte* x;
  std::byte* f;
  std::byte* y;
  std::byte* workspace;
};

// cuDNN's three passes take the same arguments in different orders. Each struct gives its functions, and its
// operands in that order: the two that are read, then the one that is written.

struct ForwardCalls {
  using Result = cudnnConvolutionFwdAlgoPerf_t;
  static constexpr auto kFind = SOYBEAN_LAZY(cudnnFindConvolutionForwardAlgorithmEx);
  static constexpr auto kGuess = SOYBEAN_LAZY(cudnnGetConvolutionForwardAlgorithm_v7);
  static constexpr auto kWorkspace = SOYBEAN_LAZY(cudnnGetConvolutionForwardWorkspaceSize);
  static constexpr auto kRun = SOYBEAN_LAZY(cudnnConvolutionForward);
  static auto order(const auto& x, const auto& f, const auto& y) { return std::tuple(x, f, y); }
};

struct InputGradientCalls {
  using Result = cudnnConvolutionBwdDataAlgoPerf_t;
  static constexpr auto kFind = SOYBEAN_LAZY(cudnnFindConvolutionBackwardDataAlgorithmEx);
  static constexpr auto kGuess = SOYBEAN_LAZY(cudnnGetConvolutionBackwardDataAlgorithm_v7);
  static constexpr auto kWorkspace = SOYBEAN_LAZY(cudnnGetConvolutionBackwardDataWorkspaceSize);
  static constexpr auto kRun = SOYBEAN_LAZY(cudnnConvolutionBackwardData);
  static auto order(const auto& x, const auto& f, const auto& y) { return std::tuple(f, y, x); }
};

struct FilterGradientCalls {
  using Result = cudnnConvolutionBwdFilterAlgoPerf_t;
  static constexpr auto kFind = SOYBEAN_LAZY(cudnnFindConvolutionBackwardFilterAlgorithmEx);
  static constexpr auto kGuess = SOYBEAN_LAZY(cudnnGetConvolutionBackwardFilterAlgorithm_v7);
  static constexpr auto kWorkspace = SOYBEAN_LAZY(cudnnGetConvolutionBackwardFilterWorkspaceSize);
  static constexpr auto kRun = SOYBEAN_LAZY(cudnnConvolutionBackwardFilter);
  static auto order(const auto& x, const auto& f, const auto& y) { return std::tuple(x, y, f); }
};

/// One call of cuDNN, with its algorithm.
template <typename Calls>
class CudnnCall {
 public:
  CudnnCall(const ConvPieces& pieces, int64_t images, CudaContext& context)
      : context_(context), descriptors_(pieces, images), type_(pieces.tile.type) {
    choose(rank_algorithms(pieces, images));
  }

  int64_t workspace_bytes() const { return static_cast<int64_t>(workspace_bytes_); }

  void run(const Pointers& at, bool accumulate) const {
    const float alpha = 1;
    const float beta = accumulate ? 1 : 0;
    const auto [first, second, result] = described();
    const auto [a, b, c] = Calls::order(at.x, at.f, at.y);
    check_status(Calls::kRun(context_.cudnn(), &alpha, first, a, second, b, descriptors_.conv.get(), algorithm_,
                             at.workspace, workspace_bytes_, &beta, result, c),
                 "a cuDNN convolution");
  }

 private:
  using Result = typename Calls::Result;
  using Algorithm = decltype(Result::algo);

  auto described() const { return Calls::order(descriptors_.x.get(), descriptors_.f.get(), descriptors_.y.get()); }
  bool allows_tf32() const { return context_.settings().precision != Precision::Fp32; }

  /// cuDNN's algorithms for the call, the fastest first.
  std::vector<Result> rank_algorithms(const ConvPieces& pieces, int64_t images) const {
    cudnnConvolutionDescriptor_t conv = descriptors_.conv.get();
    SOYBEAN_LIBRARY(cudnnSetConvolutionMathType, conv,
                    type_ == ElementType::BFloat16 ? CUDNN_TENSOR_OP_MATH
                    : allows_tf32()                ? CUDNN_DEFAULT_MATH
                                                   : CUDNN_FMA_MATH);
    const auto [first, second, result] = described();
    std::vector<Result> ranked(32);
    int count = 0;
    if (context_.settings().deterministic) {
      check_status(Calls::kGuess(context_.cudnn(), first, second, conv, result, narrow(std::ssize(ranked)), &count,
                                 ranked.data()),
                   "listing cuDNN's algorithms");
    } else {
      const auto zeros = [&](int64_t elements) {
        Memory memory = allocate_on_gpu(elements * element_bytes(type_));
        context_.stream().apply(BoxOp::run({memory.get(), type_}, elements));
        return memory;
      };
      const Memory x = zeros(pieces.padded_x(images).volume());
      const Memory f = zeros(pieces.tile.filters());
      const Memory y = zeros(images * pieces.tile.y_image());
      const Memory workspace = allocate_on_gpu(context_.workspace_limit());
      const auto [a, b, c] = Calls::order(x.get(), f.get(), y.get());
      check_status(Calls::kFind(context_.cudnn(), first, a, second, b, conv, result, c, narrow(std::ssize(ranked)),
                                &count, ranked.data(), workspace.get(), context_.workspace_limit()),
                   "timing cuDNN's algorithms");
    }
    ranked.resize(count);
    return ranked;
  }

  /// Adopts the algorithm and math type of the first result that the settings allow.
  void choose(const std::vector<Result>& ranked) {
    for (const Result& result : ranked) {
      if (result.status != CUDNN_STATUS_SUCCESS) continue;
      if (context_.settings().deterministic && result.determinism != CUDNN_DETERMINISTIC) continue;
      // That math type would round the inputs to half precision.
      if (type_ == ElementType::Float32 && result.mathType == CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION) continue;
      const cudnnMathType_t math = allows_tf32() ? result.mathType : CUDNN_FMA_MATH;
      if (adopt(result.algo, math) && workspace_bytes() <= context_.workspace_limit()) return;
    }
    throw InputError("cuDNN has no {}algorithm for this tile within {} of workspace. Lower --batch or add GPUs.",
                     context_.settings().deterministic ? "deterministic " : "",
                     format_bytes(context_.workspace_limit()));
  }

  /// Whether cuDNN supports the pair.
  bool adopt(Algorithm algorithm, cudnnMathType_t math) {
    algorithm_ = algorithm;
    SOYBEAN_LIBRARY(cudnnSetConvolutionMathType, descriptors_.conv.get(), math);
    const auto [first, second, result] = described();
    return Calls::kWorkspace(context_.cudnn(), first, second, descriptors_.conv.get(), result, algorithm,
                             &workspace_bytes_) == CUDNN_STATUS_SUCCESS;
  }

  CudaContext& context_;
  Descriptors descriptors_;
  ElementType type_;
  Algorithm algorithm_{};
  size_t workspace_bytes_ = 0;
};

template <typename Calls>
class CudnnConv final : public Kernel {
 public:
  CudnnConv(const ConvPieces& pieces, CudaContext& context)
      : pieces_(pieces),
        stream_(context.stream()),
        copy_bytes_(pieces.copies_x()
                        ? round_up(pieces.padded_x(pieces.batch).volume() * element_bytes(pieces.tile.type), kAlignment)
                        : 0) {
    for (const int64_t images : pieces.batches()) {
      const CudnnCall<Calls>& call = calls_.try_emplace(images, pieces, images, context).first->second;
      library_bytes_ = std::max(library_bytes_, call.workspace_bytes());
      const Box padded = pieces.padded_x(images);
      const Box inner = pieces.inner_x(images);
      const bool outwards = pieces.tile.pass == ConvPass::InputGradient;
      const Box& from = outwards ? padded : inner;
      copies_[images] = BoxOp::strided(inner, outwards ? inner : padded, from, from);
      inner_offset_ = padded.offset_of(inner);
    }
  }

  int64_t workspace_bytes() const override { return copy_bytes_ + library_bytes_; }

  void run(const KernelArgs& args) override {
    SOYBEAN_ASSERT(args.stream == &stream_);
    const ConvTile& tile = pieces_.tile;
    const auto input = [&](int i) {
      return ElementPointer(const_cast<std::byte*>(args.input<std::byte>(i)), tile.type);
    };
    const auto [x, f, y] = tile.x_f_y(input(0), input(1), args.output(0, tile.type));
    const ElementPointer padded(args.workspace, tile.type);
    const bool pads = pieces_.copies_x() && tile.pass != ConvPass::InputGradient;
    if (pads) stream_.apply(BoxOp::run(padded, copy_bytes_ / element_bytes(tile.type)));

    for (int64_t first = 0; first < tile.batch; first += pieces_.batch) {
      const int64_t images = std::min(pieces_.batch, tile.batch - first);
      const ElementPointer piece = x + first * tile.x_image();
      if (pads) copy(images, padded + inner_offset_, piece);
      calls_.at(images).run({(pieces_.copies_x() ? padded : piece).bytes, f.bytes, (y + first * tile.y_image()).bytes,
                             args.workspace + copy_bytes_},
                            tile.pass == ConvPass::FilterGradient && first > 0);
      if (pieces_.copies_x() && !pads) copy(images, piece, padded + inner_offset_);
    }
  }

 private:
  void copy(int64_t images, ElementPointer target, ElementPointer source) const {
    BoxOp op = copies_.at(images);
    op.target = target;
    op.first = source;
    stream_.apply(op);
  }

  ConvPieces pieces_;
  Stream& stream_;
  /// The workspace holds the padded copy of x or dx, then cuDNN's own.
  int64_t copy_bytes_;
  int64_t library_bytes_ = 0;
  int64_t inner_offset_ = 0;
  /// The call, and any copy of x, for each number of images in a piece.
  std::map<int64_t, CudnnCall<Calls>> calls_;
  std::map<int64_t, BoxOp> copies_;
};

}  // namespace

std::unique_ptr<Kernel> cudnn_conv(const ConvPieces& pieces, CudaContext& context) {
  if (pieces.tile.pass == ConvPass::Forward) return std::make_unique<CudnnConv<ForwardCalls>>(pieces, context);
  if (pieces.tile.pass == ConvPass::InputGradient)
    return std::make_unique<CudnnConv<InputGradientCalls>>(pieces, context);
  return std::make_unique<CudnnConv<FilterGradientCalls>>(pieces, context);
}

Shape cudnn_output_shape(const ConvPieces& pieces, int64_t images) {
  const Descriptors descriptors(pieces, images);
  std::array<int, 4> shape{};
  SOYBEAN_LIBRARY(cudnnGetConvolution2dForwardOutputDim, descriptors.conv.get(), descriptors.x.get(),
                  descriptors.f.get(), shape.data(), &shape[1], &shape[2], &shape[3]);
  return {shape.begin(), shape.end()};
}

}  // namespace soybean
