#include "engine/device/cpu/cpu_device.h"

#include <sys/mman.h>

#include <chrono>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/instructions.h"
#include "engine/core/parallel.h"
#include "engine/core/text.h"
#include "engine/device/cpu/cpu_stream.h"

namespace soybean {
namespace {

void flush_denormals() {
#ifdef __SSE__
  constexpr unsigned kFlushToZero = 0x8000;
  constexpr unsigned kDenormalsAreZero = 0x0040;
  _mm_setcsr(_mm_getcsr() | kFlushToZero | kDenormalsAreZero);
#endif
}

class CpuTimestamp final : public Timestamp {
 public:
  void set(Stream& /*stream*/) override { time_ = std::chrono::steady_clock::now(); }
  double seconds_since(const Timestamp& earlier) const override {
    return std::chrono::duration<double>(time_ - static_cast<const CpuTimestamp&>(earlier).time_).count();
  }

 private:
  std::chrono::steady_clock::time_point time_;
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : transfer_(threads) { prepare_cpu_thread(threads); }

  bool is_host() const override { return true; }

  Memory allocate(int64_t bytes) override {
    const auto length = static_cast<size_t>(std::max(bytes, kAlignment));
    void* pages = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr): the system's constant
      throw InputError("cannot allocate {}: {}. Lower --batch or use a smaller model.", format_bytes(bytes),
                       last_system_error());
    }
#ifdef MADV_HUGEPAGE
    madvise(pages, length, MADV_HUGEPAGE);
#endif
    return {static_cast<std::byte*>(pages), [length](std::byte* memory) { munmap(memory, length); }};
  }

  Memory allocate_staging(int64_t bytes) override { return allocate(bytes); }

  Stream& stream(Lane lane) override { return lane == Lane::Transfer ? transfer_ : compute_; }
  std::unique_ptr<Event> make_event() override { return std::make_unique<CpuEvent>(); }
  std::unique_ptr<Timestamp> make_timestamp() override { return std::make_unique<CpuTimestamp>(); }

  bool reached(Event& event) override {
    compute_.wait(event);
    return true;
  }

  void synchronize() override { transfer_.await(transfer_.mark().tasks); }

  std::unique_ptr<Kernel> make_kernel(const Op& op, const Tile& tile) override { return op.cpu_kernel(tile); }

 private:
  InlineStream compute_;
  BackgroundStream transfer_;
};

}  // namespace

void prepare_cpu_thread(int threads) {
  set_thread_count(threads);
  on_every_thread([] { flush_denormals(); });
}

std::unique_ptr<Device> make_cpu_device(int threads) {
  // Choosing the instruction set may throw, which it must not do first on one of the device's threads.
  static_cast<void>(instruction_set());
  return std::make_unique<CpuDevice>(threads);
}

}  // namespace soybean
