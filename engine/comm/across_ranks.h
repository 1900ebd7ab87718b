#pragma once

#include <memory>

#include "engine/comm/communicator.h"
#include "engine/comm/job.h"

namespace soybean {

/// Connects a CPU worker to those of every rank, where each rank has `each`: through `local`, which numbers this
/// rank's from 0, and through the job. `worker` is its number among all. The job must outlive the result.
std::unique_ptr<Communicator> connect_across_ranks(Job& job, int each, int worker, Device& device,
                                                   std::unique_ptr<Communicator> local);

}  // namespace soybean
