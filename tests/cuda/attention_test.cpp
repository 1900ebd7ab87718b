#include <cmath>

#include "engine/device/cuda/cuda_stream.h"
#include "engine/device/cuda/trial.h"
#include "ops/attention/attention_cudnn.h"
#include "tests/cuda/strict_backend.h"
#include "tests/support/catch.h"
#include "tests/support/log_lines.h"
#include "tests/training/language_step.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"

namespace soybean {
namespace {

constexpr ElementType kNarrow = ElementType::BFloat16;

/// The kernels of attention and its gradient on the last device, when the op is split by `index`.
std::vector<Compute> attention_kernels(const ModelGraphs& graphs, const Cuts& cuts = {}, const char* index = "n") {
  const Graph& graph = *graphs.planned().graph;
  Plan plan = data_parallel_plan(graph, cuts);
  for (size_t i = 0; i < graph.groups().size(); ++i) {
    if (graph.groups()[i].op == "attention") std::ranges::fill(plan.splits[i], graph.groups()[i].indices.find(index));
  }
  std::vector<Compute> kernels;
  const Program program = lower(graph, plan);
  for (const Instruction& instruction : program.devices.back().instructions) {
    for (const Compute& kernel : instruction.kernels()) {
      if (dynamic_cast<const AttentionOp*>(kernel.op.get()) != nullptr) kernels.push_back(kernel);
    }
  }
  REQUIRE(kernels.size() == 2);
  return kernels;
}

AttentionTile tile_of(const Compute& kernel) {
  return {dynamic_cast<const AttentionOp&>(*kernel.op).kind(), kernel.tile};
}

/// What cuDNN's documentation says of one call's graph, worked out on the host.
class DocumentedCall {
 public:
  DocumentedCall(const CudnnAttention& call, const Operands& operands)
      : call_(call), tile_(call.tile), operands_(operands), first_mask_(tile_.is_gradient ? 6 : 3) {}

  void run() const {
    for (int64_t n = 0; n < call_.samples; ++n) {
      std::vector<double> dk(tile_.keys * tile_.key_stride(false));
      std::vector<double> dv(dk.size());
      for (int64_t head = 0; head < tile_.heads(); ++head) {
        for (int64_t i = 0; i < tile_.queries.size(); ++i) run_query(n, head, i, dk, dv);
      }
      for (int64_t at = 0; tile_.is_gradient && at < std::ssize(dk); ++at) {
        const int64_t row = tile_.key_stride(false);
        const int64_t place = (n * tile_.keys + at / row) * tile_.key_stride(tile_.gradients_are_one) + at % row;
        operands_.output<BFloat16>(1)[place] = BFloat16(static_cast<float>(dk[at]));
        operands_.output<BFloat16>(2)[place] = BFloat16(static_cast<float>(dv[at]));
      }
    }
  }

 private:
  double read(int input, int64_t at) const { return static_cast<float>(operands_.input<BFloat16>(input)[at]); }

  double dot(int a, int64_t a_start, int b, int64_t b_start) const {
    double sum = 0;
    for (int64_t d = 0; d < tile_.width; ++d) sum += read(a, a_start + d) * read(b, b_start + d);
    return sum;
  }

  void run_query(int64_t n, int64_t head, int64_t i, std::vector<double>& dk, std::vector<double>& dv) const {
    const int64_t row = (n * tile_.heads() + head) * tile_.queries.size() + i;
    const int64_t shared = head / tile_.repeats * tile_.width;
    const auto query = [&](bool is_one) {
      return (n * tile_.queries.size() + i) * tile_.query_stride(is_one) + head * tile_.width;
    };
    const auto key = [&](int64_t s) { return (n * tile_.keys + s) * tile_.key_stride(tile_.qkv_is_one) + shared; };
    const double scale = tile_.settings.scale.value();
    std::vector<double> scores(tile_.keys);
    for (int64_t s = 0; s < tile_.keys; ++s) {
      scores[s] = scale * dot(0, query(tile_.qkv_is_one), 1, key(s));
      if (call_.bias_rows > 0)
        scores[s] += read(first_mask_, (n * call_.bias_rows + i % call_.bias_rows) * call_.row_stride() + s);
      if (s > i + call_.right_bound.value_or(tile_.keys) || s <= i - call_.left_bound.value_or(i + 1))
        scores[s] = -std::numeric_limits<double>::infinity();
    }
    const double most = std::ranges::max(scores);
    double total = 0;
    for (const double score : scores) total += std::exp(score - most);
    const double lse = tile_.is_gradient ? operands_.inputs[5][row] : most + std::log(total);

    std::vector<double> result(tile_.width);
    for (int64_t s = 0; s < tile_.keys; ++s) {
      const double weight = std::exp(scores[s] - lse);
      const double kept = call_.dropout_elements() == 0
                              ? 1
                              : read(first_mask_ + (call_.bias_rows > 0 ? 1 : 0), row * call_.row_stride() + s) /
                                    (1 - tile_.settings.dropout);
      const double slope =
          tile_.is_gradient
              ? weight * scale * (dot(4, query(false), 2, key(s)) * kept - dot(3, query(false), 4, query(false)))
              : 0;
      for (int64_t d = 0; d < tile_.width; ++d) {
        result[d] += tile_.is_gradient ? slope * read(1, key(s) + d) : weight * kept * read(2, key(s) + d);
        if (!tile_.is_gradient) continue;
        dk[s * tile_.key_stride(false) + shared + d] += slope * read(0, query(tile_.qkv_is_one) + d);
        dv[s * tile_.key_stride(false) + shared + d] += weight * kept * read(4, query(false) + d);
      }
    }
    for (int64_t d = 0; d < tile_.width; ++d)
      operands_.output<BFloat16>(0)[query(tile_.gradients_are_one) + d] = BFloat16(static_cast<float>(result[d]));
    if (!tile_.is_gradient) operands_.outputs[1][row] = static_cast<float>(lse);
  }

