#include "tests/standin/standin.h"
#include "tests/support/catch.h"
#include "train/found_topology.h"

namespace soybean {
namespace {

FoundTopology found_on(const std::string& name, bool measures) {
  standin::Settings machine;
  machine.gpus = 2;
  machine.name = name;
  // So slow that the smallest products will do.
  machine.ms_per_event = 100;
  standin::reset(machine);
  FoundTopology found = find_topology(Devices({"cuda"}, std::make_shared<Job>()), measures);
  CHECK(standin::take_violations().empty());
  return found;
}

TEST_CASE("a run looks its GPUs up by name, and measures any that it does not know", "[cuda]") {
  const FoundTopology known = found_on("NVIDIA GeForce RTX 4090", true);
  CHECK((known.is_known && known.topology.name == "2 × rtx-4090" && known.topology.devices() == 2));
  CHECK(known.topology.processor.memory == standin::Settings().memory_bytes);
  const FoundTopology measured = found_on("Next Year's GPU", true);
  CHECK((measured.is_known && measured.topology.name == "2 × Next Year's GPU"));
  CHECK((measured.topology.processor.flops > 0 && measured.topology.processor.tf32_flops > 0));
  CHECK_FALSE(found_on("Next Year's GPU", false).is_known);
}

}  // namespace
}  // namespace soybean
