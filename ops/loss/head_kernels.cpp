#include "ops/loss/head_kernels.h"

#include <algorithm>
#include <map>

#include "engine/core/box_op.h"
#include "engine/core/stream.h"
#include "ops/loss/label_losses_body.h"

namespace soybean {

namespace {

/// The words of a chunk: as many as have scores that stay in a CPU's last cache, or that keep all of a GPU busy.
int64_t chunk_width(const Tile& tile, bool is_gpu) {
  const int64_t elements = is_gpu ? 1 << 26 : 1 << 21;
  return std::min(tile.inputs[1].size(0),
                  std::max<int64_t>(round_up(elements / std::max<int64_t>(tile.inputs[2].volume(), 1), 64), 1024));
}

/// A tile of a head, as chunks of its words.
class HeadChunks {
 public:
  enum Product { Scores, InputGradient, WeightGradient };

  HeadChunks(const Tile& tile, Loops loops, const std::vector<Product>& products)
      : words_(tile.inputs[1][0]),
        features_(tile.inputs[1].size(1)),
        tokens_(tile.inputs[2].volume()),
        type_(tile.type),
        width_(chunk_width(tile, loops.gpu() != nullptr)) {
    // Tensor cores are fast only on rows of a multiple of 8, so the few words past the last such are a chunk apart.
    const int64_t aligned = loops.gpu() != nullptr ? words_.size() / 8 * 8 : words_.size();
    for (int64_t first = 0; first < aligned; first += width_) starts_.push_back(first);
    if (aligned < words_.size()) starts_.push_back(aligned);
    starts_.push_back(words_.size());
    for (int64_t chunk = 0; chunk < count(); ++chunk) {
      const int64_t words = scores(chunk).columns;
      for (const Product product : products) {
        if (kernels_.contains({product, words})) continue;
        const auto& kernel = kernels_[{product, words}] = loops.product(gemm(product, words).with_weight_of(tile));
        workspace_bytes_ = std::max(workspace_bytes_, kernel->workspace_bytes());
      }
    }
  }

  Gemm gemm(Product product, int64_t words) const {
    return product == Scores          ? Gemm::dense(tokens_, words, features_, false, true, type_)
           : product == InputGradient ? Gemm::dense(tokens_, features_, words, false, false, type_)
                                      : Gemm::dense(words, features_, tokens_, true, false, type_);
  }

  int64_t workspace_bytes() const { return workspace_bytes_; }
  int64_t most_scores() const { return tokens_ * width_; }
  int64_t count() const { return std::ssize(starts_) - 1; }
  int64_t first_word(int64_t chunk) const { return words_.begin + starts_[chunk]; }
  Grid scores(int64_t chunk) const { return {tokens_, starts_[chunk + 1] - starts_[chunk]}; }

  /// The chunk's rows in a tile of the weight or of its gradient.
  template <typename Pointer>
  auto* rows(Pointer weight, int64_t chunk) const {
    return (weight + starts_[chunk] * features_).template as<float>();
  }

  /// Its scores among those that are kept.
  template <typename Pointer>
  auto* kept(Pointer scores, int64_t chunk) const {
    return (scores + starts_[chunk] * tokens_).template as<float>();
  }

  void multiply(Product product, int64_t chunk, const Operands& operands, const KernelArgs& args) const {
    kernels_.at({product, scores(chunk).columns})->run(Loops::with(operands, args));
  }

