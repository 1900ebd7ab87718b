#include <unistd.h>

#include "apps/commands.h"
#include "apps/json_output.h"
#include "engine/core/file.h"
#include "engine/core/log.h"
#include "tiling/plan/topology_file.h"
#include "train/measure.h"

namespace soybean {
namespace {

constexpr double kSecondsOfTiming = 0.3;

std::vector<Precision> precisions_of(const Devices& devices) {
  if (devices.precision() != Precision::Default) return {devices.precision()};
  std::vector<Precision> all;
  if (devices.kind() == Devices::Kind::Cuda) all.push_back(Precision::Tf32);
  const std::vector<std::string> answers =
      devices.job().all_gather(devices.multiplies_bfloat16() ? "yes" : "no", "comparing the devices");
  if (std::ranges::count(answers, "no") == 0) all.push_back(Precision::Bf16);
  return all;
}

/// All of a GPU's, and all of a CPU worker's machine's. Sizes within a tenth count as the least.
void add_memory(const Devices& devices, std::vector<Processor>& each) {
  std::vector<int64_t> sizes(each.size(), sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  const std::vector<Gpu> present = devices.gpus().empty() ? std::vector<Gpu>() : survey_gpus().gpus;
  std::ranges::transform(devices.gpus(), sizes.begin() + devices.job().rank() * std::ssize(devices.gpus()),
                         [&](int gpu) { return present.at(gpu).memory_bytes; });
  devices.job().all_gather(std::as_writable_bytes(std::span(sizes)), "comparing the devices");
  const auto [least, most] = std::ranges::minmax(sizes);
  for (size_t worker = 0; worker < each.size(); ++worker)
    each[worker].memory = most - least > least / 10 ? sizes[worker] : least;
}

Json device_as_json(const Processor& device) {
  Json own = {{"flops", device.flops},
              {"attention", device.attention_share},
              {"memory_bandwidth", device.memory_bandwidth},
              {"cache_bandwidth", device.cache_bandwidth},
              {"kernel_latency", device.kernel_latency},
              {"memory_bytes", device.memory}};
  if (device.tf32_flops > 0) own["tf32_flops"] = device.tf32_flops;
  if (device.bf16_flops > 0) own["bf16_flops"] = device.bf16_flops;
  return own;
}

}  // namespace

void run_profile(const Options& options) {
  const Devices devices(options, options.job);
  const bool saves = options.save && options.job->leads();
  if (saves) check_can_replace(*options.save, "memory_bandwidth", "topology");
  const std::string name = devices.make_backend()->description();
  log_info(fmt::format("Measuring {}...", name));

  std::vector<Processor> each = measure_processors(devices, precisions_of(devices), kSecondsOfTiming);
  add_memory(devices, each);
  // A CPU worker's copies run on the cores of its kernels, but between ranks they mostly wait for the network.
  Topology topology{name, fastest_of(each), {}, devices.kind() == Devices::Kind::Cuda || options.job->size() > 1};
  if (std::ranges::count(each, each.front()) < std::ssize(each)) topology.each = each;
  for (int cut = 0; cut < std::ssize(devices.cuts()); ++cut)
    topology.links.push_back(measure_link(devices, cut, kSecondsOfTiming));
  const std::string text = format_topology(topology);
  if (saves) write_text_file(*options.save, text);
  if (!options.json) return fmt::print("{}", text);

  Json result = {{"name", name}, {"device", device_as_json(mean_of(each))}, {"links", Json::array()}};
  for (const Processor& device : each) result["devices"].push_back(device_as_json(device));
  for (const Link& link : topology.links)
    result["links"].push_back({{"parts", link.parts}, {"bandwidth", link.bandwidth}, {"latency", link.latency}});
  print_json(result);
}

}  // namespace soybean
