#include "ops/attention/attention_cudnn.h"

#include "engine/core/log.h"
#include "engine/core/text.h"
#include "ops/attention/masks_body.h"

namespace soybean {

namespace {

constexpr ElementType kNarrow = ElementType::BFloat16;

}  // namespace

TrialTile attention_trial(const AttentionTile& shape, const Tile& tile) {
  const ops::AttentionSettings& settings = shape.settings;
  TrialTile trial{fmt::format("{}attention{} of {} over {} keys", settings.causal ? "causal " : "",
                              shape.is_gradient ? "'s gradients" : "", to_string(tile.inputs[0]), shape.keys),
                  tile.type};
  trial.variant =
      fmt::format(", {} {} {} {} {} {} {} {} {}", shape.width, shape.repeats, shape.all_queries, settings.scale.value(),
                  settings.window, settings.dropout, shape.has_mask, shape.has_segments, shape.gradients_are_one);
  for (const Box& input : tile.inputs) {
    const auto place = std::ssize(trial.inputs) - shape.typed_inputs();
    const bool is_lse = shape.is_gradient && place == 0;
    trial.inputs.push_back({input.volume(), place < 0 ? tile.type
                                            : is_lse  ? ElementType::Float32
                                                      : ElementType::Int32});
  }
  for (const Box& output : tile.outputs) {
    trial.outputs.push_back(
        {output.volume(), std::ssize(trial.outputs) < shape.typed_outputs() ? tile.type : ElementType::Float32});
  }
  // Scores and lse near -120, as trained models can have. Up to 9.25, cuDNN's backward pass on Hopper then overflows at
  // some lengths.
  constexpr float kLowScore = -120;
  const auto shift = static_cast<float>(
      std::sqrt(-kLowScore / (static_cast<double>(shape.width) * std::max(settings.scale.value(), 1e-3))));
  trial.extreme_inputs = trial.inputs;
  trial.extreme_inputs[0].shift = shift;
  if (shape.qkv_is_one) {
    trial.extreme_inputs[0].shift_run = shape.query_stride(false);
  } else {
    trial.extreme_inputs[1].shift = -shift;
  }
  if (shape.is_gradient) trial.extreme_inputs[shape.typed_inputs()].shift = kLowScore;
  return trial;
}

CudnnAttention::CudnnAttention(const AttentionTile& shape, ElementType type, const CudnnTarget& target) : tile(shape) {
  const int64_t first = tile.queries.begin;
  const bool has_window = tile.behind() < tile.queries.end - 1;
  if (first + tile.ahead() < tile.keys - 1) right_bound = first + tile.ahead();
  // cuDNN takes no left bound under 1, and the bias then does the window's work.
  if (has_window && tile.behind() >= first) left_bound = tile.behind() + 1 - first;
  const bool by_query = tile.has_segments || (has_window && !left_bound);
  bias_rows = by_query ? tile.queries.size() : tile.has_mask ? 1 : 0;
  const int64_t masks = (bias_elements() + dropout_elements()) * element_bytes(kNarrow);
  // To add in a fixed order, cuDNN stores the scores' gradient.
  const int64_t stored = tile.is_gradient && target.settings.deterministic
                             ? tile.heads() * tile.queries.size() * tile.keys * element_bytes(kNarrow)
                             : 0;
  const int64_t room = std::min(target.workspace_limit / 2, kAttentionWorkspaceBytes);
  samples = tile.samples.size();
  for (int64_t fewer = samples - 1; fewer > 0 && samples * (masks + stored) > room; --fewer) {
    // Each call's part of lse must start at a multiple of 16 bytes.
    if (tile.samples.size() % fewer == 0 && fewer * tile.heads() * tile.queries.size() % 4 == 0) samples = fewer;
  }

  if (target.compute_capability < 80) {
    obstacle = "cuDNN's fused attention needs a GPU of compute capability 8.0 or more";
  } else if (type != kNarrow) {
    obstacle = "cuDNN's fused attention needs the precision bf16";
  } else if (tile.has_bias || tile.settings.cap > 0) {
    obstacle = "we give cuDNN's fused attention no soft cap and no learned bias";
  } else if (tile.width % 8 != 0) {
    obstacle = fmt::format("cuDNN's fused attention needs heads of a multiple of 8 elements, not {}", tile.width);
  } else if (tile.settings.dropout == 1 || tile.all_queries - tile.behind() > tile.keys) {
    obstacle = "cuDNN's fused attention cannot drop all weights, or have a window that holds no key";
  } else if (tile.is_gradient && target.library_version <= 91500 && (tile.keys | tile.queries.size()) % 128 != 0) {
    // Such releases read out of bounds there, which a trial could not recover from.
    obstacle = "cuDNN's fused attention needs cuDNN 9.15.1 for lengths that are not multiples of 128";
  } else if (samples * masks > target.workspace_limit) {
    obstacle = fmt::format("the masks for cuDNN's fused attention would take {}, and the workspace has {}",
                           format_bytes(samples * masks), format_bytes(target.workspace_limit));
  }
}

std::unique_ptr<Kernel> CudnnAttention::around(std::shared_ptr<Kernel> call) const {
  WorkspaceLayout layout(call->workspace_bytes());
  const auto bias = layout.add(bias_elements(), kNarrow);
  const auto kept = layout.add(dropout_elements(), kNarrow);
  const auto run = [*this, bias, kept, call = std::move(call)](const KernelArgs& args) {
    const AttentionTile::Named t = tile.name(args, kNarrow);
    const int64_t queries = tile.heads() * tile.queries.size();
    const auto write = [&](const auto& body, int64_t rows, const Operands& operands) {
      launch_elementwise(body,
                         Launch{checked_grid(rows, row_stride()), kNarrow, operands, args.stream, args.on_device});
    };
    for (int64_t first = 0; first < tile.samples.size(); first += samples) {
      const auto part = [&](const AttentionTile::Tokens& tokens) { return tokens.at(first).as<float>(); };
      float* lse = t.lse + first * queries;
      Operands operands = tile.is_gradient ? Operands{{part(t.q), part(t.k), part(t.v), part(t.o), part(t.dy), lse},
                                                      {part(t.dq), part(t.dk), part(t.dv)}}
                                           : Operands{{part(t.q), part(t.k), part(t.v)}, {part(t.o), lse}};
      int input = tile.is_gradient ? 6 : 3;
      if (bias_rows > 0) {
        ScoreRows rows = tile.rows(first, {0, 1}, {tile.queries.begin, tile.queries.begin + bias_rows}, 0);
        // A row that all queries share hides no key for being far off.
        if (bias_rows < tile.queries.size())
          rows.behind = rows.ahead = static_cast<int32_t>(tile.all_queries + tile.keys);
        write(ScoreBias{rows}, samples * bias_rows, {{t.mask, t.segments}, {bias.in(args)}});
        operands.inputs[input++] = bias.in(args);
      }
      if (dropout_elements() > 0) {
        write(KeptWeights{tile.rows(first, {0, tile.heads()}, tile.queries, 0), tile.draws()}, samples * queries,
              {{}, {kept.in(args)}});
        operands.inputs[input] = kept.in(args);
      }
      call->run(Loops::with(operands, args));
    }
    if (!tile.has_mask || tile.is_gradient) return;
    launch_elementwise(BlindQueries{tile.rows(0, {0, tile.heads()}, tile.queries, 0), tile.width},
                       Launch{checked_grid(tile.samples.size() * queries, 1),
                              kNarrow,
                              {{}, {t.o.first.as<float>(), t.lse}},
                              args.stream});
  };
  return make_kernel(run, layout.bytes());
}

std::unique_ptr<Kernel> attention_on_gpu(const AttentionTile& shape, const Tile& tile, CudaContext& context) {
  const auto own = [&] { return attention_by_products(shape, tile.type, context); };
  const CudnnAttention fused(shape, tile.type, CudnnTarget::of(context));
  std::string obstacle = fused.obstacle;
  std::unique_ptr<Kernel> kernel;
#ifdef SOYBEAN_WITH_CUDNN_FRONTEND
  if (obstacle.empty()) {
    // Each layer has its own masks for dropout, so layers share cuDNN's part of the kernel, and not all of it.
    const TrialTile trial = attention_trial(shape, tile);
    std::shared_ptr<Kernel>& call = context.compiled()[trial.key()];
    const auto build = [&] {
      call = std::move(attention_graph(fused, CudnnTarget::of(context))->kernels(context, 1).front());
      Kernels kernels;
      kernels.push_back(fused.around(call));
      return kernels;
    };
    obstacle = prove(trial, own, {{"cuDNN's fused attention", build}}, context).why_plain;
    if (obstacle.empty()) kernel = fused.around(call);
  }
#else
  if (obstacle.empty()) obstacle = "this build lacks cudnn-frontend, which cuDNN's fused attention needs";
#endif
  const std::string way = kernel ? "cuDNN's fused kernel" : "matrix products, since " + obstacle;
  if (context.settings().tries_kernels && context.notices().is_news("attention as " + way))
    log_info(fmt::format("Attention{} runs as {}.", shape.is_gradient ? "'s backward pass" : "", way));
  return kernel ? std::move(kernel) : own();
}

}  // namespace soybean
