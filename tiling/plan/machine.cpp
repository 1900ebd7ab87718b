#include "tiling/plan/machine.h"

#include <algorithm>

#include <fmt/format.h>

namespace soybean {

Machine Machine::among(const Cuts& offered, const std::vector<int>& device_ids, const Cuts& cuts) const {
  Machine part{processor, {}, overlap};
  for (int cut = 0; cut < std::ssize(cuts); ++cut)
    part.crossings.push_back(crossings[parting_cut(offered, device_ids[0], device_ids[cut_stride(cuts, cut - 1) - 1])]);
  if (each.empty()) return part;
  for (const int device_id : device_ids) part.each.push_back(each[device_id]);
  part.processor = std::ranges::max(part.each, {}, &Processor::flops);
  return part;
}

std::string to_string(const Machine& machine) {
  std::string text = machine.overlap ? "overlap" : "no overlap";
  for (const Processor& own : machine.each.empty() ? std::vector{machine.processor} : machine.each)
    text += fmt::format("; {} {} {} {} {}", static_cast<int>(own.kind), own.flops, own.memory_bandwidth,
                        own.cache_bandwidth, own.kernel_latency);
  for (const Crossing& crossing : machine.crossings)
    text += fmt::format("; {} {}", crossing.bandwidth, crossing.latency);
  return text;
}

}  // namespace soybean
