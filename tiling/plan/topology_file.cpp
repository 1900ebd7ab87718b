#include "tiling/plan/topology_file.h"

#include <algorithm>
#include <filesystem>

#include "engine/core/fields.h"
#include "engine/core/text.h"
#include "tiling/plan/cards.h"

namespace soybean {
namespace {

constexpr Bounds kRate = {1, 1e30};
constexpr Bounds kDelay = {0, 1e3};

void parse_rates(const Fields& device, Processor& processor) {
  const YamlNode& given = device.require("flops");
  if (given.kind != YamlNode::Kind::Map) {
    processor.flops = device.real("flops", kRate);
    return;
  }
  const Fields rates(&given, "flops");
  rates.allow({"fp32", "tf32", "bf16"});
  processor.flops = rates.real("fp32", kRate);
  processor.tf32_flops = rates.real("tf32", kRate, 0);
  processor.bf16_flops = rates.real("bf16", kRate, 0);
}

Processor parse_processor(const YamlNode& node, const std::string& owner) {
  if (node.kind == YamlNode::Kind::Scalar) {
    if (const Card* card = find_card(node.text)) return card->processor;
    throw InputError("{}: {}: there is no card '{}'; {}", node.origin, owner, node.text,
                     suggest(node.text, card_names()));
  }
  const Fields device(&node, owner);
  device.allow({"name", "kind", "flops", "attention", "memory_bandwidth", "cache_bandwidth", "kernel_latency",
                "multiprocessors", "memory"});
  const int64_t memory = device.find("memory") == nullptr ? 0 : parse_bytes(device.text("memory")).value_or(-1);
  if (memory < 0 || (memory == 0 && device.find("memory") != nullptr))
    throw device.refuse("memory", "a size such as 24GiB");
  Processor processor;
  processor.kind = device.choice("kind", {"cpu", "gpu"}, "gpu") == "cpu" ? DeviceKind::Cpu : DeviceKind::Gpu;
  parse_rates(device, processor);
  processor.memory_bandwidth = device.real("memory_bandwidth", kRate);
  processor.kernel_latency = device.real("kernel_latency", kDelay, 0);
  processor.memory = memory;
  processor.cache_bandwidth = device.real("cache_bandwidth", kRate, 0);
  processor.attention_share = device.real("attention", {1e-3, 10}, 1);
  processor.multiprocessors = static_cast<int>(device.integer("multiprocessors", {1, 1e4}, 0));
  processor.name = device.text("name", "");
  return processor;
}

/// Adds one more of a list.
void add_processor(const YamlNode& node, std::vector<Processor>& all) {
  const std::string owner = fmt::format("device {}", all.size());
  if (all.emplace_back(parse_processor(node, owner)).kind != all.front().kind) {
    throw InputError("{}: {}: 'kind' must be that of the first device, since a run cannot mix CPUs and GPUs",
                     node.origin, owner);
  }
  if (all.size() > kMaxDevices) throw InputError("{}: a topology has at most {} devices", node.origin, kMaxDevices);
}

Link parse_link(const Fields& link, const std::string& name) {
  return {link.text("name", name), 1, link.real("bandwidth", kRate), link.real("latency", kDelay, 0)};
}

Link parse_named_link(const YamlNode& node) {
  const Fields link(&node, node.key);
  link.allow({"name", "bandwidth", "latency"});
  return parse_link(link, node.key);
}

Topology parse_tree(const Fields& top) {
  if (top.find("network") != nullptr) throw top.refuse("network", "left out where there are no 'machines'");
  Topology topology;
  if (top.require("links").kind != YamlNode::Kind::List) throw top.refuse("links", "a list, the slowest first");
  for (const YamlNode& item : top.require("links").items) {
    const Fields link(&item, fmt::format("link {}", topology.links.size()));
    link.allow({"name", "parts", "bandwidth", "latency"});
    const int most = kMaxDevices / topology.devices();
    const auto parts = static_cast<int>(link.integer("parts", {1, static_cast<double>(most)}));
    topology.links.emplace_back(parse_link(link, "link")).parts = parts;
  }
  if (top.find("devices") == nullptr) {
    topology.processor = parse_processor(top.require("device"), "device");
    return topology;
  }
  if (top.find("device") != nullptr) throw top.refuse("device", "left out where there is a list of 'devices'");
  const YamlNode& list = top.require("devices");
  if (list.kind != YamlNode::Kind::List || std::ssize(list.items) != topology.devices())
    throw top.refuse("devices", fmt::format("a list of {}, as many as the links join", topology.devices()));
  for (const YamlNode& item : list.items) add_processor(item, topology.each);
  topology.processor = fastest_of(topology.each);
  return topology;
}

Topology parse_machines(const Fields& top) {
  for (const char* key : {"device", "devices", "links"}) {
    if (top.find(key) != nullptr) throw top.refuse(key, "left out where there are 'machines'");
  }
  const YamlNode& list = top.require("machines");
  if (list.kind != YamlNode::Kind::List || list.items.empty()) throw top.refuse("machines", "a list of at least one");
  std::vector<Processor> all;
  std::vector<Link> hosts;
  for (const YamlNode& item : list.items) {
    const Fields machine(&item, fmt::format("machine {}", hosts.size()));
    machine.allow({"devices", "link"});
    const std::vector<const YamlNode*> devices = machine.list("devices");
    if (devices.empty()) throw InputError("{}: machine {} needs a list of 'devices'", item.origin, hosts.size());
    for (const YamlNode* device : devices) add_processor(*device, all);
    const YamlNode* link = machine.find("link");
    hosts.push_back(link != nullptr ? parse_named_link(*link) : usual_link(std::span(all).last(devices.size())));
    hosts.back().parts = static_cast<int>(devices.size());
  }
  const bool has_network = hosts.size() > 1 || top.find("network") != nullptr;
  return join_machines(all, hosts,
                       has_network ? std::optional(parse_named_link(top.require("network"))) : std::nullopt);
}

Topology parse_topology(const YamlNode& file) {
  const Fields top(&file, "the topology");
  if (top.integer("version", {}, 1) != 1) top.require_version(kTopologyFormatVersion);
  top.allow({"version", "name", "machines", "network", "device", "devices", "links", "overlap"});
  Topology topology = top.find("machines") != nullptr ? parse_machines(top) : parse_tree(top);
  topology.name = top.text("name");
  topology.overlap = top.boolean("overlap", true);
  return topology;
}

std::string as_yaml_text(const std::string& text) {
  std::string line = format_yaml({YamlNode::Kind::List, "", "", "", {{YamlNode::Kind::Scalar, "", "", text, {}}}});
  return line.substr(1, line.rfind(']') - 1);
}

std::string format_processor(const Processor& device) {
  const auto given = [](std::string_view key, double value) {
    return value > 0 ? fmt::format(", {}: {:.3g}", key, value) : "";
  };
  return fmt::format(
      "{{{}kind: {}, flops: {{fp32: {:.3g}{}{}}}{}, memory_bandwidth: {:.3g}{}, kernel_latency: {:.3g}{}{}}}",
      device.name.empty() ? "" : "name: " + as_yaml_text(device.name) + ", ",
      device.kind == DeviceKind::Cpu ? "cpu" : "gpu", device.flops, given("tf32", device.tf32_flops),
      given("bf16", device.bf16_flops), given("attention", device.attention_share), device.memory_bandwidth,
      given("cache_bandwidth", device.cache_bandwidth), device.kernel_latency,
      given("multiprocessors", device.multiprocessors),
      device.memory > 0 ? fmt::format(", memory: {}MiB", std::max<int64_t>(device.memory >> 20U, 1)) : "");
}

}  // namespace

Topology read_topology(const std::string& name_or_path) {
  std::map<std::string, std::string> named = built_in_topologies();
  std::error_code ignored;
  // A file is what it was before there were cards.
  if (!std::filesystem::is_regular_file(name_or_path, ignored)) {
    const auto alone = [](const std::string& card) {
      return fmt::format("{{name: {0}, machines: [{{devices: [{0}]}}]}}", card);
    };
    for (const std::string& name : card_names()) named.emplace(name, alone(name));
    if (const Card* card = find_card(name_or_path)) named.emplace(name_or_path, alone(card->processor.name));
  }
  return parse_topology(open_yaml(name_or_path, named, "topology"));
}

std::string format_topology(const Topology& topology) {
  SOYBEAN_ASSERT(topology.hosts.empty());
  std::string devices = topology.each.empty() ? "device: " + format_processor(topology.processor) : "devices:";
  for (const Processor& device : topology.each) devices += "\n  - " + format_processor(device);
  std::string text =
      fmt::format("version: {}\nname: {}\n{}\noverlap: {}\nlinks:{}\n", kTopologyFormatVersion,
                  as_yaml_text(topology.name), devices, topology.overlap, topology.links.empty() ? " []" : "");
  for (const Link& link : topology.links) {
    text += fmt::format("  - {{name: {}, parts: {}, bandwidth: {:.3g}, latency: {:.3g}}}\n", as_yaml_text(link.name),
                        link.parts, link.bandwidth, link.latency);
  }
  return text;
}

}  // namespace soybean
