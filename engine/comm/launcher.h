#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <optional>
#include <string>

#include "engine/comm/job.h"
#include "engine/core/text.h"

namespace soybean {

/// The job that mpirun, mpiexec or srun started this process in, or else a job of one, without touching MPI. Call it
/// once in a process. Throws InputError if the launcher started several ranks and they cannot reach each other,
/// and reports a hang if some have not come after the timeout.
std::shared_ptr<Job> join_job(double timeout_seconds);

/// The MPI library and its version; empty in a build without one.
std::string mpi_library();

/// How many ranks the launcher says that it started, or 0 if it does not say; nothing if there is no launcher, or if
/// SOYBEAN_ALONE is set, for launchers that start independent runs.
inline std::optional<int64_t> launched_ranks() {
  if (std::getenv("SOYBEAN_ALONE") != nullptr) return std::nullopt;
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (const char* count = std::getenv(name)) return parse_integer(count).value_or(0);
  }
  // An interactive shell is a Slurm step of one task too, and MPI can start only once in a step.
  if (const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS"))
    return parse_integer(tasks) > 1 ? parse_integer(tasks) : std::nullopt;
  return std::getenv("PMIX_RANK") != nullptr ? std::optional<int64_t>(0) : std::nullopt;
}

/// How many processes torchrun has started, or another launcher that gives them a WORLD_SIZE but no MPI job of that
/// size. Nothing if there is no such launcher, or if SOYBEAN_ALONE is set.
inline std::optional<int64_t> torchrun_ranks() {
  const char* given = std::getenv("WORLD_SIZE");
  if (given == nullptr || std::getenv("SOYBEAN_ALONE") != nullptr) return std::nullopt;
  const int64_t processes = std::max<int64_t>(parse_integer(given).value_or(1), 1);
  // torchrun may itself be a task of srun or mpirun.
  if (std::getenv("TORCHELASTIC_RUN_ID") != nullptr) return processes;
  const std::optional<int64_t> ranks = launched_ranks();
  return processes == 1 || ranks == processes || ranks == 0 ? std::nullopt : std::optional(processes);
}

/// Throws InputError if such a launcher has started several. Each would train alone, and take itself for rank 0.
inline void require_joinable_launcher() {
  const int64_t processes = torchrun_ranks().value_or(1);
  if (processes == 1) return;
  throw InputError(
      "WORLD_SIZE is {}, as under torchrun or accelerate launch, whose processes only a Python script can join. Start "
      "one process, which uses all of a machine's GPUs, or launch with mpirun. If each is to train alone, set "
      "SOYBEAN_ALONE=1.",
      processes);
}

}  // namespace soybean
