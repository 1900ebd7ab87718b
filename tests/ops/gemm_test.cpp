#include "ops/kernels/gemm.h"

#include <bit>
#include <cmath>
#include <map>

#include "engine/core/instructions.h"
#include "engine/core/parallel.h"
#include "engine/device/cpu/cpu_stream.h"
#include "ops/kernels/gemm_part.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"

namespace soybean {
namespace {

/// With gaps between the rows of all three, which must be neither used nor changed.
void check_product(const Shape& sizes, bool a_transposed, bool b_transposed, bool accumulate) {
  Gemm gemm = Gemm::dense(sizes[0], sizes[1], sizes[2], a_transposed, b_transposed);
  gemm.accumulate = accumulate;
  const auto with_gaps = [](int64_t rows, int64_t& stride, uint64_t seed, float gap) {
    std::vector<float> values = gaussian({rows, ++stride}, seed).values;
    for (int64_t row = 1; row <= rows; ++row) values[row * stride - 1] = gap;
    return values;
  };
  const std::vector<float> a = with_gaps(a_transposed ? gemm.k : gemm.m, gemm.a_stride, 1, NAN);
  const std::vector<float> b = with_gaps(b_transposed ? gemm.n : gemm.k, gemm.b_stride, 2, NAN);
  std::vector<float> c = with_gaps(gemm.m, gemm.c_stride, 3, 9);
  std::vector<double> expected(c.begin(), c.end());
  for (int64_t i = 0; i < gemm.m; ++i) {
    for (int64_t j = 0; j < gemm.n; ++j) {
      double sum = accumulate ? c[i * gemm.c_stride + j] : 0;
      for (int64_t k = 0; k < gemm.k; ++k) {
        sum += static_cast<double>(a[a_transposed ? k * gemm.a_stride + i : i * gemm.a_stride + k]) *
               b[b_transposed ? j * gemm.b_stride + k : k * gemm.b_stride + j];
      }
      expected[i * gemm.c_stride + j] = sum;
      if (!accumulate) c[i * gemm.c_stride + j] = NAN;
    }
  }
  cpu_gemm(gemm, a.data(), b.data(), c.data());
  CHECK(relative_error(c, expected) < 1e-6);
}

/// Small whole numbers make every sum exact, in whatever order it is taken.
void check_bfloat16_product(const Shape& sizes, bool a_transposed, bool b_transposed, bool has_chain) {
  Gemm gemm = Gemm::dense(sizes[0], sizes[1], sizes[2], a_transposed, b_transposed);
  const auto whole_numbers = [](int64_t rows, int64_t stride, uint64_t seed, bool has_gaps) {
    std::vector<float> values = gaussian({rows, stride}, seed).values;
    for (float& value : values) value = std::round(4 * value);
    for (int64_t row = 1; row <= rows && has_gaps; ++row) values[row * stride - 1] = NAN;
    return values;
  };
  const auto narrow = [](const std::vector<float>& values) {
    return std::vector<BFloat16>(values.begin(), values.end());
  };
  const std::vector<float> a = whole_numbers(a_transposed ? gemm.k : gemm.m, ++gemm.a_stride, 1, true);
  const std::vector<float> b = whole_numbers(b_transposed ? gemm.n : gemm.k, ++gemm.b_stride, 2, true);
  const std::vector<float> added = whole_numbers(gemm.m, gemm.n, 3, false);
  std::vector<float> expected(added.size());
  cpu_gemm(gemm, a.data(), b.data(), expected.data());
  for (size_t i = 0; i < expected.size(); ++i)
    expected[i] = static_cast<float>(BFloat16(static_cast<float>(BFloat16(expected[i])) + (has_chain ? added[i] : 0)));

  gemm.type = ElementType::BFloat16;
  const Chain chain = has_chain ? Chain{{}, 0, 2}.then({ChainStep::Kind::Add}) : Chain();
  const std::array inputs = {narrow(a), narrow(b), narrow(added)};
  // Where matrix units take the first, the second still has to be right for a build without oneDNN.
  for (const std::unique_ptr<Kernel>& kernel : {cpu_gemm_kernel(gemm, chain), own_gemm_kernel(gemm, chain)}) {
    if (kernel == nullptr) continue;
    std::vector<BFloat16> c(expected.size(), BFloat16(NAN));
    std::vector<std::byte> workspace(kernel->workspace_bytes(), std::byte{0xFF});
    InlineStream stream;
    KernelArgs args;
    for (size_t i = 0; i < inputs.size(); ++i) args.inputs[i] = reinterpret_cast<const float*>(inputs[i].data());
    args.outputs[0] = reinterpret_cast<float*>(c.data());
    args.workspace = workspace.data();
    args.stream = &stream;
    kernel->run(args);
    CHECK(std::ranges::equal(c, expected, {}, [](BFloat16 value) { return static_cast<float>(value); }));
  }
}

void check_stored_product(Gemm gemm, const StoredSample& b, Kernel& kernel) {
  with_floating_type(gemm.type, [&]<typename T>(T) {
    const auto widened = [](const std::vector<T>& values) { return std::vector<float>(values.begin(), values.end()); };
    const std::vector<float> drawn = gaussian({gemm.m, gemm.k}, 1).values;
    const std::vector<T> a(drawn.begin(), drawn.end());
    std::vector<T> c(gemm.m * gemm.n, T(NAN));
    std::vector<std::byte> workspace(kernel.workspace_bytes(), std::byte{0xFF});
    InlineStream stream;
    kernel.run(
        {{{reinterpret_cast<const float*>(a.data()), b.stored.values.data()}, {reinterpret_cast<float*>(c.data())}},
         workspace.data(),
         {},
         &stream});
    std::vector<float> expected(c.size());
    cpu_gemm(Gemm::dense(gemm.m, gemm.n, gemm.k, false, gemm.b_transposed), widened(a).data(), b.values.values.data(),
             expected.data());
    CHECK(relative_error(widened(c), {expected.begin(), expected.end()}) < (sizeof(T) == 4 ? 1e-6 : 6e-3));
  });
}

/// Of small whole numbers, whose sums are exact.
template <typename T>
void check_sum_of_products(const std::array<Gemm, 2>& gemms) {
  const std::unique_ptr<Kernel> kernel = own_gemm_kernel(gemms[0], {}, gemms[1]);
  if (kernel == nullptr) return;
  std::vector<float> expected(gemms[0].m * gemms[0].n);
  std::vector<std::vector<T>> inputs;
  for (Gemm gemm : gemms) {
    std::array factors = {gaussian({gemm.m, gemm.k}, 1).values, gaussian({gemm.k, gemm.n}, 2).values};
    for (std::vector<float>& factor : factors) {
      for (float& value : factor) value = std::round(2 * value);
      inputs.emplace_back(factor.begin(), factor.end());
    }
    gemm.type = ElementType::Float32;
    gemm.accumulate = true;
    cpu_gemm(gemm, factors[0].data(), factors[1].data(), expected.data());
  }
  std::vector<T> c(expected.size(), T(NAN));
  std::vector<std::byte> workspace(kernel->workspace_bytes(), std::byte{0xFF});
  KernelArgs args;
  for (size_t i = 0; i < inputs.size(); ++i) args.inputs[i] = reinterpret_cast<const float*>(inputs[i].data());
  args.outputs[0] = reinterpret_cast<float*>(c.data());
  args.workspace = workspace.data();
  kernel->run(args);
  CHECK(
      std::ranges::equal(c, expected, [](T a, float b) { return static_cast<float>(a) == static_cast<float>(T(b)); }));
}

std::vector<Shape> edge_sizes() {
  return {{1, 1, 1},       {3, 17, 2},     {13, 33, 15},    {8, 64, 16},     {109, 5, 385},
          {25, 1100, 371}, {19, 21, 3001}, {205, 70, 61},   {5, 515, 1031},  {35, 523, 3301},
          {365, 371, 3},   {64, 131, 199}, {77, 1237, 130}, {128, 129, 1601}};
}

TEST_CASE("kernels run in the instruction set that is reported, whatever limits it", "[fast-conv]") {
  const std::map<std::string_view, std::string_view> names = {{"AVX3", "AVX-512"},  {"AVX2", "AVX2"},
                                                              {"SSE4", "SSE4"},     {"NEON", "128-bit"},
                                                              {"EMU128", "scalar"}, {"SCALAR", "scalar"}};
  CHECK(names.at(dispatched_target()) == instruction_set_name());
}

TEST_CASE("a product is right at the edges of its vectors, panels, blocks and threads", "[fast-conv]") {
  const int before = thread_count();
  for (const Shape& sizes : edge_sizes()) {
    for (unsigned kind = 0; kind < 8; ++kind) {
      CAPTURE(sizes, kind);
      set_thread_count(kind % 3 == 0 ? 1 : 2 + static_cast<int>(kind % 3));
      check_product(sizes, (kind & 1U) != 0, (kind & 2U) != 0, (kind & 4U) != 0);
    }
  }
  set_thread_count(before);
}

TEST_CASE("a product of bfloat16s is summed in float32 and rounded once", "[fast-conv]") {
  const int before = thread_count();
  for (const Shape& sizes : edge_sizes()) {
    for (unsigned kind = 0; kind < 8; ++kind) {
      CAPTURE(sizes, kind);
      set_thread_count(kind % 3 == 0 ? 1 : 2 + static_cast<int>(kind % 3));
      check_bfloat16_product(sizes, (kind & 1U) != 0, (kind & 2U) != 0, (kind & 4U) != 0);
    }
  }
  set_thread_count(before);
}

TEST_CASE("two products are summed in one pass, however each lies", "[fast-conv]") {
  const int before = thread_count();
  for (const Shape& sizes : std::vector<Shape>{{1, 1, 2, 1},
                                               {13, 33, 40, 7},
                                               {205, 530, 801, 16},
                                               {19, 21, 3001, 4},
                                               {70, 535, 1031, 33},
                                               {128, 131, 300, 128}}) {
    for (unsigned kind = 0; kind < 8; ++kind) {
      CAPTURE(sizes, kind);
      set_thread_count(1 + static_cast<int>(kind % 3));
      const ElementType type = kind < 4 ? ElementType::Float32 : ElementType::BFloat16;
      const std::array gemms = {Gemm::dense(sizes[0], sizes[1], sizes[2], false, (kind & 1U) != 0, type),
                                Gemm::dense(sizes[0], sizes[1], sizes[3], false, (kind & 2U) != 0, type)};
      REQUIRE(can_add_to(gemms[0], gemms[1]));
      with_floating_type(type, [&]<typename T>(T) { check_sum_of_products<T>(gemms); });
    }
  }
  set_thread_count(before);
}

TEST_CASE("a product widens a B of 16 or 4 bits as it packs it", "[fast-conv]") {
  const int before = thread_count();
  int threads = 0;
  for (const Shape& sizes :
       std::vector<Shape>{{1, 1, 1}, {3, 24, 40}, {13, 64, 192}, {109, 1120, 96}, {35, 576, 1600}}) {
    for (const ElementType stored : {ElementType::BFloat16, ElementType::Float16, ElementType::Int32}) {
      for (unsigned kind = 0; kind < (stored == ElementType::Int32 ? 4 : 2); ++kind) {
        CAPTURE(sizes, name_of(stored), kind);
        set_thread_count(1 + threads++ % 3);
        Gemm gemm = Gemm::dense(sizes[0], sizes[1], sizes[2], false, (kind & 1U) != 0,
                                kind < 2 ? ElementType::Float32 : ElementType::BFloat16);
        const StoredSample b(gemm.b_storage().shape(), stored, 2);
        gemm.b_stored = b.form;
        check_stored_product(gemm, b, *cpu_gemm_kernel(gemm));
      }
    }
  }
  set_thread_count(before);
}

TEST_CASE("float16 has each of its values, and rounds a tie to the even one", "[fast-conv]") {
  CHECK(static_cast<float>(Float16(65504.0F)) == 65504);
  CHECK(static_cast<float>(Float16(-65520.0F)) == -INFINITY);
  CHECK(static_cast<float>(Float16(0x1p-24F)) == 0x1p-24F);
  CHECK(std::isnan(static_cast<float>(Float16(NAN))));
  int wrong = 0;
  for (uint16_t bits = 0; bits < 0x7bff; ++bits) {
    const auto value = static_cast<float>(std::bit_cast<Float16>(bits));
    const auto next = static_cast<float>(std::bit_cast<Float16>(static_cast<uint16_t>(bits + 1)));
    wrong +=
        Float16(value).bits != bits || next <= value || Float16((value + next) / 2).bits != bits + bits % 2 ? 1 : 0;
  }
  CHECK(wrong == 0);
}

TEST_CASE("strips give each element of a product once", "[fast-conv]") {
  const int before = thread_count();
  for (const Shape& sizes :
       std::vector<Shape>{{1, 1, 1}, {29, 2 * kStripColumns + 7, 5}, {50, kStripColumns, kThinRows}}) {
    CAPTURE(sizes);
    set_thread_count(3);
    const Gemm gemm = Gemm::dense(sizes[0], sizes[1], sizes[2], true, false);
    const std::vector<float> a = gaussian({gemm.k, gemm.m}, 1).values;
    const std::vector<float> b = gaussian({gemm.k, gemm.n}, 2).values;
    std::vector<float> whole(gemm.m * gemm.n);
    std::vector<float> sums(whole.size());
    cpu_gemm(gemm, a.data(), b.data(), whole.data());
    const auto take = [&](int64_t row, Range columns, const float* values) {
      for (int64_t i = 0; i < columns.size(); ++i) sums[row * gemm.n + columns.begin + i] += values[i];
    };
    const std::array<const float*, 1> fetched = {sums.data()};
    cpu_gemm_by_strips(gemm, a.data(), b.data(), {fetched, take});
    CHECK(relative_error(sums, std::vector<double>(whole.begin(), whole.end())) < 1e-6);
  }
  set_thread_count(before);
}

}  // namespace
}  // namespace soybean
