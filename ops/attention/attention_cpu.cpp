#include <algorithm>
#include <span>

#include "engine/core/box_op.h"
#include "engine/core/stream.h"
#include "ops/attention/extras.h"

namespace soybean {

namespace {

/// A thread takes one group of heads of one sample at a time, in blocks that stay in its cache.
class CpuAttention final : public Kernel {
 public:
  explicit CpuAttention(const AttentionTile& tile)
      : tile_(tile),
        tasks_(tile.samples.size() * tile.groups.size()),
        threads_(static_cast<int>(std::min<int64_t>(tasks_, thread_count()))),
        spans_(tile.samples.size()) {
    const int64_t queries = std::min(tile.queries.size(), kMostQueries);
    labels_ = layout_.add(tile.samples.size() * tile.keys);
    extras_ = ScoreExtras(tile, layout_, Loops());
    for (int thread = 0; thread < threads_; ++thread) {
      buffers_.push_back({layout_.add(queries * tile.keys), layout_.add(tile.is_gradient ? queries * tile.keys : 0),
                          layout_.add(queries)});
    }
    for (std::vector<Span>& spans : spans_) spans.reserve(divide_up(tile.queries.size(), kLeastQueries));
  }

  int64_t workspace_bytes() const override { return layout_.bytes(); }

  void run(const KernelArgs& args) override {
    const AttentionTile::Named named = tile_.name(args, ElementType::Float32);
    Loops().run_elementwise(KeyLabels{tile_.keys}, {tile_.samples.size(), tile_.keys}, ElementType::Float32,
                            {{named.mask, named.segments}, {labels_.in(args)}}, args);
    for (int64_t sample = 0; sample < tile_.samples.size(); ++sample) find_spans(sample, named, args);
    for (int i = tile_.gradients_are_one ? 0 : 1; tile_.is_gradient && i < tile_.typed_outputs(); ++i)
      args.stream->apply(BoxOp::run(args.outputs[i], tile_.samples.size() * tile_.keys * named.dk.stride));
    extras_.begin(named, args);
    parallel_run_balanced(threads_, tasks_, tile_.repeats * tile_.queries.size() * tile_.keys * 4,
                          [&](int thread, Range own) {
                            for (int64_t task = own.begin; task < own.end; ++task)
                              run_group(task / tile_.groups.size(), task % tile_.groups.size(), thread, named, args);
                          });
  }

 private:
  static constexpr int64_t kMostQueries = 128;
  /// Shorter documents share a block, since small products are slow.
  static constexpr int64_t kLeastQueries = 16;

  struct Buffers {
    WorkspaceLayout::Region scores;
    WorkspaceLayout::Region gradients;
    WorkspaceLayout::Region dots;
  };

  /// Some positions, and the keys from the first to the last that any of them sees.
  struct Span {
    Range queries;
    Range keys;
  };

  struct Block : Span {
    int64_t sample = 0;
    int64_t head = 0;
  };

  /// A span computes all of the square on a causal mask's diagonal, so it is kept small beside the keys before it.
  int64_t most_queries(int64_t first) const {
    const Range keys = tile_.keys_near({first, first + 1});
    return keys.end < tile_.keys ? std::clamp<int64_t>(keys.size() / 64 * 32, 32, kMostQueries) : kMostQueries;
  }

  /// A span ends where a segment does, so that its keys are those of one document.
  void find_spans(int64_t sample, const AttentionTile::Named& named, const KernelArgs& args) {
    const auto segment = [&](int64_t position) {
      return KeyLabel::at(nullptr, named.segments, sample * tile_.keys + position);
    };
    const int32_t* labels = reinterpret_cast<const int32_t*>(labels_.in(args)) + sample * tile_.keys;
    spans_[sample].clear();
    for (int64_t first = tile_.queries.begin, end = first; first < tile_.queries.end; first = end) {
      int32_t least = segment(first);
      int32_t most = least;
      for (; end < std::min(first + most_queries(first), tile_.queries.end); ++end) {
        if (end - first >= kLeastQueries && segment(end) != segment(end - 1)) break;
        least = std::min(least, segment(end));
        most = std::max(most, segment(end));
      }
      const auto may_be_seen = [&](int64_t key) { return labels[key] >= least && labels[key] <= most; };
      Range keys = tile_.keys_near({first, end});
      while (keys.size() > 1 && !may_be_seen(keys.begin)) ++keys.begin;
      while (keys.size() > 1 && !may_be_seen(keys.end - 1)) --keys.end;
      spans_[sample].push_back({{first, end}, keys});
    }
  }

  void run_group(int64_t sample, int64_t group, int thread, const AttentionTile::Named& named,
                 const KernelArgs& args) const {
    for (const Span& span : spans_[sample]) {
      for (int64_t head = group * tile_.repeats; head < (group + 1) * tile_.repeats; ++head) {
        const Block block{span, sample, head};
        tile_.is_gradient ? backward(block, buffers_[thread], named, args)
                          : forward(block, buffers_[thread], named, args);
      }
    }
  }

