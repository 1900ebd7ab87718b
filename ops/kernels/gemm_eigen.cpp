#include <Eigen/Core>

#include "engine/core/parallel.h"
#include "ops/kernels/gemm.h"

namespace soybean {
namespace {

template <int Order>
using MatrixView =
    Eigen::Map<const Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Order>, 0, Eigen::OuterStride<>>;

template <int AOrder, int BOrder>
void multiply(const Gemm& gemm, const float* a, const float* b, float* c) {  // NOLINT(readability-non-const-parameter)
  const MatrixView<AOrder> left(a, gemm.m, gemm.k, Eigen::OuterStride<>(gemm.a_stride));
  const MatrixView<BOrder> right(b, gemm.k, gemm.n, Eigen::OuterStride<>(gemm.b_stride));
  Eigen::Map<Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>, 0, Eigen::OuterStride<>> product(
      c, gemm.m, gemm.n, Eigen::OuterStride<>(gemm.c_stride));
  const bool by_rows = gemm.m >= gemm.n;
  parallel_for(by_rows ? gemm.m : gemm.n, (by_rows ? gemm.n : gemm.m) * gemm.k / 8, [&](Range part) {
    const Range rows = by_rows ? part : Range{0, gemm.m};
    const Range columns = by_rows ? Range{0, gemm.n} : part;
    auto block = product.block(rows.begin, columns.begin, rows.size(), columns.size());
    if (!gemm.accumulate) block.setZero();
    block.noalias() += left.middleRows(rows.begin, rows.size()) * right.middleCols(columns.begin, columns.size());
  });
}

}  // namespace

void cpu_gemm(const Gemm& gemm, const float* a, const float* b, float* c) {
  using Eigen::ColMajor;
  using Eigen::RowMajor;
  if (gemm.a_transposed) {
    (gemm.b_transposed ? multiply<ColMajor, ColMajor> : multiply<ColMajor, RowMajor>)(gemm, a, b, c);
  } else {
    (gemm.b_transposed ? multiply<RowMajor, ColMajor> : multiply<RowMajor, RowMajor>)(gemm, a, b, c);
  }
}

std::string cpu_library() { return "Eigen"; }

}  // namespace soybean
