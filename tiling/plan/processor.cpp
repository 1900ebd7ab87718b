#include "tiling/plan/processor.h"

#include <algorithm>
#include <cmath>

namespace soybean {
namespace {

/// A GPU's library gives each multiprocessor a square of a product's output at a time, and divides a longer sum.
constexpr double kOutputsOfSquare = 128 * 128;
constexpr double kLongestUndividedSum = 4096;
/// A GPU has fused attention only in BF16.
constexpr double kShareOfUnfusedAttention = 0.5;

}  // namespace

double Processor::rate(Work::Kind of) const {
  const bool is_cpu = kind == DeviceKind::Cpu;
  if (of == Work::Kind::Attention) {
    return attention_share * (is_cpu ? flops : rate()) *
           (is_card && precision != Precision::Bf16 ? kShareOfUnfusedAttention : 1);
  }
  const bool in_tf32 =
      precision == Precision::Tf32 || (precision == Precision::Default && of == Work::Kind::Convolution);
  const double own = of == Work::Kind::Other ? 0 : precision == Precision::Bf16 ? bf16_flops : in_tf32 ? tf32_flops : 0;
  return own > 0 ? own : flops;
}

double Processor::seconds(Work work) const {
  const double cached = cache_bandwidth > 0 ? std::min(work.bytes, kCachedBytes) : 0;
  const double moving = (work.bytes - cached) / memory_bandwidth + (cached > 0 ? cached / cache_bandwidth : 0);
  if (work.kind != Work::Kind::Product) return kernel_latency + work.flops / rate(work.kind) + moving;
  // On average, half of the multiprocessors have no square in the last round.
  const double depth = work.outputs > 0 ? std::min(work.flops / (2 * work.outputs), kLongestUndividedSum) : 0;
  const double computing = (work.flops + depth * kOutputsOfSquare * multiprocessors) / rate();
  // A product fetches its operands while it multiplies, so the longer of the two counts most.
  return kernel_latency + std::sqrt(computing * computing + moving * moving);
}

}  // namespace soybean
