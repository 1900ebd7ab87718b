#include "tests/cuda/strict_backend.h"
#include "tests/support/catch.h"
#include "tests/support/thread_job.h"
#include "tests/training/small_run.h"
#include "tiling/cost/traffic.h"
#include "tiling/plan/baselines.h"

namespace soybean {
namespace {

void reset_with_gpus(int gpus) {
  standin::Settings machine;
  machine.gpus = gpus;
  machine.memory_bytes = int64_t{2} << 30U;
  standin::reset(machine);
}

TEST_CASE("ranks share out a machine's GPUs, start NCCL together and give the one-worker step", "[cuda]") {
  for (const SmallModel& small : small_models()) {
    reset_with_gpus(5);
    const Plan plan = random_plan(*small.network.graph, {2, 2}, 3);
    auto ranks = ThreadJob::run({"a", "a"}, [&](const std::shared_ptr<Job>& job) {
      const std::vector<int> gpus = share_gpus(survey_gpus().gpus, *job);
      return std::pair(gpus, verify_model(small.model, plan, make_cuda_backend(gpus, {Precision::Fp32, true, 60}, job),
                                          small.weights, 1));
    });
    const auto [gpus, verification] = ranks[0].get();
    CHECK(gpus == std::vector{0, 1});
    CHECK(ranks[1].get().first == std::vector{2, 3});
    CHECK(verification.passed());
    CHECK(verification.bytes_sent == predict_traffic(*small.network.graph, plan).total);
    CHECK(standin::counts().nccl_bytes >= verification.bytes_sent);
    CHECK(standin::take_violations().empty());
  }
}

TEST_CASE("ranks of one GPU each replay their steps, transfers and all", "[cuda]") {
  for (const SmallModel& small : small_models()) {
    reset_with_gpus(3);
    const Plan plan = random_plan(*small.network.graph, {3}, 5);
    auto ranks = ThreadJob::run({"a", "a", "a"}, [&](const std::shared_ptr<Job>& job) {
      return verify_model(small.model, plan, make_cuda_backend({job->rank()}, {Precision::Fp32, true, 60}, job),
                          small.weights, 1);
    });
    const Verification verification = ranks[0].get();
    CHECK(verification.passed());
    CHECK(verification.bytes_sent == predict_traffic(*small.network.graph, plan).total);
    CHECK(standin::counts().graph_launches == 3 * 2);
    CHECK(standin::take_violations().empty());
  }
}

TEST_CASE("ranks divide only the GPUs that they both see on one machine", "[cuda]") {
  auto ranks = ThreadJob::run({"a", "a", "a", "b"}, [](const std::shared_ptr<Job>& job) {
    const std::string first = job->rank() == 1 ? "other" : "same";
    return share_gpus({{"", 0, "", first}, {"", 0, "", "second"}}, *job);
  });
  for (const int rank : {1, 3}) CHECK(ranks[rank].get() == std::vector{0, 1});
  CHECK(ranks[0].get() == std::vector{0});
  CHECK(ranks[2].get() == std::vector{1});
}

TEST_CASE("ranks refuse to share one GPU", "[cuda]") {
  reset_with_gpus(1);
  for (auto& rank : ThreadJob::run({"a", "a"}, [](const auto& job) { share_gpus(survey_gpus().gpus, *job); })) {
    CHECK_THROWS_AS(rank.get(), InputError);
  }
  for (auto& rank : ThreadJob::run({"a", "a"}, [](const auto& job) { make_cuda_backend({0}, {}, job); })) {
    CHECK_THROWS_AS(rank.get(), InputError);
  }
}

}  // namespace
}  // namespace soybean