 private:
  Range words_;
  int64_t features_;
  int64_t tokens_;
  ElementType type_;
  int64_t width_;
  /// Where each chunk starts among the tile's words, and then their number.
  std::vector<int64_t> starts_;
  std::map<std::pair<Product, int64_t>, std::shared_ptr<Kernel>> kernels_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace

int64_t head_workspace_on_gpu(const Tile& tile) {
  const int64_t tokens = tile.inputs[2].volume();
  const int64_t width = chunk_width(tile, true);
  const int64_t features = tile.inputs[1].size(1);
  WorkspaceLayout layout;
  layout.add(tokens * width, tile.type);
  layout.add(tokens * features);
  layout.add(tile.stored ? width * features : 0, tile.type);
  return layout.bytes();
}

std::unique_ptr<Kernel> head_kernel(const Tile& tile, Loops loops) {
  const HeadChunks chunks(tile, loops, {HeadChunks::Scores});
  WorkspaceLayout layout(chunks.workspace_bytes());
  const bool keeps = tile.outputs.size() > 2;
  const auto passing = layout.add(keeps ? 0 : chunks.most_scores(), tile.type);
  const auto run = [=, type = tile.type, weight_type = tile.stored.value_or(tile.type)](const KernelArgs& args) {
    for (int64_t i = 0; i < chunks.count(); ++i) {
      float* scores = keeps ? chunks.kept(args.output(2, type), i) : passing.in(args);
      chunks.multiply(HeadChunks::Scores, i, {{args.inputs[0], chunks.rows(args.input(1, weight_type), i)}, {scores}},
                      args);
      loops.run_row_reduction(LabelScores{chunks.first_word(i), chunks.scores(i).columns, i > 0}, chunks.scores(i),
                              type, {{scores, args.inputs[2]}, args.outputs}, args);
    }
  };
  return make_kernel(run, layout.bytes());
}

std::unique_ptr<Kernel> head_gradient_kernel(const Tile& tile, Loops loops, bool wants_dx, bool wants_dw) {
  const bool kept = tile.inputs.size() > 5;
  std::vector<HeadChunks::Product> products;
  if (!kept) products.push_back(HeadChunks::Scores);
  if (wants_dx) products.push_back(HeadChunks::InputGradient);
  if (wants_dw) products.push_back(HeadChunks::WeightGradient);
  const HeadChunks chunks(tile, loops, products);
  const int64_t elements = tile.inputs[0].volume();
  WorkspaceLayout layout(chunks.workspace_bytes());
  const auto scores = layout.add(chunks.most_scores(), tile.type);
  const auto sum = layout.add(wants_dx && chunks.count() > 1 ? elements : 0);
  const auto run = [=, type = tile.type, weight_type = tile.stored.value_or(tile.type)](const KernelArgs& args) {
    const auto& in = args.inputs;
    for (int64_t i = 0; i < chunks.count(); ++i) {
      const float* w = chunks.rows(args.input(1, weight_type), i);
      if (!kept) chunks.multiply(HeadChunks::Scores, i, {{in[0], w}, {scores.in(args)}}, args);
      const float* found = kept ? chunks.kept(args.input(5, type), i) : scores.in(args);
      loops.run_elementwise(LabelScoresGradient{chunks.first_word(i)}, chunks.scores(i), type,
                            {{found, in[2], in[3], in[4]}, {scores.in(args)}}, args);
      if (wants_dw)
        chunks.multiply(HeadChunks::WeightGradient, i,
                        {{scores.in(args), in[0]}, {chunks.rows(args.output(wants_dx ? 1 : 0, type), i)}}, args);
      if (!wants_dx) continue;
#ifdef SOYBEAN_WITH_CUDA
      if (loops.gpu() != nullptr && chunks.count() > 1 && weight_type == type) {
        Gemm term = chunks.gemm(HeadChunks::InputGradient, chunks.scores(i).columns);
        term.accumulate = i > 0;
        run_gemm_on_gpu(term, scores.in(args), w, sum.in(args), *loops.gpu());
        if (i + 1 == chunks.count()) args.stream->apply(BoxOp::run(args.output(0, type), elements, sum.in(args)));
        continue;
      }
#endif
      // Each chunk's term is written in dx, and the terms are summed in float32.
      chunks.multiply(HeadChunks::InputGradient, i, {{scores.in(args), w}, {args.outputs[0]}}, args);
      const ElementPointer term = args.output(0, type);
      if (i + 1 < chunks.count()) {
        args.stream->apply(i == 0 ? BoxOp::run(sum.in(args), elements, term)
                                  : BoxOp::run(sum.in(args), elements, sum.in(args), term));
      } else if (i > 0) {
        args.stream->apply(BoxOp::run(term, elements, term, sum.in(args)));
      }
    }
  };
  return make_kernel(run, layout.bytes());
}

}  // namespace soybean
