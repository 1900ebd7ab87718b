// cuBLAS: handles and the product, and cuBLASLt's with its epilogues.

#include <cublas_v2.h>

#include <cublasLt.h>
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

#include "tests/standin/elements.h"
#include "tests/standin/library_handle.h"

using namespace soybean::standin;
using soybean::ElementType;

namespace {

/// Workspaces are many megabytes, so a product spoils only this much at each end.
constexpr size_t kScribbledBytes = 4096;

struct BlasHandle : LibraryHandle {
  static constexpr const char* kName = "cuBLAS handle";

  bool tf32 = false;
  char* workspace = nullptr;
  size_t workspace_bytes = 0;
  bool workspace_discarded = false;
};

/// A column-major matrix, of `rows` by `columns` once it has been transposed as asked.
struct Matrix {
  const float* data;
  int64_t rows, columns, leading;
  bool transposed;
  ElementType type = ElementType::Float32;

  int64_t stored_rows() const { return transposed ? columns : rows; }
  int64_t stored_columns() const { return transposed ? rows : columns; }
  float at(int64_t row, int64_t column) const {
    return transposed ? data[column + row * leading] : data[row + column * leading];
  }
  Range range() const {
    if (rows == 0 || columns == 0) return {};
    return {data, ((stored_columns() - 1) * leading + stored_rows()) * static_cast<size_t>(element_bytes(type))};
  }
};

Matrix matrix(const char* name, const void* data, cudaDataType_t type, int64_t rows, int64_t columns, int64_t leading,
              cublasOperation_t operation) {
  require(type == CUDA_R_32F || type == CUDA_R_16BF, Fault::Unsupported, "the type of ", name, " is not modelled");
  require(operation == CUBLAS_OP_N || operation == CUBLAS_OP_T || operation == CUBLAS_OP_C, Fault::Value,
          "unknown operation on ", name);
  require(rows >= 0 && columns >= 0, Fault::Value, name, " has a negative size");
  const Matrix result{static_cast<const float*>(data),
                      rows,
                      columns,
                      leading,
                      operation != CUBLAS_OP_N,
                      type == CUDA_R_32F ? ElementType::Float32 : ElementType::BFloat16};
  const int64_t least = std::max<int64_t>(1, result.stored_rows());
  require(leading >= least, Fault::Value, "the leading dimension of ", name, " is ", leading, ", below ", least);
  return result;
}

/// c = alpha a b + beta c. Both inner loops run along a's memory.
void multiply(float alpha, const Matrix& a, const Matrix& b, float beta, float* c, int64_t leading) {
  const int64_t depth = alpha == 0 ? 0 : a.columns;
  std::vector<double> column(a.rows), factors(depth);
  double* const sums = column.data();
  double* const factor = factors.data();
  for (int64_t j = 0; j < b.columns; ++j) {
    std::ranges::fill(column, 0.0);
    for (int64_t l = 0; l < depth; ++l) factor[l] = b.at(l, j);
    if (a.transposed) {
      for (int64_t i = 0; i < a.rows; ++i) {
        double sum = 0;
        for (int64_t l = 0; l < depth; ++l) sum += a.data[l + i * a.leading] * factor[l];
        sums[i] = sum;
      }
    } else {
      for (int64_t l = 0; l < depth; ++l) {
        for (int64_t i = 0; i < a.rows; ++i) sums[i] += a.data[i + l * a.leading] * factor[l];
      }
    }
    float* const out = c + j * leading;
    for (int64_t i = 0; i < a.rows; ++i) out[i] = static_cast<float>(alpha * sums[i] + (beta == 0 ? 0 : beta * out[i]));
  }
}

double gelu(double x) { return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))); }
float gelu_slope(double x) { return static_cast<float>((gelu(x + 1e-5) - gelu(x - 1e-5)) / 2e-5); }

struct Product {
  Matrix a, b, c;
  float alpha, beta;
  Range workspace;
  /// One for each row of c, and of its type.
  const void* bias = nullptr;
  bool relu = false;
  /// What beta multiplies, if that is not c itself.
  const void* addend = nullptr;
  /// GELU's input, which lies as c does. It is written, or else read for GELU's gradient.
  void* gelu_input = nullptr;
  bool is_gelu_gradient = false;

  Range like_c(const void* data) const { return {data, data ? c.range().bytes : 0}; }
  Range bias_range() const { return {bias, bias ? static_cast<size_t>(c.rows * element_bytes(c.type)) : 0}; }

