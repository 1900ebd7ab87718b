#include "tiling/plan/topology.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "tiling/plan/cards.h"

namespace soybean {
namespace {

/// How many parts of each link `count` devices use.
std::vector<int> parts_used(const std::vector<Link>& links, int count) {
  std::vector<int> parts(links.size());
  for (size_t level = links.size(); level-- > 0;) {
    parts[level] = level == 0 ? count : std::min(links[level].parts, count);
    while (count % parts[level] != 0) --parts[level];
    count /= parts[level];
  }
  return parts;
}

/// Whether shares at each cut can give every device its own share, within a tenth.
bool suits_shares(const Cuts& cuts, const std::vector<double>& speeds) {
  const Shares shares = shares_by(cuts, speeds);
  const double total = std::accumulate(speeds.begin(), speeds.end(), 0.0);
  for (int device = 0; device < std::ssize(speeds); ++device) {
    double given = total;
    for (int cut = 0; cut < std::ssize(cuts); ++cut)
      given *= fraction_of(coordinate(cuts, device, cut), cuts, shares, cut);
    if (given > 1.1 * speeds[device]) return false;
  }
  return true;
}

void require_listed(const Topology& topology, int count) {
  if ((topology.each.empty() && topology.hosts.empty()) || count <= topology.devices()) return;
  throw InputError("topology '{}' lists {}, and this run has {}", topology.name, plural(topology.devices(), "device"),
                   count);
}

/// Those of the first `count` devices.
std::vector<Socket> sockets_of(const Topology& topology, int count) {
  const Link& network = topology.links.front();
  std::vector<Socket> sockets;
  for (int host = 0; std::ssize(sockets) < count; ++host) {
    const Link& link = topology.hosts[host];
    sockets.resize(std::min<size_t>(sockets.size() + link.parts, count),
                   {host, {link.bandwidth, link.latency}, {network.bandwidth, network.latency}});
  }
  return sockets;
}

Cuts levels_of_hosts(const std::vector<Link>& hosts, int count) {
  int group = count;
  for (int host = 0, left = count; left > 0; left -= hosts[host++].parts)
    group = std::gcd(group, std::min(hosts[host].parts, left));
  return {count / group, group};
}

}  // namespace

int Topology::devices() const {
  int count = hosts.empty() ? 1 : 0;
  for (const Link& host : hosts) count += host.parts;
  for (const Link& link : links) count *= hosts.empty() ? link.parts : 1;
  return count;
}

void Topology::set_precision(Precision precision) {
  processor.precision = precision;
  for (Processor& own : each) own.precision = precision;
  if (!each.empty()) processor = fastest_of(each);
}

const Processor* Topology::card_without_bf16() const {
  const auto lacks = [](const Processor& own) { return own.is_card && own.bf16_flops == 0; };
  const auto found = std::ranges::find_if(each, lacks);
  return found != each.end() ? &*found : lacks(processor) ? &processor : nullptr;
}

Cuts Topology::cuts(int count) const {
  if (links.empty() && count > 1) {
    throw InputError("topology '{}' has one device and no links; profile or describe all {}", name, count);
  }
  require_listed(*this, count);
  Cuts levels = hosts.empty() ? parts_used(links, count) : levels_of_hosts(hosts, count);
  std::vector<double> speeds;
  for (int device = 0; device < count; ++device) speeds.push_back(each.empty() ? 1 : each[device].rate());
  // A profile has a link for each prime factor, though the same wires may serve them all.
  const auto by_bandwidth = [](const Link& a, const Link& b) { return a.bandwidth < b.bandwidth; };
  if (hosts.empty() && !suits_shares(levels, speeds) &&
      std::ranges::max(links, by_bandwidth).bandwidth <= 2 * std::ranges::min(links, by_bandwidth).bandwidth)
    levels = {count};
  const Shares shares = shares_by(levels, speeds);
  Cuts result;
  for (size_t level = 0; level < levels.size(); ++level) {
    for (const int factor : ratio_at(shares, level).empty() ? factor_devices(levels[level]) : Cuts{levels[level]})
      result.push_back(factor);
  }
  return result;
}

Machine Topology::machine(const Cuts& cuts) const {
  SOYBEAN_ASSERT(cuts.empty() || !links.empty());
  Machine result{processor, std::vector<Crossing>(cuts.size()), overlap};
  require_listed(*this, device_count(cuts));
  if (!each.empty()) {
    result.each.assign(each.begin(), each.begin() + device_count(cuts));
    result.processor = fastest_of(result.each);
  }
  if (!hosts.empty()) {
    result.sockets = sockets_of(*this, device_count(cuts));
    return result.recut(cuts, cuts);
  }
  // From the fastest cut on, each crosses the fastest link that still has room for its sides.
  size_t level = links.size() - 1;
  int devices_per_part = 1;
  for (int cut = static_cast<int>(cuts.size()) - 1; cut >= 0; --cut) {
    for (; level > 0 && cut_stride(cuts, cut - 1) > devices_per_part * links[level].parts; --level) {
      devices_per_part = cut_stride(cuts, cut);
    }
    result.crossings[cut] = {links[level].bandwidth / devices_per_part, links[level].latency, devices_per_part};
  }
  return result;
}

Topology Topology::behind(const Link& outer, int count) const {
  // A transfer between ranks mostly waits for the network, and leaves the cores to the kernels.
  Topology joined{fmt::format("{}, {}", name, outer.name), processor, {outer}, true};
  const std::vector<int> parts = parts_used(links, count);
  for (size_t level = 0; level < links.size(); ++level) {
    if (parts[level] > 1) joined.links.emplace_back(links[level]).parts = parts[level];
  }
  return joined;
}

Link usual_link(std::span<const Processor> devices) {
  if (devices.front().kind == DeviceKind::Cpu) return {"shared memory", 1, 6e9, 50e-6};
  const auto of = [](const Processor& device) {
    const Card* card = find_card(device.name);
    return (card != nullptr ? *card : cards().front()).link;
  };
  return of(std::ranges::min(devices, {}, [&](const Processor& device) { return of(device).bandwidth; }));
}

Topology join_machines(const std::vector<Processor>& devices, const std::vector<Link>& hosts,
                       const std::optional<Link>& network) {
  Topology topology{"", fastest_of(devices), {}};
  if (std::ranges::count(devices, devices.front()) < std::ssize(devices)) topology.each = devices;
  if (network) topology.links.emplace_back(*network).parts = static_cast<int>(hosts.size());
  const auto is_like_first = [&](const Link& host) { return host == hosts[0] || host.parts * hosts[0].parts == 1; };
  if (!std::ranges::all_of(hosts, is_like_first)) {
    topology.hosts = hosts;
  } else if (hosts.front().parts > 1 || !network) {
    topology.links.push_back(hosts.front());
  }
  return topology;
}

}  // namespace soybean
