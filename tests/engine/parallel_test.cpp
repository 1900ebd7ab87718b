#include "engine/core/parallel.h"

#include <atomic>
#include <latch>
#include <thread>

#include "ops/kernels/gemm.h"
#include "ops/kernels/gemm_turns.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"

namespace soybean {
namespace {

class WithThreads {
 public:
  explicit WithThreads(int threads) { set_thread_count(threads); }
  WithThreads(const WithThreads&) = delete;
  WithThreads& operator=(const WithThreads&) = delete;
  ~WithThreads() { set_thread_count(before_); }

 private:
  int before_ = thread_count();
};

TEST_CASE("a loop gives each item to one thread, and a loop inside it stays there", "[engine]") {
  for (const int threads : {1, 2, 5}) {
    const WithThreads with(threads);
    for (const int64_t count : {0, 1, 3, 1000}) {
      CAPTURE(threads, count);
      std::vector<int> visits(count);
      const auto visit = [&](Range part) {
        for (int64_t i = part.begin; i < part.end; ++i) visits[i] += count > 1 ? thread_count() : 1;
      };
      parallel_for(count, 1 << 20, visit);
      parallel_for_balanced(count, 1 << 20, visit);
      // The second of two long ones goes the other way.
      parallel_for_balanced(count, 1 << 20, visit);
      CHECK(visits == std::vector<int>(count, 3));
    }
  }
}

TEST_CASE("a thread takes over what a stalled neighbour has not started", "[engine]") {
  const WithThreads with(2);
  constexpr int64_t kItems = 8;
  std::latch rest(kItems - 1);
  std::latch stalled(1);
  std::array<int64_t, 2> taken = {};
  parallel_run_balanced(2, kItems, 1 << 20, [&](int thread, Range part) {
    taken[thread] += part.size();
    if (thread == 1) {
      stalled.count_down();
      rest.wait();
    } else {
      stalled.wait();
      rest.count_down(part.size());
    }
  });
  CHECK(taken == std::array<int64_t, 2>{kItems - 1, 1});
}

TEST_CASE("a product's rows get their blocks in order, whoever takes them", "[engine]") {
  constexpr int64_t kBlocks = 6;
  constexpr int64_t kUnits = 5;
  const WithThreads with(2);
  for (int round = 0; round < 100; ++round) {
    GemmTurns turns;
    std::vector<std::vector<int64_t>> seen(kUnits);
    parallel_run(2, [&](int side) {
      turns.take(side == 1, kBlocks, kUnits, [&](int64_t block, int64_t unit, bool /*is_new_block*/) {
        if ((block + unit + side + round) % 3 == 0) std::this_thread::sleep_for(std::chrono::microseconds(20));
        seen[unit].push_back(block);
      });
    });
    REQUIRE(seen == std::vector<std::vector<int64_t>>(kUnits, {0, 1, 2, 3, 4, 5}));
  }
}

TEST_CASE("threads that help each other give a product the same bits each time", "[engine]") {
  const WithThreads with(3);
  const Gemm gemm = Gemm::dense(150, 130, 900, false, false);
  const std::vector<float> a = gaussian({gemm.m, gemm.k}, 1).values;
  const std::vector<float> b = gaussian({gemm.k, gemm.n}, 2).values;
  const auto product = [&] {
    std::vector<float> c(gemm.m * gemm.n);
    cpu_gemm(gemm, a.data(), b.data(), c.data());
    return c;
  };
  const std::vector<float> first = product();
  for (int round = 0; round < 5; ++round) CHECK(std::ranges::equal(product(), first));
}

}  // namespace
}  // namespace soybean
