#include <algorithm>

#include "engine/core/box_op.h"
#include "engine/core/stream.h"
#include "ops/attention/attention_body.h"
#include "ops/attention/attention_tile.h"

namespace soybean {

namespace {

/// A CPU's thread takes one group of heads at a time, in blocks that stay in its cache. A GPU takes all groups at once,
/// as batched products.
class BlockedAttention final : public Kernel {
 public:
  BlockedAttention(const AttentionTile& tile, Loops loops) : tile_(tile), loops_(loops) {
    const bool on_gpu = loops.gpu() != nullptr;
    together_ = on_gpu ? tile.groups.size() : 1;
    tasks_ = tile.samples.size() * tile.groups.size() / together_;
    threads_ = on_gpu ? 1 : static_cast<int>(std::min<int64_t>(tasks_, thread_count()));
    block_ =
        std::min(tile.queries.size(), on_gpu ? std::clamp<int64_t>((1 << 24) / (together_ * tile.keys), 64, 512) : 128);
    ones_ = layout_.add(tile.keys);
    const int64_t scores = together_ * block_ * tile.keys;
    for (int thread = 0; thread < threads_; ++thread)
      buffers_.push_back(
          {layout_.add(scores), layout_.add(tile.is_gradient ? scores : 0), layout_.add(together_ * block_)});
  }

  int64_t workspace_bytes() const override { return layout_.bytes(); }

  void run(const KernelArgs& args) override {
    BoxOp fill = BoxOp::run(ones_.in(args), tile_.keys);
    fill.fill = 1;
    if (!tile_.has_mask) args.stream->apply(fill);
    for (int i = 1; i <= 2 && tile_.is_gradient; ++i)
      args.stream->apply(BoxOp::run(args.outputs[i], tile_.samples.size() * tile_.keys * key_stride()));
    parallel_run_balanced(
        threads_, tasks_, tile_.repeats * tile_.queries.size() * tile_.keys * 4, [&](int thread, Range own) {
          for (int64_t task = own.begin; task < own.end; ++task) {
            for (int64_t repeat = 0; repeat < tile_.repeats; ++repeat) {
              for (int64_t first = 0; first < tile_.queries.size(); first += block_) {
                const Block block = block_at(task * together_ / tile_.groups.size(),
                                             task * together_ % tile_.groups.size(), repeat, first, args);
                tile_.is_gradient ? backward(block, buffers_[thread], args) : forward(block, buffers_[thread], args);
              }
            }
          }
        });
  }

 private:
  struct Buffers {
    WorkspaceLayout::Region scores;
    WorkspaceLayout::Region gradients;
    WorkspaceLayout::Region dots;
  };

  struct Block {
    int64_t queries = 0;
    /// The number of keys that any of its queries sees.
    int64_t keys = 0;
    /// Where it starts in tiles like q, like k, and like lse.
    int64_t query_start = 0;
    int64_t key_start = 0;
    int64_t lse_start = 0;
    const float* mask = nullptr;
    ScoreBlock scores;
    WeightDraws draws;
  };

  int64_t query_stride() const { return tile_.heads() * tile_.width; }
  int64_t key_stride() const { return tile_.groups.size() * tile_.width; }
  Grid grid_for(const Block& block) const { return {together_ * block.queries, block.keys}; }

  /// `sample`, `group` and `first` count from the tile's own first.
  Block block_at(int64_t sample, int64_t group, int64_t repeat, int64_t first, const KernelArgs& args) const {
    const ops::AttentionSettings& settings = tile_.settings;
    const int64_t length = tile_.queries.size();
    const int64_t queries = std::min(block_, length - first);
    const int64_t position = tile_.queries.begin + first;
    const int64_t head = group * tile_.repeats + repeat;
    const int64_t area = tile_.all_queries * tile_.keys;
    const int64_t whole_head =
        (tile_.samples.begin + sample) * settings.heads + tile_.groups.begin * tile_.repeats + head;
    return {queries,
            settings.causal ? std::min(tile_.keys, position + queries) : tile_.keys,
            (sample * length + first) * query_stride() + head * tile_.width,
            sample * tile_.keys * key_stride() + group * tile_.width,
            (sample * tile_.heads() + head) * length + first,
            // Any bits but zeros serve.
            tile_.has_mask ? args.inputs[tile_.is_gradient ? 6 : 3] + sample * tile_.keys : ones_.in(args),
            {Divisor(queries), static_cast<int32_t>(settings.causal ? position : tile_.keys), settings.causal,
             static_cast<float>(settings.scale.value()), tile_.repeats * length},
            {static_cast<float>(settings.dropout),
             settings.dropout < 1 ? static_cast<float>(1 / (1 - settings.dropout)) : 0, Random::hash(settings.key),
             whole_head * area + position * tile_.keys, settings.heads * area, tile_.repeats * area, tile_.keys}};
  }

