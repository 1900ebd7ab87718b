#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "engine/comm/job.h"
#include "engine/core/function_ref.h"

namespace soybean {

/// The job that a launcher started this process in, or a job of one. All sessions of a process share it, and the
/// process leaves it when it exits with status 0. With any other status it does not wait for the other ranks, and so
/// the launcher ends them.
std::shared_ptr<Job> process_job(double timeout_seconds);
/// What `process_job` joins the job with, in place of `join_job`. Call it before that.
void set_job_joiner(std::shared_ptr<Job> (*join)(double timeout_seconds));

/// Runs `work` on every rank, and throws the first rank's InputError, if any has one, on all of them.
void on_every_rank(Job& job, FunctionRef<void()> work, std::string_view activity);
/// The same for `work` that only the leading rank runs.
void on_leader(Job& job, FunctionRef<void()> work, std::string_view activity);

/// Gives every rank the leader's `values`. `activity` is for the message about a stall.
template <typename T>
void broadcast(Job& job, std::span<T> values, std::string_view activity) {
  const auto bytes = static_cast<int64_t>(values.size_bytes());
  if (!job.leads()) return job.pass({MessageRequest::Way::In, 0, 0, values.data(), bytes}, activity);
  for (int rank = 1; rank < job.size(); ++rank)
    job.pass({MessageRequest::Way::Out, rank, 0, values.data(), bytes}, activity);
}

}  // namespace soybean
