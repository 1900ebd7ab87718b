#include "tests/cuda/strict_backend.h"

#include <cstdlib>
#include <numeric>
#include <optional>

#include "engine/device/cuda/cuda_context.h"
#include "engine/device/cuda/cuda_stream.h"
#include "tests/support/backend_under_test.h"
#include "tests/support/catch.h"
#include "tests/support/forwarding_backend.h"

namespace soybean {
namespace {

class BanningCommunicator final : public Communicator {
 public:
  explicit BanningCommunicator(std::unique_ptr<Communicator> inner) : inner_(std::move(inner)) {}

  void collective(CollectiveKind collective, std::span<const int> group, ConstElementPointer source,
                  ElementPointer target, int64_t count, Stream& stream) override {
    inner_->collective(collective, group, source, target, count, stream);
  }
  void exchange(std::span<const Message> sends, std::span<const Message> receives, Stream& stream) override {
    inner_->exchange(sends, receives, stream);
  }
  // New programs may allocate, since no step is under way.
  void extend(const Connections& connections) override {
    ban_.reset();
    inner_->extend(connections);
  }
  void supervise(FunctionRef<void()> queue) override { inner_->supervise(queue); }

  // The end of the first step is the first point that is sure to come after all preparation.
  void await(Event& event) override {
    if (!ban_) ban_.emplace();
    inner_->await(event);
  }

  int64_t bytes_moved() const override { return inner_->bytes_moved(); }
  void halt() noexcept override {
    ban_.reset();
    inner_->halt();
  }

 private:
  std::unique_ptr<Communicator> inner_;
  std::optional<standin::AllocationBan> ban_;
};

class BanningBackend : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  std::unique_ptr<Communicator> connect(int worker, Device& device, const Connections& connections) override {
    return std::make_unique<BanningCommunicator>(ForwardingBackend::connect(worker, device, connections));
  }
};

/// Fails the test if the stand-in rejected any call, or anything was not freed.
class AuditedBackend final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;
  ~AuditedBackend() override {
    const std::vector<std::string> violations = standin::take_violations();
    CAPTURE(violations);
    CHECK(violations.empty());
    CHECK(standin::counts().live_objects == 0);
  }
};

}  // namespace

standin::Settings roomy_gpus(uint64_t seed) {
  standin::Settings machine;
  machine.memory_bytes = int64_t{100} << 20U;
  machine.seed = seed;
  return machine;
}

std::vector<int> first_gpus(int count) {
  std::vector<int> gpus(count);
  std::iota(gpus.begin(), gpus.end(), 0);
  return gpus;
}

std::unique_ptr<Backend> make_standin_backend(const std::vector<int>& gpus, const CudaSettings& settings,
                                              const standin::Settings& machine) {
  standin::reset(machine);
  return std::make_unique<BanningBackend>(make_cuda_backend(gpus, settings));
}

void with_standin_context(const CudaSettings& settings, int64_t workspace_limit, FunctionRef<void(CudaContext&)> use) {
  standin::reset(roomy_gpus(1));
  {
    CudaStream stream(false);
    CudaContext context(stream, settings, workspace_limit, std::make_shared<Notices>());
    use(context);
  }
  const std::vector<std::string> violations = standin::take_violations();
  CAPTURE(violations);
  CHECK(violations.empty());
}

// Each back end gets a new order of work. With SOYBEAN_TEST_SHARED_GPUS set, workers share two GPUs and so copy
// from each other instead of using NCCL.
std::unique_ptr<Backend> make_backend_under_test(int workers) {
  static uint64_t seed = 0;
  std::vector<int> gpus = first_gpus(workers);
  if (std::getenv("SOYBEAN_TEST_SHARED_GPUS") != nullptr) {
    for (int& gpu : gpus) gpu = gpu % 3 / 2;
  }
  return std::make_unique<AuditedBackend>(make_standin_backend(gpus, {Precision::Fp32, true, 60}, roomy_gpus(++seed)));
}

std::vector<int> worker_counts_under_test() { return {1, 2, 3, 4, 8}; }

}  // namespace soybean