  /// scores = rows like q's times the transpose of rows like k's.
  void to_scores(const Block& block, const float* queries, const float* keys, float* scores) const {
    loops_.run_product({block.queries,
                        block.keys,
                        tile_.width,
                        false,
                        true,
                        query_stride(),
                        key_stride(),
                        block.keys,
                        false,
                        ElementType::Float32,
                        together_,
                        {tile_.repeats * tile_.width, tile_.width, block.queries * block.keys}},
                       queries + block.query_start, keys + block.key_start, scores);
  }

  void to_queries(const Block& block, const float* scores, const float* keys, float* queries) const {
    loops_.run_product({block.queries,
                        tile_.width,
                        block.keys,
                        false,
                        false,
                        block.keys,
                        key_stride(),
                        query_stride(),
                        false,
                        ElementType::Float32,
                        together_,
                        {block.queries * block.keys, tile_.width, tile_.repeats * tile_.width}},
                       scores, keys + block.key_start, queries + block.query_start);
  }

  void add_to_keys(const Block& block, const float* scores, const float* queries, float* keys) const {
    loops_.run_product({block.keys,
                        tile_.width,
                        block.queries,
                        true,
                        false,
                        block.keys,
                        query_stride(),
                        key_stride(),
                        true,
                        ElementType::Float32,
                        together_,
                        {block.queries * block.keys, tile_.repeats * tile_.width, tile_.width}},
                       scores, queries + block.query_start, keys + block.key_start);
  }

  template <bool IsGradient>
  void weigh(const Block& block, const Operands& operands, const KernelArgs& args) const {
    const auto run = [&](const auto& body) {
      loops_.run_elementwise(body, grid_for(block), ElementType::Float32, operands, args);
    };
    block.draws.p > 0 ? run(ScoreWeights<true, IsGradient>{block.scores, block.draws})
                      : run(ScoreWeights<false, IsGradient>{block.scores, block.draws});
  }

  void forward(const Block& block, const Buffers& buffers, const KernelArgs& args) const {
    float* scores = buffers.scores.in(args);
    float* lse = args.outputs[1] + block.lse_start;
    to_scores(block, args.inputs[0], args.inputs[1], scores);
    loops_.run_row_reduction(ScoreSums{block.scores}, grid_for(block), ElementType::Float32,
                             {{scores, block.mask}, {lse}}, args);
    weigh<false>(block, {{scores, block.mask, lse}, {scores}}, args);
    to_queries(block, scores, args.inputs[2], args.outputs[0]);
  }

  void backward(const Block& block, const Buffers& buffers, const KernelArgs& args) const {
    const auto& in = args.inputs;
    float* weights = buffers.scores.in(args);
    float* gradients = buffers.gradients.in(args);
    float* dots = buffers.dots.in(args);
    to_scores(block, in[0], in[1], weights);
    to_scores(block, in[4], in[2], gradients);
    loops_.run_row_reduction(OutputDots{{}, Divisor(block.queries), tile_.repeats * tile_.width, query_stride()},
                             {together_ * block.queries, tile_.width}, ElementType::Float32,
                             {{in[3] + block.query_start, in[4] + block.query_start}, {dots}}, args);
    weigh<true>(block, {{weights, block.mask, in[5] + block.lse_start, gradients, dots}, {weights, gradients}}, args);
    to_queries(block, gradients, in[1], args.outputs[0]);
    add_to_keys(block, gradients, in[0], args.outputs[1]);
    add_to_keys(block, weights, in[4], args.outputs[2]);
  }

  AttentionTile tile_;
  Loops loops_;
  /// The number of groups in a block, and of queries.
  int64_t together_ = 1;
  int64_t block_ = 1;
  int64_t tasks_ = 1;
  int threads_ = 1;
  WorkspaceLayout layout_;
  WorkspaceLayout::Region ones_;
  std::vector<Buffers> buffers_;
};

}  // namespace

std::unique_ptr<Kernel> attention_by_blocks(const AttentionTile& tile, Loops loops) {
  return std::make_unique<BlockedAttention>(tile, loops);
}

}  // namespace soybean
