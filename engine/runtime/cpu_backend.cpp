#include <numeric>

#include "engine/comm/across_ranks.h"
#include "engine/comm/local_network.h"
#include "engine/core/error.h"
#include "engine/core/text.h"
#include "engine/device/cpu/cpu_device.h"
#include "engine/device/host.h"
#include "engine/runtime/backend.h"

namespace soybean {
namespace {

class CpuBackend final : public Backend {
 public:
  // Rounding up keeps every core busy: the workers have equal work, so the one with the fewest threads sets the pace.
  CpuBackend(int each, int threads, std::shared_ptr<Job> job)
      : job_(std::move(job)),
        each_(each),
        threads_(threads > 0 ? threads : static_cast<int>(divide_up(available_cores(), each))),
        network_(each) {}

  Job& job() const override { return *job_; }
  int workers() const override { return each_ * job_->size(); }
  std::string description() const override {
    return fmt::format("{} with {}{}{}", plural(workers(), "CPU worker"), plural(threads_, "thread"),
                       workers() > 1 ? " each" : "", job_->in_words());
  }
  bool shares_memory() const override { return true; }
  int steps_in_flight() const override { return 1; }

  void require_memory(const std::vector<int64_t>& bytes) override {
    const Range ranks = job_->neighbours();
    const int64_t needed =
        std::accumulate(bytes.begin() + ranks.begin * each_, bytes.begin() + ranks.end * each_, int64_t{0});
    const int64_t available = available_memory();
    if (needed <= available) return;
    throw InputError("this run needs {} of memory for {}, but {} is available", format_bytes(needed),
                     plural(ranks.size() * each_, "worker"), format_bytes(available));
  }

  std::unique_ptr<Device> open(int /*worker*/) override { return make_cpu_device(threads_); }

  std::unique_ptr<Communicator> connect(int worker, Device& device, const Connections& /*connections*/) override {
    std::unique_ptr<Communicator> local = network_.connect(worker % each_, device);
    return job_->size() == 1 ? std::move(local) : connect_across_ranks(*job_, each_, worker, device, std::move(local));
  }

  void abort() override {
    if (job_->size() > 1) job_->abandon();
    network_.abort();
  }

 private:
  std::shared_ptr<Job> job_;
  int each_;
  int threads_;
  LocalNetwork network_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(int workers, int threads, std::shared_ptr<Job> job) {
  return std::make_unique<CpuBackend>(workers, threads, std::move(job));
}

}  // namespace soybean