  void run(Settings::Flaw flaw) const {
    auto* scratch = static_cast<char*>(const_cast<void*>(workspace.start));
    const size_t spoiled = std::min(workspace.bytes, kScribbledBytes);
    scribble(scratch, spoiled);
    scribble(scratch + (workspace.bytes - spoiled), spoiled);
    const std::vector<float> left = widened(a.range(), a.type), right = widened(b.range(), b.type),
                             biases = widened(bias_range(), c.type);
    std::vector<float> result = widened(addend ? like_c(addend) : c.range(), c.type);
    std::vector<float> before_gelu = widened(like_c(gelu_input), c.type);
    multiply(alpha, {left.data(), a.rows, a.columns, a.leading, a.transposed},
             {right.data(), b.rows, b.columns, b.leading, b.transposed}, beta, result.data(), c.leading);
    for (int64_t j = 0; j < c.columns; ++j) {
      for (int64_t i = 0; i < c.rows; ++i) {
        float& value = result[i + j * c.leading];
        if (bias && flaw != Settings::Flaw::IgnoresBias) value += biases[i];
        if (relu && (value < 0 || (std::isnan(value) && flaw == Settings::Flaw::LosesNan))) value = 0;
        if (gelu_input && is_gelu_gradient) value *= gelu_slope(before_gelu[i + j * c.leading]);
        if (gelu_input && !is_gelu_gradient) value = static_cast<float>(gelu(before_gelu[i + j * c.leading] = value));
        if (flaw == Settings::Flaw::SkewsProducts && i == c.rows - 1) value *= 1.01F;
      }
    }
    if (gelu_input && !is_gelu_gradient) store_as(c.type, before_gelu, gelu_input);
    store_as(c.type, result, const_cast<float*>(c.data));
  }

  /// Checks the operands, and adds them to `uses`.
  void locate(int device, Uses& uses) const {
    require(a.type == b.type && (a.type == c.type || c.type == ElementType::Float32), Fault::Unsupported,
            "cuBLAS has no product of these types");
    for (const auto& [range, type, name] : {std::tuple{a.range(), a.type, "A"},
                                            {b.range(), b.type, "B"},
                                            {c.range(), c.type, "C"},
                                            {bias_range(), c.type, "the bias"},
                                            {like_c(addend), c.type, "the addend"},
                                            {like_c(gelu_input), c.type, "GELU's input"}}) {
      if (range.bytes > 0) uses.push_back(locate_elements(device, range, type, name));
      require(!overlap(range, workspace), Fault::Value, name, " overlaps the workspace");
    }
    if (workspace.bytes > 0) uses.push_back(locate_on(device, workspace, "the workspace"));
    // An operand may lie in the gaps between the columns of C.
    require(c.leading > c.rows || !(overlap(c.range(), a.range()) || overlap(c.range(), b.range())), Fault::Value,
            "C overlaps an operand");
  }
};

/// One launch for products of one size.
void submit(const std::vector<Product>& products, const std::shared_ptr<Stream>& stream, bool tf32) {
  if (products.empty() || products.front().c.rows == 0 || products.front().c.columns == 0) return;
  Uses uses;
  for (const Product& product : products) product.locate(stream->device, uses);
  const auto run = [products, flaw = machine().settings.flaw] {
    for (const Product& product : products) product.run(flaw);
  };
  enqueue(stream, {.run = run, .uses = std::move(uses)});
  ++machine().counts.gemms;
  machine().counts.tf32_gemms += tf32 && products.front().a.type == ElementType::Float32;
}

/// Any of cuBLASLt's descriptors. What it was made with is kept as attributes too.
struct LtObject : Object {
  static constexpr const char* kName = "cuBLASLt descriptor";
  std::map<int, int64_t> attributes;
};

