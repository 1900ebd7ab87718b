#include "tiling/plan/machine.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include <fmt/format.h>

namespace soybean {
namespace {

/// A machine's link to the network is shared by just the devices that are used.
std::vector<Socket> sockets_among(const std::vector<Socket>& all, const std::vector<int>& device_ids) {
  std::map<int, int> used;
  for (const int device_id : device_ids) ++used[all[device_id].host];
  std::vector<Socket> sockets;
  for (const int device_id : device_ids) {
    Crossing& outside = sockets.emplace_back(all[device_id]).outside;
    const int sharers = used[all[device_id].host];
    outside = {outside.bandwidth * outside.sharers / sharers, outside.latency, sharers};
  }
  return sockets;
}

Crossing slowest_across(const Machine& machine, const Cuts& cuts, int cut) {
  const int stride = cut_stride(cuts, cut);
  Crossing slowest = machine.between(cuts, 0, stride);
  for (int device = 0; device < device_count(cuts); ++device) {
    if (coordinate(cuts, device, cut) == 0) continue;
    const Crossing& own = machine.between(cuts, device - stride, device);
    if (own.bandwidth < slowest.bandwidth) slowest = own;
  }
  return slowest;
}

}  // namespace

const Crossing& Machine::between(const Cuts& cuts, int a, int b) const {
  if (sockets.empty()) return crossings[parting_cut(cuts, a, b)];
  if (sockets[a].host == sockets[b].host) return sockets[a].inside;
  return sockets[sockets[a].outside.bandwidth < sockets[b].outside.bandwidth ? a : b].outside;
}

double Machine::transfer_seconds(double latency, double sending) const {
  // NCCL passes a message on in chunks. At their best size, filling and draining the path takes this much more.
  return latency + sending + (processor.kind == DeviceKind::Gpu ? 2 * std::sqrt(latency * sending) : 0);
}

Machine Machine::among(const Cuts& offered, const std::vector<int>& device_ids, const Cuts& cuts) const {
  Machine part{processor, {}, overlap};
  if (!sockets.empty()) part.sockets = sockets_among(sockets, device_ids);
  for (int cut = 0; cut < std::ssize(cuts); ++cut) {
    part.crossings.push_back(sockets.empty()
                                 ? between(offered, device_ids[0], device_ids[cut_stride(cuts, cut - 1) - 1])
                                 : slowest_across(part, cuts, cut));
  }
  if (each.empty()) return part;
  for (const int device_id : device_ids) part.each.push_back(each[device_id]);
  part.processor = fastest_of(part.each);
  return part;
}

Machine Machine::recut(const Cuts& offered, const Cuts& cuts) const {
  std::vector<int> all(device_count(cuts));
  std::iota(all.begin(), all.end(), 0);
  if (cuts == offered && sockets.empty()) return *this;
  // The new cuts may pass through the sides of the slowest tier, which are then taken for machines.
  Machine whole = *this;
  const auto inner = std::ranges::find_if(crossings, [&](const Crossing& own) { return own != crossings.front(); });
  for (size_t device = 0; device < all.size() && sockets.empty() && inner != crossings.end(); ++device) {
    const int size = cut_stride(offered, static_cast<int>(inner - crossings.begin()) - 1);
    whole.sockets.push_back({all[device] / size, *inner, crossings.front()});
  }
  return whole.among(offered, all, cuts);
}

const Processor& fastest_of(const std::vector<Processor>& processors) {
  return *std::ranges::max_element(processors, {}, [](const Processor& own) { return own.rate(); });
}

std::string to_string(const Machine& machine) {
  std::string text = machine.overlap ? "overlap" : "no overlap";
  for (const Processor& own : machine.each.empty() ? std::vector{machine.processor} : machine.each) {
    text += fmt::format("; {} {} {} {} {} {} {} {} {}", static_cast<int>(own.kind), own.flops, own.rate(),
                        own.rate(Work::Kind::Convolution), own.rate(Work::Kind::Attention), own.multiprocessors,
                        own.memory_bandwidth, own.cache_bandwidth, own.kernel_latency);
  }
  std::vector<Crossing> all = machine.crossings;
  for (const Socket& socket : machine.sockets) all.insert(all.end(), {socket.inside, socket.outside});
  for (const Crossing& crossing : all)
    text += fmt::format("; {} {} {}", crossing.bandwidth, crossing.latency, crossing.sharers);
  return text;
}

}  // namespace soybean
