#include "train/devices.h"

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "engine/device/host.h"
#include "ops/kernels/gemm.h"
#include "tiling/plan/cuts.h"
#include "train/core_share.h"

namespace soybean {
namespace {

CudaSettings cuda_settings(const DeviceSettings& given) {
  CudaSettings settings{Precision::Default, given.deterministic, static_cast<double>(given.timeout),
                        !given.no_fast_paths};
  if (!given.precision) return settings;
  if (given.precision != "fp32" && given.precision != "tf32" && given.precision != "bf16") {
    throw InputError("--precision cannot be '{}'; choose from fp32, tf32, bf16", *given.precision);
  }
  settings.precision = given.precision == "fp32"   ? Precision::Fp32
                       : given.precision == "tf32" ? Precision::Tf32
                                                   : Precision::Bf16;
  return settings;
}

}  // namespace

Devices::Devices(const DeviceSettings& given, std::shared_ptr<Job> job, bool runs)
    : job_(std::move(job)),
      runs_(runs),
      are_default_(!given.devices || given.devices == "cuda"),
      threads_(given.threads),
      settings_(cuda_settings(given)) {
  if (given.threads < 0 || given.threads > kMaxThreads)
    throw InputError("--threads must be from 0 to {}, not {}", kMaxThreads, given.threads);
  if (given.timeout < 1) throw InputError("--timeout must be at least 1");
  job_->set_timeout(static_cast<double>(given.timeout));
  const std::string text = given.devices ? *given.devices : survey_gpus().gpus.empty() ? "cpu" : "cuda";
  // Ranks that chose differently would make different calls to each other from here on.
  job_->require_same("the devices", text.starts_with("cuda:") ? "a list of GPUs" : text);
  job_->require_same("--precision", given.precision.value_or("the default"));
  job_->require_same("--no-fast-paths", given.no_fast_paths ? "given" : "not given");
  choose(text, runs);
  if (runs || text == "cuda") share_memory(given.reserved_bytes);
  job_->require_same("the devices", plural(count_, "worker"));
  const auto of_all_ranks = [&](const std::vector<int64_t>& own) {
    std::vector<int64_t> all(count());
    std::ranges::copy(own, all.begin() + int64_t{job_->rank()} * count_);
    job_->all_gather(std::as_writable_bytes(std::span(all)), "comparing the devices");
    return std::ranges::max(all) > 0 ? all : std::vector<int64_t>();
  };
  memory_per_worker_ = of_all_ranks(memory_per_worker_);
  if (runs && kind_ == Kind::Cpu) {
    // A tenth stays for the rest of the program.
    const int64_t share = available_memory() / 10 * 9 / count_ / job_->neighbours().size();
    host_memory_per_worker_ = of_all_ranks(std::vector(count_, std::max<int64_t>(share, 1)));
  }

  const CoreShare share(*job_);
  cores_ = share.cores();
  if (threads_ == 0) threads_ = static_cast<int>(divide_up(cores_, count_));
  std::vector<int> threads(job_->size(), threads_);
  job_->all_gather(std::as_writable_bytes(std::span(threads)), "comparing the devices");
  most_threads_ = std::ranges::max(threads);
  // A GPU needs a thread for its worker and one for NCCL.
  if (runs)
    share.warn_if_starved(int64_t{count_} * (kind_ == Kind::Cpu ? threads_ : 2),
                          kind_ == Kind::Cpu && given.threads == 0);
}

Devices::Devices(int cpu_workers, int threads, std::vector<int> gpus)
    : job_(std::make_shared<Job>()),
      kind_(gpus.empty() ? Kind::Cpu : Kind::Cuda),
      count_(gpus.empty() ? cpu_workers : static_cast<int>(gpus.size())),
      threads_(threads),
      gpus_(std::move(gpus)) {
  if (count_ < 1 || count_ > kMaxDevices)
    throw InputError("there must be 1 to {} devices, not {}", kMaxDevices, count_);
}

Cuts Devices::cuts() const {
  const int machines = job_->size() % job_->machines() == 0 ? job_->machines() : 1;
  Cuts all;
  for (const int parts : {machines, job_->size() / machines, count_}) {
    for (const int factor : factor_devices(parts)) all.push_back(factor);
  }
  return all;
}

void Devices::choose(const std::string& text, bool runs) {
  if (job_->size() > kMaxWorkers)
    throw InputError("a job has at most {} ranks, and this one has {}", kMaxWorkers, job_->size());

  if (text == "cpu") return;
  std::optional<int64_t> count;
  if (text == "cuda" || text.starts_with("cuda:")) {
    choose_gpus(text, runs);
    count = gpus_.size();
  } else {
    kind_ = text.starts_with("cpu:") ? Kind::Cpu : Kind::Any;
    count = parse_integer(kind_ == Kind::Cpu ? text.substr(4) : text);
  }
  if (!count) throw InputError("--devices {}: give cpu:N, cuda or a list such as cuda:0,1,2", text);
  if (kind_ == Kind::Any && runs)
    throw InputError("--devices {0}: say what kind, as in --devices cpu:{0} or --devices cuda", text);
  const int most = (runs ? kMaxWorkers : kMaxDevices) / job_->size();
  if (*count < 1 || *count > most)
    throw InputError("--devices {}: the count must be from 1 to {}{}", text, most, job_->in_words());
  count_ = static_cast<int>(*count);
}

void Devices::choose_gpus(const std::string& text, bool runs) {
  kind_ = Kind::Cuda;
  const bool all = text == "cuda";
  if (!all) {
    for (const std::string& word : split_text(text.substr(5), ',')) {
      const int64_t gpu = parse_integer(word).value_or(-1);
      if (gpu < 0 || gpu >= kMaxDevices) throw InputError("--devices {}: list GPUs by number, as in cuda:0,1,2", text);
      gpus_.push_back(static_cast<int>(gpu));
    }
    if (!runs) return;
  }
  const GpuSurvey survey = survey_gpus();
  if (survey.gpus.empty()) {
    throw InputError("--devices {}: there is no GPU, since {}. {}", text, survey.problem,
                     runs ? "Use --devices cpu:N." : "To plan for GPUs elsewhere, give their count or list them.");
  }
  if (all) gpus_ = share_gpus(survey.gpus, *job_);
}

void Devices::share_memory(const std::map<int, int64_t>& reserved) {
  const int64_t present = gpus_.empty() ? 0 : std::ssize(survey_gpus().gpus);
  for (const int gpu : gpus_) {
    const int64_t free = gpu < present ? free_gpu_memory(gpu) - (reserved.contains(gpu) ? reserved.at(gpu) : 0) : 0;
    // A limit of 0 would be none.
    const int64_t usable = usable_gpu_memory(std::max<int64_t>(free, 0)) / std::ranges::count(gpus_, gpu);
    memory_per_worker_.push_back(gpu < present ? std::max<int64_t>(usable, 1) : 0);
  }
}

bool Devices::multiplies_bfloat16() const {
  if (kind_ == Kind::Cpu) return cpu_multiplies_bfloat16();
  const std::vector<Gpu> present = gpus_.empty() ? std::vector<Gpu>() : survey_gpus().gpus;
  return std::ranges::all_of(
      gpus_, [&](int gpu) { return gpu >= std::ssize(present) || std::stoi(present[gpu].capability) >= 8; });
}

std::unique_ptr<Backend> Devices::make_backend() const {
  return kind_ == Kind::Cuda ? make_cuda_backend(gpus_, settings_, job_) : make_cpu_backend(count_, threads_, job_);
}

}  // namespace soybean
