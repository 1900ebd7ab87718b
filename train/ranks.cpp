#include "train/ranks.h"

#include <cstdlib>
#include <mutex>
#include <string>

#include "engine/comm/launcher.h"

namespace soybean {
namespace {

auto* job_joiner = &join_job;

}  // namespace

void set_job_joiner(std::shared_ptr<Job> (*join)(double timeout_seconds)) { job_joiner = join; }

std::shared_ptr<Job> process_job(double timeout_seconds) {
  static const std::shared_ptr<Job> job = job_joiner(timeout_seconds);
  // Handlers run in the reverse of this order, so the job is still there.
  static std::once_flag registered;
  std::call_once(registered, [] {
    on_exit(
        [](int status, void* joined) {
          if (status == 0) static_cast<Job*>(joined)->leave();
        },
        job.get());
  });
  return job;
}

void on_every_rank(Job& job, FunctionRef<void()> work, std::string_view activity) {
  std::string own;
  try {
    work();
  } catch (const InputError& error) {
    own = job.leads() ? error.what() : fmt::format("{}: {}", job.name(job.rank()), error.what());
  }
  for (const std::string& fault : job.all_gather(own, activity)) {
    if (!fault.empty()) throw InputError("{}", fault);
  }
}

void on_leader(Job& job, FunctionRef<void()> work, std::string_view activity) {
  on_every_rank(
      job, [&] { job.leads() ? work() : void(); }, activity);
}

}  // namespace soybean
