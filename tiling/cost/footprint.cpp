#include "tiling/cost/footprint.h"

#include <algorithm>
#include <map>

#include "engine/core/parallel.h"
#include "engine/program/keep.h"

namespace soybean {
namespace {

void add_gpu_extras(const DeviceProgram& device, Footprint& footprint) {
  for (const Instruction& instruction : device.instructions) {
    const auto* compute = std::get_if<Compute>(&instruction.action);
    if (compute == nullptr) continue;
    const Work work = compute->op->work(compute->tile, compute->flops, DeviceKind::Gpu);
    footprint.gpu_workspace = std::max(footprint.gpu_workspace, work.workspace);
    if (const auto* keeper = dynamic_cast<const KeepingOp*>(compute->op.get())) {
      footprint.keepable =
          std::max(footprint.keepable, keeper->keepable(compute->tile).volume() * element_bytes(compute->tile.type));
    }
  }
}

}  // namespace

Footprint measure_footprint(std::span<const Program> programs, int input_slots) {
  const Program& program = programs.back();
  Footprint footprint;
  size_t fullest = 0;
  for (int device = 0; device < std::ssize(program.devices); ++device) {
    const ArenaSize size(programs, device);
    const int64_t bytes = size.total(input_slots);
    footprint.per_device.push_back(bytes);
    footprint.lasting.push_back(size.persistent + size.accumulators);
    if (bytes > footprint.bytes) fullest = device;
    footprint.bytes = std::max(footprint.bytes, bytes);
    add_gpu_extras(program.devices[device], footprint);
  }
  footprint.largest = program.devices[fullest].buffers;
  std::stable_sort(footprint.largest.begin(), footprint.largest.end(),
                   [](const Buffer& a, const Buffer& b) { return a.bytes() > b.bytes(); });
  // A buffer that is written in place of another is the same memory.
  const auto same = [](const Buffer& a, const Buffer& b) { return a.region == b.region && a.offset == b.offset; };
  footprint.largest.erase(std::unique(footprint.largest.begin(), footprint.largest.end(), same),
                          footprint.largest.end());
  footprint.largest.resize(std::min<size_t>(footprint.largest.size(), 3));
  return footprint;
}

int64_t cpu_workspace_bytes(std::span<const Program> programs, int threads) {
  const int before = thread_count();
  set_thread_count(threads);
  std::map<std::pair<std::string, std::vector<Shape>>, int64_t> known;
  std::array<int64_t, 2> most{};
  for (const Program& program : programs) {
    for (const DeviceProgram& device : program.devices) {
      for (const Instruction& instruction : device.instructions) {
        const auto* compute = std::get_if<Compute>(&instruction.action);
        if (compute == nullptr) continue;
        std::vector<Shape> shapes;
        for (const auto* boxes : {&compute->tile.inputs, &compute->tile.outputs}) {
          for (const Box& box : *boxes) shapes.push_back(box.shape());
        }
        const auto [entry, is_new] = known.try_emplace({compute->op->name(), std::move(shapes)});
        if (is_new) entry->second = round_up(compute->op->cpu_kernel(compute->tile)->workspace_bytes(), kAlignment);
        int64_t& lane = most[static_cast<size_t>(instruction.lane)];
        lane = std::max(lane, entry->second);
      }
    }
  }
  set_thread_count(before);
  return most[0] + most[1];
}

}  // namespace soybean
