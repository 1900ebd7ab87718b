// Linked with the real NCCL and MPI, and started by mpirun. NCCL makes its id without a GPU.

#include "engine/comm/launcher.h"
#include "engine/comm/nccl_network.h"
#include "tests/support/catch.h"

namespace soybean {
namespace {

TEST_CASE("every rank gets the id that NCCL made on the first", "[.mpirun]") {
  const std::shared_ptr<Job> job = join_job(60);
  REQUIRE(job->size() > 1);
  const std::string id = NcclNetwork(job->size(), 10, *job).id();
  CHECK(id != std::string(id.size(), '\0'));
  CHECK(job->all_gather(id, "the test") == std::vector(job->size(), id));
  job->leave();
}

}  // namespace
}  // namespace soybean
