#include "tiling/plan/topology.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/core/fields.h"
#include "engine/core/text.h"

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

constexpr Bounds kRate = {1, 1e30};
constexpr Bounds kDelay = {0, 1e3};

Processor parse_processor(const Fields& device) {
  device.allow({"kind", "flops", "memory_bandwidth", "cache_bandwidth", "kernel_latency", "memory"});
  const int64_t memory = device.find("memory") == nullptr ? 0 : parse_bytes(device.text("memory")).value_or(-1);
  if (memory < 0 || (memory == 0 && device.find("memory") != nullptr))
    throw device.refuse("memory", "a size such as 24GiB");
  return {device.choice("kind", {"cpu", "gpu"}, "gpu") == "cpu" ? DeviceKind::Cpu : DeviceKind::Gpu,
          device.real("flops", kRate),
          device.real("memory_bandwidth", kRate),
          device.real("kernel_latency", kDelay, 0),
          memory,
          device.find("cache_bandwidth") == nullptr ? 0 : device.real("cache_bandwidth", kRate)};
}

void parse_devices(const Fields& top, Topology& topology) {
  if (top.find("devices") == nullptr) {
    topology.processor = parse_processor({&top.require("device"), "device"});
    return;
  }
  if (top.find("device") != nullptr) throw top.refuse("device", "left out where there is a list of 'devices'");
  const YamlNode& list = top.require("devices");
  if (list.kind != YamlNode::Kind::List || std::ssize(list.items) != topology.devices())
    throw top.refuse("devices", fmt::format("a list of {}, as many as the links join", topology.devices()));
  for (const YamlNode& item : list.items) {
    const Fields device(&item, fmt::format("device {}", topology.each.size()));
    if (topology.each.emplace_back(parse_processor(device)).kind != topology.each.front().kind)
      throw device.refuse("kind", "that of the first device, since a run cannot mix CPUs and GPUs");
  }
  topology.processor = std::ranges::max(topology.each, {}, &Processor::flops);
}

std::string format_processor(const Processor& device) {
  return fmt::format("{{kind: {}, flops: {:.3g}, memory_bandwidth: {:.3g}{}, kernel_latency: {:.3g}{}}}",
                     device.kind == DeviceKind::Cpu ? "cpu" : "gpu", device.flops, device.memory_bandwidth,
                     device.cache_bandwidth > 0 ? fmt::format(", cache_bandwidth: {:.3g}", device.cache_bandwidth) : "",
                     device.kernel_latency,
                     device.memory > 0 ? fmt::format(", memory: {}MiB", device.memory >> 20U) : "");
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
  if (topology.each.empty() || count <= topology.devices()) return;
  throw InputError("topology '{}' lists {}, and this run has {}", topology.name, plural(topology.devices(), "device"),
                   count);
}

Topology parse_topology(const YamlNode& file) {
  const Fields top(&file, "the topology");
  top.require_version(kTopologyFormatVersion);
  top.allow({"version", "name", "device", "devices", "links", "overlap"});
  Topology topology{top.text("name"), {}, {}, top.boolean("overlap", true)};
  if (top.require("links").kind != YamlNode::Kind::List) throw top.refuse("links", "a list, the slowest first");
  for (const YamlNode& item : top.require("links").items) {
    const Fields link(&item, fmt::format("link {}", topology.links.size()));
    link.allow({"name", "parts", "bandwidth", "latency"});
    const int most = kMaxDevices / topology.devices();
    topology.links.push_back({link.text("name", "link"),
                              static_cast<int>(link.integer("parts", {1, static_cast<double>(most)})),
                              link.real("bandwidth", kRate), link.real("latency", kDelay, 0)});
  }
  parse_devices(top, topology);
  return topology;
}

}  // namespace

int Topology::devices() const {
  int count = 1;
  for (const Link& link : links) count *= link.parts;
  return count;
}

Cuts Topology::cuts(int count) const {
  if (links.empty() && count > 1) {
    throw InputError("topology '{}' has one device and no links; profile or describe all {}", name, count);
  }
  require_listed(*this, count);
  Cuts levels = parts_used(links, count);
  std::vector<double> speeds;
  for (int device = 0; device < count; ++device) speeds.push_back(each.empty() ? 1 : each[device].flops);
  // A profile has a link for each prime factor, though the same wires may serve them all.
  const auto by_bandwidth = [](const Link& a, const Link& b) { return a.bandwidth < b.bandwidth; };
  if (!suits_shares(levels, speeds) &&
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
  if (!each.empty()) {
    require_listed(*this, device_count(cuts));
    result.each.assign(each.begin(), each.begin() + device_count(cuts));
    result.processor = std::ranges::max(result.each, {}, &Processor::flops);
  }
  // From the fastest cut on, each crosses the fastest link that still has room for its sides.
  size_t level = links.size() - 1;
  int devices_per_part = 1;
  for (int cut = static_cast<int>(cuts.size()) - 1; cut >= 0; --cut) {
    for (; level > 0 && cut_stride(cuts, cut - 1) > devices_per_part * links[level].parts; --level) {
      devices_per_part = cut_stride(cuts, cut);
    }
    result.crossings[cut] = {links[level].bandwidth / devices_per_part, links[level].latency};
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

Topology read_topology(const std::string& name_or_path) {
  return parse_topology(open_yaml(name_or_path, built_in_topologies(), "topology"));
}

std::string format_topology(const Topology& topology) {
  const auto quoted = [](const std::string& text) {
    std::string line = format_yaml({YamlNode::Kind::List, "", "", "", {{YamlNode::Kind::Scalar, "", "", text, {}}}});
    return line.substr(1, line.rfind(']') - 1);
  };
  std::string devices = topology.each.empty() ? "device: " + format_processor(topology.processor) : "devices:";
  for (const Processor& device : topology.each) devices += "\n  - " + format_processor(device);
  std::string text = fmt::format("version: {}\nname: {}\n{}\noverlap: {}\nlinks:{}\n", kTopologyFormatVersion,
                                 quoted(topology.name), devices, topology.overlap, topology.links.empty() ? " []" : "");
  for (const Link& link : topology.links) {
    text += fmt::format("  - {{name: {}, parts: {}, bandwidth: {:.3g}, latency: {:.3g}}}\n", quoted(link.name),
                        link.parts, link.bandwidth, link.latency);
  }
  return text;
}

}  // namespace soybean
