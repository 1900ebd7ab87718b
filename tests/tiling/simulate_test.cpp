#include "tiling/cost/simulate.h"

#include <cmath>

#include "engine/core/error.h"
#include "tests/support/catch.h"
#include "tiling/plan/topology_file.h"

namespace soybean {
namespace {

/// Takes `seconds` on a processor that moves four bytes a second.
Instruction busy(int64_t seconds, int wait = -1) {
  return {LocalCopy{{{BoxOp::run(nullptr, seconds), {0, 0}, {}, {}}}}, Lane::Compute, 0, "busy", wait};
}

TEST_CASE("a transfer waits for its peer and overlaps kernels", "[planner]") {
  Machine machine{{DeviceKind::Cpu, 1, 4, 0}, {{4, 0.5}}, true};
  Program program{{2}, std::vector<DeviceProgram>(2)};
  for (const int device : {0, 1}) {
    const Instruction gather{Collective{CollectiveKind::AllGather, {0, 1}, {0, 0}, {0, 0}, 3}, Lane::Transfer, 1,
                             "gather", 0};
    program.devices[device].instructions = {busy(1 + device), gather, busy(2), busy(1, 1)};
  }
  // The later device arrives at 2, the transfer takes 3.5 and hides the second kernel, and the last takes 1.
  const Timeline overlapped = simulate(program, machine, 2);
  CHECK(overlapped.seconds == 6.5);
  CHECK(overlapped.per_group == std::vector{5.0, 1.5});
  machine.overlap = false;
  CHECK(simulate(program, machine, 2).seconds == 8.5);
  // Between GPUs, 9 seconds of sending and 4 of latency make 25.
  CHECK(Machine().transfer_seconds(4, 9) == 25);
}

TEST_CASE("any number of devices is laid on a topology, the slowest link first", "[planner]") {
  const Topology machines = read_topology("ethernet-2x4");
  CHECK(machines.devices() == 8);
  CHECK(machines.cuts(6) == Cuts{2, 3});
  CHECK(machines.cuts(20) == Cuts{5, 2, 2});
  const auto bandwidths = [&](const Cuts& cuts) {
    std::vector<double> each;
    const Machine machine = machines.machine(cuts);
    for (const Crossing& crossing : machine.crossings) each.push_back(crossing.bandwidth);
    return each;
  };
  CHECK(bandwidths({2, 2, 2}) == std::vector{1.2e9 / 4, 12e9, 12e9});
  CHECK(bandwidths({2, 2}) == std::vector{12e9, 12e9});
  CHECK(bandwidths({2, 3}) == std::vector{1.2e9 / 3, 12e9});
  CHECK(bandwidths({3, 2}) == std::vector{1.2e9 / 2, 12e9});
  CHECK_FAILS(InputError, "did you mean 'pcie-8'?", read_topology("pcie8"));
}

}  // namespace
}  // namespace soybean
