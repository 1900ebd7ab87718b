#include "train/measure.h"

#include <fmt/format.h>

#include "engine/core/random.h"
#include "engine/core/stopwatch.h"
#include "engine/program/memory_plan.h"
#include "engine/runtime/executor.h"
#include "ops/linear/linear.h"
#include "ops/relu/relu.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"

namespace soybean {
namespace {

/// Repeats one stretch of noise: hardware can be faster on zeros.
class NoiseFeed final : public Feed {
 public:
  NoiseFeed() : noise_(4099) { Random(0).fill_normal(noise_); }

  void fill(const std::string& /*name*/, const Box& box, ElementPointer tile) const override {
    const int64_t count = box.volume();
    for (int64_t at = 0; at < count; at += std::ssize(noise_))
      std::copy_n(noise_.data(), std::min(std::ssize(noise_), count - at), tile.as<float>() + at);
  }

 private:
  std::vector<float> noise_;
};

/// For each worker, the median over steps of the time from its first instruction to its last.
std::vector<double> time_program(const Devices& devices, const Program& program) {
  Executor executor(devices.make_backend(), {program}, true);
  const NoiseFeed feed;
  std::vector<std::vector<double>> steps(program.devices.size());
  // Only the spans, which all ranks share, decide when to stop.
  for (double elapsed = 0; steps[0].size() < 4 || (elapsed < 1 && steps[0].size() < 200);) {
    executor.start(0, {}, feed);
    const std::vector<std::vector<Span>>& spans = executor.finish().spans;
    double slowest = 0;
    for (size_t worker = 0; worker < spans.size(); ++worker)
      slowest = std::max(slowest, steps[worker].emplace_back(spans[worker].back().end - spans[worker].front().begin));
    elapsed += slowest;
  }
  std::vector<double> medians;
  for (std::vector<double>& own : steps) {
    // The first step touches memory for the first time.
    std::sort(own.begin() + 1, own.end());
    medians.push_back(own[(own.size() + 1) / 2]);
  }
  return medians;
}

/// The time of each of `repeats` chained ops on a tile of `rows` by `columns` per worker.
template <typename Apply>
std::vector<double> time_op(const Devices& devices, int64_t rows, int64_t columns, int repeats, Apply apply) {
  Graph graph(devices.element_type());
  Tensor x = graph.input("x", {rows * devices.count(), columns});
  // Values that are kept are not fused away.
  std::set<int> keep;
  for (int i = 0; i < repeats; ++i) keep.insert((x = apply(x)).id());
  std::vector<double> seconds = time_program(devices, lower(graph, data_parallel_plan(graph, devices.cuts()), keep));
  for (double& own : seconds) own /= repeats;
  return seconds;
}

/// The time of each of `repeats` all-gathers of `count` elements across one cut, between every set of devices that it
/// alone parts. Each waits for a kernel and the next kernel for it, as an activation's transfer does.
double time_all_gathers(const Devices& devices, const Cuts& cuts, int cut, int64_t count, int repeats) {
  Program program{cuts, std::vector<DeviceProgram>(devices.count())};
  for (int device = 0; device < devices.count(); ++device) {
    DeviceProgram& part = program.devices[device];
    const int side = coordinate(cuts, device, cut);
    std::vector<int> group;
    for (int other = 0; other < cuts[cut]; ++other) group.push_back(device + (other - side) * cut_stride(cuts, cut));
    part.buffers.push_back({"gathered", Region::Scratch, count * cuts[cut]});
    const Address own{0, side * count};
    const Instruction touch{LocalCopy{{{BoxOp::run(nullptr, 1), own, {}, {}}}}, Lane::Compute, 0, "touch"};
    part.instructions.push_back(touch);
    for (int i = 0; i < repeats; ++i) {
      part.instructions.push_back(
          {Collective{CollectiveKind::AllGather, group, own, {0, 0}, count}, Lane::Transfer, 0, "all-gather"});
      part.instructions.push_back(touch);
    }
    order_by_buffers(part);
    plan_memory(part);
  }
  return std::ranges::max(time_program(devices, program)) / repeats;
}

}  // namespace

std::vector<Processor> measure_processors(const Devices& devices) {
  const bool gpu = devices.kind() == Devices::Kind::Cuda;
  const std::vector<double> tiny = time_op(devices, 1, 1, 100, relu);

  // Far larger than any cache, yet small enough for many workers to have one each.
  const int64_t elements =
      std::clamp((int64_t{1} << 28) / devices.count(), int64_t{1} << 20, int64_t{1} << (gpu ? 26 : 24));
  const std::vector<double> passes = time_op(devices, elements / 1024, 1024, 2, relu);

  const auto cached_rows = static_cast<int64_t>(Processor::kCachedBytes) / (2 * 1024 * kElementBytes);
  const std::vector<double> cached = gpu ? std::vector<double>() : time_op(devices, cached_rows, 1024, 2, relu);

  const int64_t side = gpu ? 4096 : 1024;
  const auto multiply = [&](Tensor x) { return linear(x, x.graph().input(fmt::format("w{}", x.id()), {side, side})); };
  const std::vector<double> products = time_op(devices, side, side, 2, multiply);
  std::vector<Processor> each;
  for (size_t worker = 0; worker < tiny.size(); ++worker) {
    each.push_back({gpu ? DeviceKind::Gpu : DeviceKind::Cpu,
                    static_cast<double>(2 * side * side * side) / products[worker],
                    static_cast<double>(2 * elements * kElementBytes) / passes[worker], tiny[worker]});
    if (!gpu)
      each.back().cache_bandwidth = std::max(Processor::kCachedBytes / cached[worker], each.back().memory_bandwidth);
  }
  return each;
}

Processor slowest_of(const std::vector<Processor>& processors) {
  Processor slowest = processors.front();
  for (const Processor& own : processors) {
    slowest.flops = std::min(slowest.flops, own.flops);
    slowest.memory_bandwidth = std::min(slowest.memory_bandwidth, own.memory_bandwidth);
    slowest.cache_bandwidth = std::min(slowest.cache_bandwidth, own.cache_bandwidth);
    slowest.kernel_latency = std::max(slowest.kernel_latency, own.kernel_latency);
  }
  return slowest;
}

std::vector<Link> measure_links(const Devices& devices) {
  const Cuts cuts = devices.cuts();
  std::vector<Link> links;
  for (int cut = 0; cut < std::ssize(cuts); ++cut) {
    // A link between ranks may be a hundred times slower than any within one.
    const bool between_ranks =
        cut_stride(cuts, cut) >= devices.count() / devices.job().size() && devices.kind() == Devices::Kind::Cpu;
    const int64_t count =
        std::min(int64_t{1} << (between_ranks ? 22 : 24), (int64_t{1} << 28) / devices.count() / cuts[cut]);
    const int64_t sent_by_part =
        collective_bytes(CollectiveKind::AllGather, cuts[cut], count, ElementType::Float32) * cut_stride(cuts, cut);
    links.push_back({fmt::format("cut {}", cut + 1), cuts[cut],
                     static_cast<double>(sent_by_part) / time_all_gathers(devices, cuts, cut, count, 2),
                     time_all_gathers(devices, cuts, cut, 1, 20)});
  }
  return links;
}

}  // namespace soybean
