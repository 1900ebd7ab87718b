#include "tiling/plan/topology.h"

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

Topology parse_topology(const YamlNode& file) {
  constexpr Bounds kRate = {1, 1e30};
  constexpr Bounds kDelay = {0, 1e3};
  const Fields top(&file, "the topology");
  top.require_version(kTopologyFormatVersion);
  top.allow({"version", "name", "device", "links", "overlap"});
  const Fields device(&top.require("device"), "device");
  device.allow({"kind", "flops", "memory_bandwidth", "kernel_latency"});
  Topology topology{
      top.text("name"),
      {device.choice("kind", {"cpu", "gpu"}, "gpu") == "cpu" ? DeviceKind::Cpu : DeviceKind::Gpu,
       device.real("flops", kRate), device.real("memory_bandwidth", kRate), device.real("kernel_latency", kDelay, 0)},
      {},
      top.boolean("overlap", true)};
  if (top.require("links").kind != YamlNode::Kind::List) throw top.refuse("links", "a list, the slowest first");
  for (const YamlNode& item : top.require("links").items) {
    const Fields link(&item, fmt::format("link {}", topology.links.size()));
    link.allow({"name", "parts", "bandwidth", "latency"});
    const int most = kMaxDevices / topology.devices();
    topology.links.push_back({link.text("name", "link"),
                              static_cast<int>(link.integer("parts", {1, static_cast<double>(most)})),
                              link.real("bandwidth", kRate), link.real("latency", kDelay, 0)});
  }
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
  Cuts result;
  for (const int parts : parts_used(links, count)) {
    for (const int factor : factor_devices(parts)) result.push_back(factor);
  }
  return result;
}

Machine Topology::machine(const Cuts& cuts) const {
  SOYBEAN_ASSERT(cuts.empty() || !links.empty());
  Machine result{processor, std::vector<Crossing>(cuts.size()), overlap};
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

Topology Topology::behind(const Link& outer, int each) const {
  // A transfer between ranks mostly waits for the network, and leaves the cores to the kernels.
  Topology joined{fmt::format("{}, {}", name, outer.name), processor, {outer}, true};
  const std::vector<int> parts = parts_used(links, each);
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
  const Processor& device = topology.processor;
  std::string text = fmt::format(
      "version: {}\nname: {}\ndevice: {{kind: {}, flops: {:.3g}, memory_bandwidth: {:.3g}, kernel_latency: {:.3g}}}\n"
      "overlap: {}\nlinks:{}\n",
      kTopologyFormatVersion, quoted(topology.name), device.kind == DeviceKind::Cpu ? "cpu" : "gpu", device.flops,
      device.memory_bandwidth, device.kernel_latency, topology.overlap, topology.links.empty() ? " []" : "");
  for (const Link& link : topology.links) {
    text += fmt::format("  - {{name: {}, parts: {}, bandwidth: {:.3g}, latency: {:.3g}}}\n", quoted(link.name),
                        link.parts, link.bandwidth, link.latency);
  }
  return text;
}

}  // namespace soybean