cublasStatus_t blas_code(const Rejection& rejection) {
  if (rejection.fault == Fault::Value) return CUBLAS_STATUS_INVALID_VALUE;
  if (rejection.fault == Fault::Handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  return rejection.fault == Fault::Usage ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_NOT_SUPPORTED;
}

template <typename Body>
cublasStatus_t blas_call(const char* name, cublasHandle_t handle, Body body) {
  return enter(name, blas_code, [&] {
    body(*current_handle<BlasHandle>(handle));
    return CUBLAS_STATUS_SUCCESS;
  });
}

template <typename Body>
cublasStatus_t lt_call(Body body) {
  return enter("cuBLASLt", blas_code, [&] {
    body();
    return CUBLAS_STATUS_SUCCESS;
  });
}

template <typename Handle>
cublasStatus_t lt_create(Handle* handle, const std::map<int, int64_t>& attributes) {
  return lt_call([&] {
    create(handle, std::make_shared<LtObject>());
    lookup<LtObject>(*handle)->attributes = attributes;
  });
}

cublasStatus_t lt_destroy(const void* handle) {
  return lt_call([&] { destroy<LtObject>(handle); });
}

cublasStatus_t lt_set(const void* handle, int attribute, const void* value, size_t bytes, size_t expected) {
  return lt_call([&] {
    require(bytes == expected, Fault::Value, "attribute ", attribute, " has ", expected, " bytes, not ", bytes);
    std::memcpy(&(lookup<LtObject>(handle)->attributes[attribute] = 0), value, bytes);
  });
}

Matrix lt_matrix(const char* name, const void* data, cublasLtMatrixLayout_t layout, int64_t operation) {
  auto& set = lookup<LtObject>(layout)->attributes;
  const bool plain = operation == CUBLAS_OP_N;
  require(reinterpret_cast<uintptr_t>(data) % 16 == 0, Fault::Value, name, " is not aligned as the algorithm expects");
  return matrix(name, data, static_cast<cudaDataType_t>(set[CUBLASLT_MATRIX_LAYOUT_TYPE]),
                set[plain ? CUBLASLT_MATRIX_LAYOUT_ROWS : CUBLASLT_MATRIX_LAYOUT_COLS],
                set[plain ? CUBLASLT_MATRIX_LAYOUT_COLS : CUBLASLT_MATRIX_LAYOUT_ROWS], set[CUBLASLT_MATRIX_LAYOUT_LD],
                static_cast<cublasOperation_t>(operation));
}

}  // namespace

extern "C" {

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return enter("cublasCreate", blas_code, [&] {
    if (!has_gpu()) return CUBLAS_STATUS_NOT_INITIALIZED;
    require_no_ban();
    create(handle, std::make_shared<BlasHandle>());
    return CUBLAS_STATUS_SUCCESS;
  });
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  return blas_call("cublasDestroy", handle, [&](BlasHandle&) {
    require_no_ban();
    destroy<BlasHandle>(handle);
  });
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return blas_call("cublasSetStream", handle, [&](BlasHandle& blas) {
    blas.set_stream(stream);
    blas.workspace_discarded = blas.workspace_bytes > 0;
  });
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t bytes) {
  return blas_call("cublasSetWorkspace", handle, [&](BlasHandle& blas) {
    require(reinterpret_cast<uintptr_t>(workspace) % 256 == 0, Fault::Value, "the workspace must be 256-byte aligned");
    if (bytes > 0) locate_on(blas.device, {workspace, bytes}, "the workspace");
    blas.workspace = static_cast<char*>(workspace);
    blas.workspace_bytes = bytes;
    blas.workspace_discarded = false;
  });
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return blas_call("cublasSetMathMode", handle, [&](BlasHandle& blas) {
    const int base = mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    require(base == CUBLAS_DEFAULT_MATH || base == CUBLAS_PEDANTIC_MATH || base == CUBLAS_TF32_TENSOR_OP_MATH,
            Fault::Unsupported, "math mode ", base, " is not modelled");
    blas.tf32 = base == CUBLAS_TF32_TENSOR_OP_MATH;
  });
}

cublasStatus_t cublasGemmStridedBatchedEx_64(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb,
                                             int64_t m, int64_t n, int64_t k, const void* alpha, const void* a,
                                             cudaDataType a_type, int64_t lda, long long a_step, const void* b,
                                             cudaDataType b_type, int64_t ldb, long long b_step, const void* beta,
                                             void* c, cudaDataType c_type, int64_t ldc, long long c_step, int64_t count,
                                             cublasComputeType_t compute, cublasGemmAlgo_t /*algorithm*/) {
  return blas_call("a product of cuBLAS's", handle, [&](BlasHandle& blas) {
    const auto stream = open_stream(blas.stream);
    require(!blas.workspace_discarded, Fault::Usage, "cublasSetStream discarded the workspace; set it afterwards");
    const auto after = [](const void* first, int64_t elements, cudaDataType type) {
      return static_cast<const char*>(first) + elements * (type == CUDA_R_16BF ? 2 : 4);
    };
    std::vector<Product> products;
    for (int64_t i = 0; i < count; ++i) {
      products.push_back({matrix("A", after(a, i * a_step, a_type), a_type, m, k, lda, transa),
                          matrix("B", after(b, i * b_step, b_type), b_type, k, n, ldb, transb),
                          matrix("C", after(c, i * c_step, c_type), c_type, m, n, ldc, CUBLAS_OP_N),
                          host_scalar(alpha, "alpha"),
                          host_scalar(beta, "beta"),
                          {blas.workspace, blas.workspace_bytes}});
    }
    submit(products, stream, blas.tf32 || compute == CUBLAS_COMPUTE_32F_FAST_TF32);
  });
}

