#include "train/self_test/self_test.h"

#include <link.h>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>

#include <fmt/ranges.h>

#include "engine/core/error.h"
#include "engine/core/log.h"
#include "engine/core/random.h"
#include "engine/core/text.h"
#include "train/self_test/checks.h"

namespace soybean {
namespace {

/// A hash of the code and constants of the program or library that holds this function, GPU kernels among them.
uint64_t build_hash() {
  const auto visit = [](dl_phdr_info* module, size_t /*size*/, void* hash) {
    uint64_t all = 0;
    bool is_own = false;
    for (const bool hashes : {false, true}) {
      for (const ElfW(Phdr) & part : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
        if (part.p_type != PT_LOAD || (part.p_flags & PF_W) != 0) continue;
        const uintptr_t start = module->dlpi_addr + part.p_vaddr;
        is_own = is_own || reinterpret_cast<uintptr_t>(&build_hash) - start < part.p_memsz;
        // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as numbers
        const std::string_view bytes(reinterpret_cast<const char*>(start), part.p_memsz);
        if (hashes && is_own) all = Random(all).bits(std::hash<std::string_view>()(bytes));
      }
    }
    *static_cast<uint64_t*>(hash) = all;
    return is_own ? 1 : 0;
  };
  uint64_t hash = 0;
  dl_iterate_phdr(visit, &hash);
  return hash;
}

/// The checks that have passed, as a file each in the user's cache. Where none can be written, they run again.
class Passes {
 public:
  /// `setting` is all that a pass depends on, beside the check itself.
  Passes(std::string setting, bool recalls) : setting_(std::move(setting)), recalls_(recalls) {
    const char* cache = std::getenv("XDG_CACHE_HOME");
    const char* home = std::getenv("HOME");
    if (home != nullptr) folder_ = std::filesystem::path(home) / ".cache/soybean/self-test";
    if (cache != nullptr && *cache == '/') folder_ = std::filesystem::path(cache) / "soybean/self-test";
  }

  bool has(const std::string& check) const {
    std::error_code ignored;
    return recalls_ && !folder_.empty() && std::filesystem::exists(file_of(check), ignored);
  }

  void add(const std::string& check) const {
    std::error_code failure;
    std::filesystem::create_directories(folder_, failure);
    if (!failure) std::ofstream(file_of(check)) << setting_ << "\npassed: " << check << '\n';
  }

 private:
  std::filesystem::path file_of(const std::string& check) const {
    return folder_ / fmt::format("{:016x}", Random::hash(setting_ + check));
  }

  std::string setting_;
  bool recalls_;
  std::filesystem::path folder_;
};

class SelfTest {
 public:
  SelfTest(const Devices& devices, bool recalls) : devices_(devices), passes_(setting_, recalls) {}

  void run() const {
    stop_on_any(kernel_faults());
    if (devices_.count() == 1) return;
    std::vector<std::string> uuids;
    for (const int gpu : devices_.gpus()) uuids.push_back(survey_.gpus[gpu].uuid);
    const std::vector<std::string> all = devices_.job().all_gather(fmt::to_string(fmt::join(uuids, "")), kActivity);
    const std::string check = fmt::format("transfers among {} workers, on the cards {:x}", devices_.count(),
                                          Random::hash(fmt::to_string(fmt::join(all, "/"))));
    if (std::ranges::count(devices_.job().all_gather(passes_.has(check) ? "" : "due", kActivity), "due") == 0) return;
    if (devices_.job().leads()) log_info("Testing the transfers between these GPUs, once.");
    stop_on_any(check_transfers(devices_.make_backend()));
    passes_.add(check);
  }

 private:
  static constexpr std::string_view kActivity = "the GPUs' self-test";

  std::string card(int gpu) const {
    return fmt::format("{} of compute capability {}", survey_.gpus[gpu].name, survey_.gpus[gpu].capability);
  }

  std::vector<std::string> kernel_faults() const {
    // The libraries' faster kernels prove themselves against these plain ones, for each tile of the run itself.
    CudaSettings settings = devices_.gpu_settings();
    settings.deterministic = true;
    settings.tries_kernels = false;
    std::set<std::string> tried;
    for (const int gpu : devices_.gpus()) {
      // The bounds of float32 are much the closer, so it is checked for a run in bfloat16 too.
      for (const Precision precision : {Precision::Fp32, Precision::Bf16}) {
        if (precision == Precision::Bf16 && devices_.precision() != precision) continue;
        const std::string check = fmt::format("kernels in {}{} on {}", precision == Precision::Bf16 ? "bf16" : "fp32",
                                              settings.fast_paths ? "" : " without fast paths", card(gpu));
        if (!tried.insert(check).second || passes_.has(check)) continue;
        log_info(fmt::format("Testing SoyBean's {}, once.", check));
        settings.precision = precision;
        const auto [faults, refusals] = check_kernels(gpu, settings);
        if (!faults.empty()) return faults;
        for (const std::string& refusal : refusals) log_warning("The self-test could not run on " + refusal);
        if (refusals.empty()) passes_.add(check);
      }
    }
    return {};
  }

  /// All ranks throw the report of the first that has found any.
  void stop_on_any(const std::vector<std::string>& faults) const {
    std::string report;
    if (!faults.empty()) {
      report = setting_;
      for (const int gpu : std::set(devices_.gpus().begin(), devices_.gpus().end()))
        report += fmt::format("\nGPU {}: {}", gpu, card(gpu));
      for (const std::string& fault : faults) report += "\nfault: " + fault;
    }
    for (const std::string& found : devices_.job().all_gather(report, kActivity)) {
      if (found.empty()) continue;
      throw RunError(
          "the GPUs failed SoyBean's self-test, so nothing was trained. Train on the CPU or on other GPUs, and please "
          "paste this report into an issue:\n\n{}",
          found);
    }
  }

  const Devices& devices_;
  GpuSurvey survey_ = survey_gpus(true);
  std::string setting_ = fmt::format("build: SoyBean {}, {:016x}\nlibraries: {}\ndriver: {}", SOYBEAN_VERSION,
                                     build_hash(), survey_.libraries, survey_.driver);
  Passes passes_;
};

}  // namespace

std::unique_ptr<Backend> make_tested_backend(const Devices& devices) {
  // It refuses GPUs that are missing or unfit in its own words.
  std::unique_ptr<Backend> backend = devices.make_backend();
  if (devices.kind() != Devices::Kind::Cuda) return backend;
  const char* given = std::getenv("SOYBEAN_SELF_TEST");
  const std::string when = given != nullptr ? given : "";
  if (!when.empty() && when != "always" && when != "never")
    throw InputError("SOYBEAN_SELF_TEST must be always or never, not '{}'", when);
  devices.job().require_same("SOYBEAN_SELF_TEST", when == "never" ? when : "not never");
  if (when != "never") SelfTest(devices, when.empty()).run();
  return backend;
}

}  // namespace soybean
