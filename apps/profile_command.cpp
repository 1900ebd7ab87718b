#include "apps/commands.h"
#include "apps/json_output.h"
#include "engine/core/file.h"
#include "engine/core/log.h"
#include "train/measure.h"

namespace soybean {

void run_profile(const Options& options) {
  const Devices devices(options, options.job);
  const bool saves = options.save && options.job->leads();
  if (saves) check_can_replace(*options.save, "memory_bandwidth", "topology");
  const std::string name = devices.make_backend()->description();
  log_info(fmt::format("Measuring {}...", name));
  const std::vector<Processor> each = measure_processors(devices);
  // A CPU worker's copies run on the cores of its kernels, but between ranks they mostly wait for the network.
  Topology topology{name, slowest_of(each), measure_links(devices),
                    devices.kind() == Devices::Kind::Cuda || options.job->size() > 1};
  // Equal devices on a busy machine measure up to this far apart.
  if (std::ranges::max(each, {}, &Processor::flops).flops > 1.25 * topology.processor.flops) topology.each = each;

  const std::string text = format_topology(topology);
  if (saves) write_text_file(*options.save, text);
  if (!options.json) return fmt::print("{}", text);
  const auto as_json = [](const Processor& device) {
    return Json{{"flops", device.flops},
                {"memory_bandwidth", device.memory_bandwidth},
                {"cache_bandwidth", device.cache_bandwidth},
                {"kernel_latency", device.kernel_latency}};
  };
  Json result = {{"name", name}, {"device", as_json(topology.processor)}, {"links", Json::array()}};
  for (const Processor& device : each) result["devices"].push_back(as_json(device));
  for (const Link& link : topology.links)
    result["links"].push_back({{"parts", link.parts}, {"bandwidth", link.bandwidth}, {"latency", link.latency}});
  print_json(result);
}

}  // namespace soybean