cublasStatus_t cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int64_t m,
                               int64_t n, int64_t k, const void* alpha, const void* a, cudaDataType a_type, int64_t lda,
                               const void* b, cudaDataType b_type, int64_t ldb, const void* beta, void* c,
                               cudaDataType c_type, int64_t ldc, cublasComputeType_t compute,
                               cublasGemmAlgo_t algorithm) {
  return cublasGemmStridedBatchedEx_64(handle, transa, transb, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0,
                                       beta, c, c_type, ldc, 0, 1, compute, algorithm);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* made, cublasComputeType_t compute,
                                        cudaDataType_t /*scale*/) {
  return lt_create(made, {{CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, compute}});
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* made, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
  return lt_create(made, {{CUBLASLT_MATRIX_LAYOUT_TYPE, type},
                          {CUBLASLT_MATRIX_LAYOUT_ROWS, rows},
                          {CUBLASLT_MATRIX_LAYOUT_COLS, columns},
                          {CUBLASLT_MATRIX_LAYOUT_LD, leading}});
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* made) { return lt_create(made, {}); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) { return lt_destroy(handle); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) { return lt_destroy(handle); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) { return lt_destroy(handle); }

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  const bool is_wide = attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER ||
                       attribute == CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER ||
                       attribute == CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD;
  return lt_set(handle, attribute, value, bytes, is_wide ? 8 : 4);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute, const void* value,
                                                    size_t bytes) {
  return lt_set(handle, attribute, value, bytes, attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t /*product*/,
                                              cublasLtMatrixLayout_t /*a*/, cublasLtMatrixLayout_t /*b*/,
                                              cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t /*d*/,
                                              cublasLtMatmulPreference_t /*wishes*/, int /*wanted*/,
                                              cublasLtMatmulHeuristicResult_t* /*results*/, int* found) {
  return lt_call([&] {
    current_handle<BlasHandle>(handle);
    *found = 1;
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* /*algorithm*/, void* workspace, size_t bytes,
                              cudaStream_t stream) {
  return lt_call([&] {
    current_handle<BlasHandle>(handle);
    require(c_layout == d_layout, Fault::Unsupported, "C and D that lie differently are not modelled");
    auto& set = lookup<LtObject>(description)->attributes;
    Product product{lt_matrix("A", a, a_layout, set[CUBLASLT_MATMUL_DESC_TRANSA]),
                    lt_matrix("B", b, b_layout, set[CUBLASLT_MATMUL_DESC_TRANSB]),
                    lt_matrix("D", d, d_layout, CUBLAS_OP_N),
                    host_scalar(alpha, "alpha"),
                    host_scalar(beta, "beta"),
                    {workspace, bytes}};
    require(product.a.rows == product.c.rows && product.a.columns == product.b.rows &&
                product.b.columns == product.c.columns,
            Fault::Value, "the sizes do not fit");
    if ((set[CUBLASLT_MATMUL_DESC_EPILOGUE] & CUBLASLT_EPILOGUE_BIAS) != 0)
      std::memcpy(&product.bias, &set[CUBLASLT_MATMUL_DESC_BIAS_POINTER], sizeof product.bias);
    product.relu = (set[CUBLASLT_MATMUL_DESC_EPILOGUE] & CUBLASLT_EPILOGUE_RELU) != 0;
    if (c != d) product.addend = lt_matrix("C", c, c_layout, CUBLAS_OP_N).data;
    product.is_gelu_gradient = set[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_DGELU;
    if (product.is_gelu_gradient ||
        (set[CUBLASLT_MATMUL_DESC_EPILOGUE] & CUBLASLT_EPILOGUE_GELU_AUX) == CUBLASLT_EPILOGUE_GELU_AUX) {
      const int64_t leading = set[CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD];
      require(leading % 8 == 0 && leading == product.c.leading, Fault::Value, "GELU's input has rows of ", leading);
      std::memcpy(&product.gelu_input, &set[CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER], sizeof product.gelu_input);
    }
    submit({product}, open_stream(stream), set[CUBLASLT_MATMUL_DESC_COMPUTE_TYPE] == CUBLAS_COMPUTE_32F_FAST_TF32);
    ++machine().counts.fused_gemms;
  });
}

const char* cublasGetStatusString(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS:
      return "success";
    case CUBLAS_STATUS_NOT_INITIALIZED:
      return "the library was not initialized";
    case CUBLAS_STATUS_INVALID_VALUE:
      return "an unsupported value or parameter was passed to the function";
    case CUBLAS_STATUS_EXECUTION_FAILED:
      return "the function failed to launch on the GPU";
    case CUBLAS_STATUS_NOT_SUPPORTED:
      return "the requested functionality is not supported";
    default:
      return "<unknown>";
  }
}

}  // extern "C"
