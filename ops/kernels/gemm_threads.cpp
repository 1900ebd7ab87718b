#include <algorithm>
#include <deque>
#include <vector>

#include "engine/core/instructions.h"
#include "engine/core/parallel.h"
#include "ops/kernels/gemm_part.h"

namespace soybean {
namespace {

/// A smaller product is not worth waking another thread for.
constexpr int64_t kMultiplicationsPerThread = 1 << 18;
/// The largest C of which each thread may keep a whole copy.
constexpr int64_t kMostSharedSums = 1 << 17;

Range part_in_multiples(int64_t count, int64_t multiple, int part, int parts) {
  const Range units = Range{0, divide_up(count, multiple)}.part(part, parts);
  return intersect({units.begin * multiple, units.end * multiple}, {0, count});
}

/// How many of the threads go down C, so that the slowest has the least to multiply and to pack.
int threads_down(const Gemm& gemm, int threads) {
  // Packing an element takes about as long as this many multiplications with it.
  constexpr int64_t kPacking = 16;
  int best = 1;
  int64_t least = INT64_MAX;
  for (int down = 1; down <= threads; ++down) {
    const int64_t rows = round_up(divide_up(gemm.m, down), kGemmRows);
    const int64_t columns = round_up(divide_up(gemm.n, threads / down), kGemmColumns);
    const int64_t cost = rows * columns + kPacking * (rows + 2 * columns);
    if (cost >= least) continue;
    least = cost;
    best = down;
  }
  return best;
}

/// Each thread takes a part, and then helps with the next one's.
void run_parts(int threads, FunctionRef<GemmPart(int)> part_of) {
  if (threads == 1) return multiply_part(part_of(0));
  thread_local std::deque<GemmTurns> kept;
  std::deque<GemmTurns>& turns = kept;
  turns.resize(std::max<size_t>(turns.size(), threads));
  for (GemmTurns& own : turns) own.reset();
  parallel_run(threads, [&](int thread) {
    for (const int owner : {thread, (thread + 1) % threads}) {
      GemmPart part = part_of(owner);
      part.turns = &turns[owner];
      part.helps = owner != thread;
      if (!part.rows.empty() && !part.columns.empty()) multiply_part(part);
    }
  });
}

/// Shares the sum among the threads, so that each reads its own part of A and B. It suits a small C with a long sum, as
/// a filter's gradient has.
void share_depth(const GemmPart& whole, int threads) {
  const int64_t size = whole.gemm.m * whole.gemm.n;
  thread_local std::vector<float> kept;
  kept.resize(std::max<size_t>(kept.size(), (threads - 1) * size));
  float* sums = kept.data();
  Gemm dense = whole.gemm;
  dense.c_stride = dense.n;
  dense.accumulate = false;
  run_parts(threads, [&](int thread) {
    return GemmPart({thread == 0 ? whole.gemm : dense, whole.a, whole.b,
                     thread == 0 ? whole.c : sums + (thread - 1) * size, whole.chain, whole.operands, whole.rows,
                     whole.columns, whole.depth.part(thread, threads),
                     thread == 0 ? whole.addend : GemmPart::Addend()});
  });
  parallel_for(dense.m, (threads - 1) * dense.n, [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float* c = whole.c + row * whole.gemm.c_stride;
      for (int other = 0; other + 1 < threads; ++other)
        std::transform(c, c + dense.n, sums + other * size + row * dense.n, c, std::plus<>());
      if (whole.rounded != nullptr)
        std::transform(c, c + dense.n, whole.rounded + row * dense.n, [](float sum) { return BFloat16(sum); });
    }
  });
}

void share(const GemmPart& whole) {
  const Gemm& gemm = whole.gemm;
  const int64_t work = round_up(gemm.m, kGemmRows) * round_up(gemm.n, kGemmColumns) * gemm.k;
  const auto threads = static_cast<int>(std::clamp<int64_t>(work / kMultiplicationsPerThread, 1, thread_count()));
  if (threads > 1 && whole.chain.empty() && gemm.m * gemm.n <= kMostSharedSums &&
      gemm.k >= 2 * threads * std::max(gemm.m, gemm.n))
    return share_depth(whole, threads);
  const bool keeps_rows = is_thin(gemm) || (swaps(gemm) && gemm.n >= threads * kGemmColumns);
  const int down = keeps_rows ? 1 : threads_down(gemm, threads);
  const int across = threads / down;
  run_parts(down * across, [&](int thread) {
    GemmPart part = whole;
    part.rows = part_in_multiples(gemm.m, kGemmRows, thread / across, down);
    part.columns = part_in_multiples(gemm.n, kGemmColumns, thread % across, across);
    return part;
  });
}

}  // namespace

void cpu_gemm(const Gemm& gemm, const float* a, const float* b, float* c, const Chain& chain,
              const Operands& operands) {
  if (gemm.m == 0 || gemm.n == 0) return;
  for (int64_t row = 0; row < gemm.m && gemm.k == 0 && !gemm.accumulate; ++row)
    std::fill_n(c + row * gemm.c_stride, gemm.n, 0.0F);
  if (gemm.k > 0) share({gemm, a, b, c, chain, operands, {0, gemm.m}, {0, gemm.n}, {0, gemm.k}});
}

std::unique_ptr<Kernel> own_gemm_kernel(const Gemm& gemm, const Chain& chain, const std::optional<Gemm>& addend) {
  const bool rounds = gemm.type != ElementType::Float32;
  if (rounds && (!multiplies_bfloat16_pairs() || gemm.m * gemm.n * gemm.k == 0)) return nullptr;
  const bool keeps_sums = addend || gemm.k > 2 * steps_in_block(gemm) || gemm.m * gemm.n <= kMostSharedSums;
  const auto body = [=](const KernelArgs& args) {
    if (!rounds && !addend) return cpu_gemm(gemm, args.inputs[0], args.inputs[1], args.outputs[0], chain, args);
    share({gemm,
           args.inputs[0],
           args.inputs[1],
           rounds ? reinterpret_cast<float*>(args.workspace) : args.outputs[0],
           chain,
           args,
           {0, gemm.m},
           {0, gemm.n},
           {0, gemm.k},
           {addend ? &*addend : nullptr, args.inputs[2], args.inputs[3]},
           rounds ? args.output<BFloat16>(0) : nullptr});
  };
  return make_kernel(body, rounds && keeps_sums ? gemm.m * gemm.n * kElementBytes : 0);
}

void cpu_gemm_by_strips(const Gemm& gemm, const float* a, const float* b, const StripReader& reader) {
  // Each range packs B again, so it counts for little work, and ranges are few.
  parallel_for_balanced(divide_up(gemm.m, kGemmRows), gemm.n / 4, [&](Range units) {
    const Range rows = {units.begin * kGemmRows, std::min(units.end * kGemmRows, gemm.m)};
    multiply_part({gemm, a, b, nullptr, {}, {}, rows, {0, gemm.n}, {0, gemm.k}}, reader);
  });
}

}  // namespace soybean
