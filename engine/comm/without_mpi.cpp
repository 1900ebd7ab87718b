#include "engine/comm/launcher.h"

namespace soybean {

std::shared_ptr<Job> join_job(double /*timeout_seconds*/) {
  require_joinable_launcher();
  if (launched_ranks() > 1) {
    throw InputError(
        "the launcher started {} ranks, but this build has no MPI. Install libopenmpi-dev and build again.",
        *launched_ranks());
  }
  return std::make_shared<Job>();
}

std::string mpi_library() { return ""; }

}  // namespace soybean