  using Tokens = AttentionTile::Tokens;

  float* queries_in(const Tokens& tokens, const Block& block) const {
    return tokens.at(block.sample, block.queries.begin - tile_.queries.begin).as<float>() + block.head * tile_.width;
  }
  float* keys_in(const Tokens& tokens, const Block& block) const {
    return tokens.at(block.sample, block.keys.begin).as<float>() + block.head / tile_.repeats * tile_.width;
  }

  /// scores = rows like q's times the transpose of rows like k's.
  void to_scores(const Block& block, const Tokens& queries, const Tokens& keys, float* scores) const {
    const auto [rows, columns] = grid_for(block);
    run_gemm_on_cpu({rows, columns, tile_.width, false, true, queries.stride, keys.stride, columns},
                    queries_in(queries, block), keys_in(keys, block), scores);
  }

  void to_queries(const Block& block, const float* scores, const Tokens& keys, const Tokens& queries) const {
    const auto [rows, columns] = grid_for(block);
    run_gemm_on_cpu({rows, tile_.width, columns, false, false, columns, keys.stride, queries.stride}, scores,
                    keys_in(keys, block), queries_in(queries, block));
  }

  void add_to_keys(const Block& block, const float* scores, const Tokens& queries, const Tokens& keys) const {
    const auto [rows, columns] = grid_for(block);
    run_gemm_on_cpu({columns, tile_.width, rows, true, false, columns, queries.stride, keys.stride, true}, scores,
                    queries_in(queries, block), keys_in(keys, block));
  }

  static Grid grid_for(const Block& block) { return {block.queries.size(), block.keys.size()}; }

  ScoreBlock scores_of(const Block& block) const {
    return tile_.scores(tile_.rows(block.sample, {block.head, block.head + 1}, block.queries, block.keys.begin),
                        tile_.keys);
  }

  template <bool IsGradient>
  void weigh(const Block& block, const ScoreBlock& scores, const Operands& operands, const KernelArgs& args) const {
    const auto run = [&](const auto& body) {
      Loops().run_elementwise(body, grid_for(block), ElementType::Float32, operands, args);
    };
    draws_.p > 0 ? run(ScoreWeights<true, IsGradient>{scores, draws_})
                 : run(ScoreWeights<false, IsGradient>{scores, draws_});
  }

  void forward(const Block& block, const Buffers& buffers, const AttentionTile::Named& t,
               const KernelArgs& args) const {
    const ScoreBlock body = scores_of(block);
    float* scores = buffers.scores.in(args);
    to_scores(block, t.q, t.k, scores);
    extras_.apply(body, grid_for(block), {{scores, labels_.in(args), t.segments}}, t, args);
    Loops().run_row_reduction(ScoreSums{body}, grid_for(block), ElementType::Float32,
                              {{scores, labels_.in(args), t.segments}, {t.lse}}, args);
    weigh<false>(block, body, {{scores, labels_.in(args), t.segments, t.lse}, {scores}}, args);
    to_queries(block, scores, t.v, t.o);
  }

  void backward(const Block& block, const Buffers& buffers, const AttentionTile::Named& t,
                const KernelArgs& args) const {
    const ScoreBlock body = scores_of(block);
    float* weights = buffers.scores.in(args);
    float* gradients = buffers.gradients.in(args);
    float* dots = buffers.dots.in(args);
    to_scores(block, t.q, t.k, weights);
    extras_.apply(body, grid_for(block), {{weights, labels_.in(args), t.segments}}, t, args);
    to_scores(block, t.dy, t.v, gradients);
    Loops().run_row_reduction(OutputDots{{}, body.rows, tile_.width}, {block.queries.size(), tile_.width},
                              ElementType::Float32, {{t.o.first.as<float>(), t.dy.first.as<float>()}, {dots}}, args);
    weigh<true>(block, body, {{weights, labels_.in(args), t.segments, t.lse, gradients, dots}, {weights, gradients}},
                args);
    extras_.pass_gradient(body, grid_for(block), gradients, t, args);
    to_queries(block, gradients, t.k, t.dq);
    add_to_keys(block, gradients, t.q, t.dk);
    add_to_keys(block, weights, t.dy, t.dv);
  }

  AttentionTile tile_;
  WeightDraws draws_ = tile_.draws();
  int64_t tasks_;
  int threads_;
  /// For each sample, of the run under way.
  std::vector<std::vector<Span>> spans_;
  WorkspaceLayout layout_;
  WorkspaceLayout::Region labels_;
  ScoreExtras extras_;
  std::vector<Buffers> buffers_;
};

}  // namespace

std::unique_ptr<Kernel> attention_on_cpu(const AttentionTile& tile) { return std::make_unique<CpuAttention>(tile); }

}  // namespace soybean
