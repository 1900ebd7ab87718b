#include <unistd.h>
#include <cstdlib>
#include <filesystem>

#include "ops/ops.h"
#include "tests/cuda/strict_backend.h"
#include "tests/support/catch.h"
#include "tests/support/log_lines.h"
#include "tests/support/samples.h"
#include "tests/support/thread_job.h"
#include "train/self_test/self_test.h"
#include "train/session.h"

namespace soybean {
namespace {

/// A user who has run nothing yet.
class FreshCache {
 public:
  FreshCache() { setenv("XDG_CACHE_HOME", folder_.c_str(), 1); }
  FreshCache(const FreshCache&) = delete;
  FreshCache& operator=(const FreshCache&) = delete;
  ~FreshCache() {
    unsetenv("XDG_CACHE_HOME");
    unsetenv("SOYBEAN_SELF_TEST");
    std::filesystem::remove_all(folder_);
  }

 private:
  std::filesystem::path folder_ = std::filesystem::temp_directory_path() / fmt::format("soybean-cache-{}", getpid());
};

/// Trains a step of a model that has few of the self-test's kernels, as a user's program would.
void train_on(const standin::Settings& machine, const std::string& devices, const char* precision = "fp32") {
  standin::reset(machine);
  const auto model = [](Builder& builder) {
    builder.layer("fc");
    builder.loss(mean(linear(builder.input("x", {4}), builder.parameter("weight", {3, 4}, 1))));
  };
  SessionSettings settings;
  settings.devices.devices = devices;
  settings.devices.precision = precision;
  settings.recipe.batch = 4;
  const HostTensor x = gaussian({4, 4}, 1);
  Session(model, settings).step({{"x", x}}, 0.1);
}

TEST_CASE("sound GPUs pass the self-test, which is remembered for those cards and libraries", "[cuda]") {
  const FreshCache cache;
  standin::Settings machine = roomy_gpus(1);
  const auto tests_in = [&](const std::string& devices, const char* precision = "fp32") {
    const LogLines log;
    train_on(machine, devices, precision);
    CHECK(standin::take_violations().empty());
    return std::pair(log.count("Testing SoyBean's kernels"), log.count("Testing the transfers"));
  };
  CHECK(tests_in("cuda:0") == std::pair(1, 0));
  CHECK(tests_in("cuda:1") == std::pair(0, 0));
  CHECK(tests_in("cuda:0,1,2", "bf16") == std::pair(1, 1));
  CHECK(tests_in("cuda:0,1,2", "bf16") == std::pair(0, 0));
  CHECK(tests_in("cuda:0,0") == std::pair(0, 1));
  machine.compute_capability = 90;
  CHECK(tests_in("cuda:0") == std::pair(1, 0));
  machine.nccl_version += 1;
  CHECK(tests_in("cuda:0,1,2") == std::pair(1, 1));
  setenv("SOYBEAN_SELF_TEST", "always", 1);
  CHECK(tests_in("cuda:0") == std::pair(1, 0));
  setenv("SOYBEAN_SELF_TEST", "0", 1);
  CHECK_FAILS(InputError, "must be always or never", tests_in("cuda:0"));
}

TEST_CASE("a wrong kernel stops the run before any training, with a report, and is not remembered", "[cuda]") {
  const FreshCache cache;
  standin::Settings machine = roomy_gpus(2);
  for (const char* body :
       {"NormGradientBody", "ScoreSums", "KeyLabels", "PieceSums", "RunSums", "GradientSquares", "DropoutBody",
        "TurnBody", "PoolGradientBody", "MomentSums", "LabelScores", "WidenBody", "StoredGatherBody"}) {
    CAPTURE(body);
    machine.idle_kernel = body;
    CHECK_FAILS(RunError, "differs from the CPU's", train_on(machine, "cuda:0"));
  }
  machine.idle_kernel = "";
  machine.flaw = standin::Settings::Flaw::SkewsProducts;
  for (const char* line :
       {"nothing was trained", "\nbuild: SoyBean ", "\nlibraries: CUDA ", "\ndriver: for CUDA ",
        "\nGPU 0: Stand-in A100-SXM4-80GB of compute capability 8.0", "\nfault: GPU 0, the transformer in fp32"})
    CHECK_FAILS(RunError, line, train_on(machine, "cuda:0", "bf16"));
  setenv("SOYBEAN_SELF_TEST", "never", 1);
  CHECK_NOTHROW(train_on(machine, "cuda:0"));
}

TEST_CASE("a convolution that cuDNN refuses in the self-test does not stop a model without one", "[cuda]") {
  const FreshCache cache;
  standin::Settings machine = roomy_gpus(4);
  machine.most_images = 0;
  const LogLines log;
  for (int run = 0; run < 2; ++run) train_on(machine, "cuda:0");
  CHECK(log.count("The self-test could not run on GPU 0, the convolutional network") == 2);
  CHECK_FALSE(log.has("Attention"));
}

TEST_CASE("a wrong collective stops every rank with the same report", "[cuda]") {
  const FreshCache cache;
  standin::Settings machine = roomy_gpus(3);
  machine.flaw = standin::Settings::Flaw::DropsAddend;
  standin::reset(machine);
  const LogLines log;
  auto ranks = ThreadJob::run({"a", "a"}, [](const std::shared_ptr<Job>& job) {
    DeviceSettings settings;
    settings.devices = fmt::format("cuda:{}", job->rank());
    return make_tested_backend(Devices(settings, job))->workers();
  });
  for (auto& rank : ranks) CHECK_FAILS(RunError, "fault: all-reduce of bfloat16 among 2 workers: element", rank.get());
}

}  // namespace
}  // namespace soybean
