#include "train/found_topology.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "engine/core/log.h"
#include "engine/core/text.h"
#include "tiling/plan/cards.h"
#include "tiling/plan/topology_file.h"
#include "train/measure.h"

namespace soybean {
namespace {

constexpr double kMoment = 0.05;

/// To one of two steps between powers of two, so that most runs on one machine get the same plan.
double coarsely(double value) { return value > 0 ? std::exp2(std::round(2 * std::log2(value)) / 2) : 0; }

/// A GPU as the ranks tell each other of it.
struct Sighting {
  int host = 0;
  std::array<char, 80> name{};
  int64_t memory = 0;
  /// For one that is not in the catalogue; all 0 unless it was measured.
  std::array<double, 5> figures{};
};

std::array<double, 5> measure_gpu(int gpu, Precision precision) {
  const std::vector<Precision> more = {precision == Precision::Bf16 ? precision : Precision::Tf32};
  const Processor own = measure_processors(Devices(0, 1, {gpu}), more, kMoment).front();
  return {coarsely(own.flops), coarsely(own.tf32_flops), coarsely(own.bf16_flops), coarsely(own.memory_bandwidth),
          coarsely(own.kernel_latency)};
}

std::vector<Sighting> sight_gpus(const Devices& devices, bool measures) {
  Job& job = devices.job();
  const std::vector<Gpu> present = survey_gpus().gpus;
  std::vector<Sighting> all(devices.count());
  std::map<std::string, std::array<double, 5>> measured;
  auto place = all.begin() + job.rank() * std::ssize(devices.gpus());
  for (const int gpu : devices.gpus()) {
    Sighting& own = *place++;
    if (gpu >= std::ssize(present)) continue;
    const std::string& name = present[gpu].name;
    own.host = static_cast<int>(job.neighbours().begin);
    own.memory = present[gpu].memory_bytes;
    name.copy(own.name.data(), own.name.size() - 1);
    if (!measures || find_card(name) != nullptr ||
        (devices.precision() == Precision::Bf16 && !devices.multiplies_bfloat16()))
      continue;
    if (!measured.contains(name)) measured[name] = measure_gpu(gpu, devices.precision());
    own.figures = measured[name];
  }
  job.all_gather(std::as_writable_bytes(std::span(all)), "comparing the devices");
  // Two ranks' timings of like cards may round apart.
  for (Sighting& gpu : all) gpu.figures = std::ranges::find(all, gpu.name, &Sighting::name)->figures;
  return all;
}

std::optional<Processor> processor_of(const Sighting& gpu) {
  const Card* card = find_card(gpu.name.data());
  const auto [flops, tf32, bf16, bandwidth, latency] = gpu.figures;
  if (card == nullptr && flops == 0) return std::nullopt;
  Processor own = card != nullptr ? card->processor
                                  : Processor{.flops = flops,
                                              .memory_bandwidth = bandwidth,
                                              .kernel_latency = latency,
                                              .tf32_flops = tf32,
                                              .bf16_flops = bf16,
                                              .name = gpu.name.data()};
  own.memory = gpu.memory;
  return own;
}

/// Between `parts` sets of devices, the smallest of which has `each`.
Link network_of(const Devices& devices, int parts, int each, bool measures) {
  if (!measures || devices.job().machines() == 1) {
    // A plan made for a slow link loses little on a fast one, and the other way round it can lose everything.
    return devices.kind() == Devices::Kind::Cpu ? Link{"1 Gbit/s Ethernet", parts, 120e6, 100e-6}
                                                : Link{"10 Gbit/s Ethernet", parts, 1.2e9, 60e-6};
  }
  const Link link = measure_link(devices, 0, kMoment);
  const double bandwidth = coarsely(link.bandwidth / cut_stride(devices.cuts(), 0) * each);
  return {fmt::format("a network of {}/s", format_bytes(std::llround(bandwidth))), parts, bandwidth,
          coarsely(link.latency)};
}

std::optional<Topology> topology_of_gpus(const Devices& devices, bool measures) {
  const std::vector<Sighting> gpus = sight_gpus(devices, measures);
  std::vector<Processor> all;
  std::map<int, int> sizes;
  std::map<std::string, int> counts;
  for (const Sighting& gpu : gpus) {
    const std::optional<Processor> own = processor_of(gpu);
    if (!own) return std::nullopt;
    ++counts[all.emplace_back(*own).name];
    ++sizes[gpu.host];
  }
  std::vector<Link> hosts;
  size_t first = 0;
  for (const auto& [host, size] : sizes) {
    hosts.emplace_back(usual_link(std::span(all).subspan(first, size))).parts = size;
    first += size;
  }
  std::vector<std::string> words;
  for (const auto& [name, count] : counts) words.push_back(fmt::format("{} × {}", count, name));
  std::optional<Link> network;
  if (hosts.size() > 1) {
    network =
        network_of(devices, static_cast<int>(hosts.size()), std::ranges::min(hosts, {}, &Link::parts).parts, measures);
    words.push_back(network->name);
  }
  Topology topology = join_machines(all, hosts, network);
  topology.name = fmt::to_string(fmt::join(words, ", "));
  return topology;
}

}  // namespace

FoundTopology find_topology(const Devices& devices, bool measures) {
  const Job& job = devices.job();
  const bool cpu = devices.kind() == Devices::Kind::Cpu;
  measures = measures && devices.runs() && devices.count() > 1;
  if (devices.kind() == Devices::Kind::Cuda && (devices.runs() || job.size() == 1)) {
    if (std::optional<Topology> found = topology_of_gpus(devices, measures))
      return {std::move(*found), measures || job.machines() == 1};
  }
  const Topology assumed = read_topology(cpu ? "cpu" : "pcie-8");
  // NCCL joins the GPUs of one machine directly, whichever ranks have them.
  const int parts = cpu || devices.count() % job.machines() != 0 ? job.size() : job.machines();
  if (parts == 1) return {assumed};
  return {assumed.behind(network_of(devices, parts, devices.count() / parts, measures), devices.count() / parts)};
}

}  // namespace soybean
