#include "train/measure.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/format.h>

#include "engine/core/random.h"
#include "engine/core/stopwatch.h"
#include "engine/program/memory_plan.h"
#include "engine/runtime/executor.h"
#include "ops/attention/attention.h"
#include "ops/linear/linear.h"
#include "ops/relu/relu.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"

namespace soybean {
namespace {

constexpr int kMostRounds = 6;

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
std::vector<double> time_program(const Devices& devices, const Program& program, double seconds) {
  Executor executor(devices.make_backend(), {program}, true);
  const NoiseFeed feed;
  std::vector<std::vector<double>> steps(program.devices.size());
  // Only the spans, which all ranks share, decide when to stop.
  for (double elapsed = 0; steps[0].size() < 4 || (elapsed < seconds && steps[0].size() < 200);) {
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

/// The time of each of `repeats` chained ops on a tile of `shape` per worker.
template <typename Apply>
std::vector<double> time_op(const Devices& devices, Shape shape, int repeats, double limit, Apply apply) {
  Graph graph(devices.element_type());
  shape.front() *= devices.count();
  Tensor x = graph.input("x", shape);
  // Values that are kept are not fused away.
  std::set<int> keep;
  for (int i = 0; i < repeats; ++i) keep.insert((x = apply(x)).id());
  std::vector<double> seconds =
      time_program(devices, lower(graph, data_parallel_plan(graph, devices.cuts()), keep), limit);
  for (double& own : seconds) own /= repeats;
  return seconds;
}

/// The time of each of `repeats` all-gathers of `count` elements across one cut, between every set of devices that it
/// alone parts. Each waits for a kernel and the next kernel for it, as an activation's transfer does.
double time_all_gathers(const Devices& devices, const Cuts& cuts, int cut, int64_t count, int repeats, double seconds) {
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
  return std::ranges::max(time_program(devices, program, seconds)) / repeats;
}

/// The first of `size`, `factor` times that and so on whose time is at least `enough`, or else `most`.
template <typename Time>
int64_t size_that_lasts(int64_t size, int64_t factor, int64_t most, double enough, Time time) {
  while (size < most && time(size) < enough) size *= factor;
  return std::min(size, most);
}

Devices in_precision(Devices devices, Precision precision) {
  devices.set_precision(precision);
  return devices;
}

std::vector<double> product_rates(const Devices& devices, int64_t side, double seconds) {
  const auto multiply = [&](Tensor x) { return linear(x, x.graph().input(fmt::format("w{}", x.id()), {side, side})); };
  std::vector<double> rates = time_op(devices, {side, side}, 4, seconds, multiply);
  for (double& own : rates) own = static_cast<double>(2 * side * side * side) / own;
  return rates;
}

/// Causal, in heads of 64 features.
std::vector<double> attention_rates(const Devices& devices, int64_t side, double seconds) {
  const int64_t positions = side / 4;
  const auto attend = [&](Tensor x) { return ops::attention(x, x, x, {.heads = side / 64, .causal = true}); };
  std::vector<double> rates = time_op(devices, {4, positions, side}, 2, seconds, attend);
  for (double& own : rates) own = static_cast<double>(8 * positions * positions * side) / own;
  return rates;
}

/// Sets each worker's `memory_bandwidth`, `cache_bandwidth` and `kernel_latency`.
void measure_passes(const Devices& devices, double seconds, std::vector<Processor>& each) {
  const bool gpu = devices.kind() == Devices::Kind::Cuda;
  const auto pass = [&](int64_t elements, double limit) {
    return time_op(devices, {elements / 1024, 1024}, 2, limit, relu);
  };
  // Far larger than any cache, yet small enough for many workers to have one each.
  const int64_t most =
      std::clamp((int64_t{1} << 28) / devices.count(), int64_t{1} << 20, int64_t{1} << (gpu ? 26 : 24));
  const int64_t elements = size_that_lasts(gpu ? 1 << 18 : most, 16, most, 2e-3,
                                           [&](int64_t size) { return std::ranges::max(pass(size, 0)); });
  const std::vector<double> tiny = time_op(devices, {1, 1}, 100, seconds, relu);
  const std::vector<double> large = pass(elements, seconds);
  const std::vector<double> cached =
      gpu ? std::vector<double>() : pass(static_cast<int64_t>(Processor::kCachedBytes) / (2 * kElementBytes), seconds);
  for (size_t worker = 0; worker < each.size(); ++worker) {
    Processor& own = each[worker];
    own.kernel_latency = tiny[worker];
    own.memory_bandwidth = static_cast<double>(2 * elements * kElementBytes) / large[worker];
    if (!gpu) own.cache_bandwidth = std::max(Processor::kCachedBytes / cached[worker], own.memory_bandwidth);
  }
}

}  // namespace

std::vector<Processor> measure_processors(const Devices& devices, const std::vector<Precision>& precisions,
                                          double seconds) {
  const bool gpu = devices.kind() == Devices::Kind::Cuda;
  const Devices plain = in_precision(devices, Precision::Fp32);
  std::vector<Processor> each(devices.count(), {.kind = gpu ? DeviceKind::Gpu : DeviceKind::Cpu, .flops = 0});
  const int64_t side = size_that_lasts(gpu ? 256 : 1024, 4, gpu ? 4096 : 1024, 2e-3, [&](int64_t size) {
    return static_cast<double>(2 * size * size * size) / std::ranges::min(product_rates(plain, size, 0));
  });
  std::vector<int> slow_rounds(each.size());
  std::vector<double> best(each.size());
  double sum = 0;
  int rounds = 0;
  const auto add_round = [&] {
    const std::vector<double> rates = product_rates(plain, side, seconds);
    ++rounds;
    for (size_t worker = 0; worker < each.size(); ++worker) {
      best[worker] = std::max(best[worker], rates[worker]);
      sum += rates[worker];
      slow_rounds[worker] += 1.25 * rates[worker] < std::ranges::max(rates) ? 1 : 0;
    }
  };
  // The other timings keep the rounds apart.
  add_round();
  measure_passes(plain, seconds, each);
  add_round();
  for (const Precision precision : precisions) {
    if (precision != Precision::Bf16 && (precision != Precision::Tf32 || !gpu)) continue;
    const std::vector<double> rates = product_rates(in_precision(devices, precision), side, seconds);
    for (size_t worker = 0; worker < each.size(); ++worker)
      (precision == Precision::Bf16 ? each[worker].bf16_flops : each[worker].tf32_flops) = rates[worker];
  }
  // A GPU's attention is at its best in BF16.
  const bool in_bf16 = gpu && each.front().bf16_flops > 0;
  const std::vector<double> attention =
      attention_rates(in_bf16 ? in_precision(devices, Precision::Bf16) : plain, side, seconds);
  add_round();
  // The faster worker may have had a bad round.
  while (std::ranges::max(slow_rounds) == rounds - 1 && rounds < kMostRounds) add_round();
  for (size_t worker = 0; worker < each.size(); ++worker) {
    // Drift only ever slows a worker, so their best rounds tell how they compare, and all rounds what to expect.
    each[worker].flops = sum / rounds * best[worker] / std::reduce(best.begin(), best.end());
    each[worker].attention_share =
        std::clamp(attention[worker] / (in_bf16 ? each[worker].bf16_flops : each[worker].flops), 0.01, 1.0);
  }
  if (std::ranges::max(slow_rounds) < rounds - 1) std::ranges::fill(each, mean_of(each));
  // A pass over the cache is too short to show that a core is shared with another program, but goes at the core's pace.
  const Processor fastest = fastest_of(each);
  for (Processor& own : each)
    own.cache_bandwidth = std::min(own.cache_bandwidth, fastest.cache_bandwidth * own.flops / fastest.flops);
  return each;
}

Processor mean_of(const std::vector<Processor>& processors) {
  Processor mean = processors.front();
  for (const auto figure :
       {&Processor::flops, &Processor::tf32_flops, &Processor::bf16_flops, &Processor::attention_share,
        &Processor::memory_bandwidth, &Processor::cache_bandwidth, &Processor::kernel_latency}) {
    double sum = 0;
    for (const Processor& own : processors) sum += own.*figure;
    mean.*figure = sum / static_cast<double>(processors.size());
  }
  return mean;
}

Link measure_link(const Devices& devices, int cut, double seconds) {
  const Cuts cuts = devices.cuts();
  const auto gather = [&](int64_t count, double limit) {
    return time_all_gathers(devices, cuts, cut, count, 2, limit);
  };
  // A link between machines may be a thousand times slower than any within one.
  const int64_t most = std::min(int64_t{1} << 24, (int64_t{1} << 28) / devices.count() / cuts[cut]);
  const int64_t count = size_that_lasts(1 << 15, 8, most, seconds / 10, [&](int64_t size) { return gather(size, 0); });
  const double latency = time_all_gathers(devices, cuts, cut, 1, 20, seconds);
  const double large = gather(count, seconds);
  // What Machine::transfer_seconds adds to the time at full bandwidth.
  const double sending =
      devices.kind() == Devices::Kind::Cuda ? std::pow(std::sqrt(large) - std::sqrt(latency), 2) : large - latency;
  const int64_t sent_by_part =
      collective_bytes(CollectiveKind::AllGather, cuts[cut], count, ElementType::Float32) * cut_stride(cuts, cut);
  return {fmt::format("cut {}", cut + 1), cuts[cut], static_cast<double>(sent_by_part) / std::max(sending, large / 2),
          latency};
}

}  // namespace soybean