  const CudnnAttention& call_;
  const AttentionTile& tile_;
  Operands operands_;
  int first_mask_;
};

TEST_CASE("the bias, dropout mask and bounds that cuDNN is given make it compute our attention", "[cuda]") {
  const std::vector<LanguageBlock> blocks = {
      {{2, 2, true, {}, 0.2, "key"}, 44, 8, true, true},       {{4, 2, true}, 44, 8, false, false, true},
      {{4, 1, true, {}, 0.1, "key", 9}, 44, 8, false, true},   {{2, 2, true, {}, 0, "", 30}, 44, 8},
      {{2, 2, false, {}, 0, "", 7}, 44, 8, false, true, true}, {{2, 2, false, {}, 0.3, "key"}, 21, 8, true, true}};
  int in_several_calls = 0;
  for (size_t i = 0; i < blocks.size(); ++i) {
    const ModelGraphs graphs = blocks[i].graphs(4, kNarrow);
    for (const auto& [cuts, index] : {std::pair(Cuts{}, "n"), {{2}, "n"}, {{2}, "t"}}) {
      for (const Compute& kernel : attention_kernels(graphs, cuts, index)) {
        with_standin_context({Precision::Bf16}, 40 << 10, [&](CudaContext& context) {
          const AttentionTile tile = tile_of(kernel);
          CAPTURE(i, tile.samples.begin, tile.queries.begin, tile.is_gradient);
          const CudnnAttention fused(tile, kNarrow, CudnnTarget::of(context));
          REQUIRE(fused.obstacle.empty());
          in_several_calls += fused.samples < tile.samples.size() ? 1 : 0;
          const auto call = [&](const KernelArgs& args) {
            standin::launch(native_stream(*args.stream), [=] { DocumentedCall(fused, args).run(); }, {});
          };
          const TrialTile operands = attention_trial(tile, kernel.tile);
          Trial trial(operands, context);
          trial.take_reference(*attention_by_products(tile, kNarrow, context));
          // The start-up proof allows 8e-3 between two kernels that both round their weights.
          CHECK(trial.distance(*fused.around(make_kernel(call))) < 4e-3);
          CHECK_FALSE(trial.overflows(*fused.around(make_kernel(call))));
          // A kernel that gave a score of 0 to the keys past the last would overflow only where lse is very low.
          const auto careless = [&](const KernelArgs& args) {
            call(args);
            const auto spoil = [=] { args.output<BFloat16>(0)[0] = BFloat16(0 * std::exp(-args.inputs[5][0])); };
            standin::launch(native_stream(*args.stream), spoil, {});
          };
          if (tile.is_gradient) CHECK(trial.overflows(*fused.around(make_kernel(careless))));
        });
      }
    }
  }
  CHECK(in_several_calls > 0);
}

TEST_CASE("our own attention's launches grow with the batch only once its workspace is full", "[cuda]") {
  const LanguageBlock block{{4, 2, true, {}, 0.1, "key"}, 24, 8, false, true};
  const auto launches = [&](int64_t batch, int64_t workspace_limit) {
    int64_t all = 0;
    const ModelGraphs graphs = block.graphs(batch, kNarrow);
    for (const Compute& kernel : attention_kernels(graphs)) {
      with_standin_context({Precision::Bf16}, workspace_limit, [&](CudaContext& context) {
        const std::unique_ptr<Kernel> own = attention_by_products(tile_of(kernel), kNarrow, context);
        CHECK(own->workspace_bytes() <= workspace_limit);
        CHECK(own->workspace_bytes() <= kernel.op->work(kernel.tile, 0, DeviceKind::Gpu).workspace);
        const TrialTile operands = attention_trial(tile_of(kernel), kernel.tile);
        Trial trial(operands, context);
        const auto counted = [&](const KernelArgs& args) {
          all -= standin::counts().launches;
          own->run(args);
          all += standin::counts().launches;
        };
        trial.take_reference(*through_host(kernel.op->cpu_kernel(kernel.tile), operands));
        CHECK(trial.distance(*make_kernel(counted, own->workspace_bytes())) < 8e-3);
      });
    }
    return all;
  };
  constexpr int64_t kRoom = 512 << 10;
  const int64_t one = launches(1, kRoom);
  CHECK(launches(3, kRoom) == one);
  CHECK(launches(8, kRoom) == one);
  CHECK(launches(32, kRoom) > one);
  CHECK(launches(32, 4 * kRoom) == one);
}

TEST_CASE("one line of the log says which attention runs, and why", "[cuda]") {
  const ModelGraphs graphs = LanguageBlock{{2, 2, true}, 8}.graphs(2);
  const LogLines log;
  Runner(graphs, data_parallel_plan(*graphs.planned().graph, {2}),
         only(make_standin_backend({0, 1}, {}, roomy_gpus(1))))
      .executor();
  CHECK(log.count("Attention") == 1);
  CHECK(log.has("Attention runs as matrix products, since cuDNN's fused attention needs the precision bf16."));
}

}  // namespace
}  // namespace soybean
