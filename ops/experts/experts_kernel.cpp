#include "ops/experts/experts_kernel.h"

#include <numeric>

#include "engine/core/stream.h"
#include "ops/experts/experts_body.h"
#include "ops/kernels/widen_body.h"

#ifdef SOYBEAN_WITH_CUDA
#include "engine/device/cuda/cuda_stream.h"
#endif

namespace soybean {
namespace {

struct ExpertsBuffers {
  WorkspaceLayout layout;
  /// The tables of Routes; rows of the channels, of the first product, of the hidden units and of an adapter's rank;
  /// and a widened matrix.
  WorkspaceLayout::Region routes, inputs, outputs, products, units, low, matrix;

  ExpertsBuffers(const ExpertsTile& tile, bool on_gpu) {
    const ElementType type = on_gpu ? tile.type : ElementType::Float32;
    routes = layout.add(3 * tile.slots() + tile.experts.size() + 1);
    inputs = layout.add(tile.slots() * tile.channels, type);
    outputs = tile.is_gradient ? layout.add(tile.slots() * tile.channels, type) : inputs;
    products = layout.add(tile.slots() * tile.pair() * tile.hidden, type);
    units = layout.add(tile.slots() * tile.hidden, type);
    low = layout.add(tile.slots() * std::max(tile.ranks[0], tile.ranks[1]), type);
    const bool widens = on_gpu && (tile.up.type != type || tile.down.type != type);
    matrix = layout.add(widens ? tile.pair() * tile.hidden * tile.channels : 0, type);
  }
};

/// It sorts the slots by expert on the host, so that each expert's rows take one product. A CPU works in float32.
class ExpertsKernel final : public Kernel {
 public:
  ExpertsKernel(const ExpertsTile& tile, Loops loops)
      : tile_(tile),
        loops_(loops),
        type_(on_gpu() ? tile.type : ElementType::Float32),
        width_(tile.pair() * tile.hidden),
        buffers_(tile, on_gpu()),
        chosen_(checked_grid(tile.slots(), 1).rows),
        tables_(3 * tile.slots() + tile.experts.size() + 1),
        ends_(tile.experts.size()) {}

  int64_t workspace_bytes() const override { return buffers_.layout.bytes(); }

  void run(const KernelArgs& args) override {
    sort(args);
    tile_.settings.pairs == ops::ExpertsSettings::Pairs::Interleaved ? run_with<2>(args) : run_with<1>(args);
  }

 private:
  using Region = WorkspaceLayout::Region;

  /// One of the two weights, as a product from `inputs` to `outputs`.
  struct Matrices {
    const float* first;
    StoredForm form;
    int64_t inputs;
    int64_t outputs;
    bool by_outputs;

    Matrices reversed() const { return {first, form, outputs, inputs, !by_outputs}; }
  };

  bool on_gpu() const { return loops_.gpu() != nullptr; }
  const int32_t* starts() const { return tables_.data() + 3 * tile_.slots(); }
  int64_t rows() const { return starts()[tile_.experts.size()]; }
  const float* input_after_chosen(const KernelArgs& args, int i) const { return args.inputs[tile_.chosen_input() + i]; }
  ElementPointer typed(Region region, const KernelArgs& args) const { return {args.workspace + region.offset, type_}; }

  Matrices up(const KernelArgs& args) const {
    return {input_after_chosen(args, 2), tile_.up, tile_.channels, width_, !tile_.settings.transposed};
  }
  Matrices down(const KernelArgs& args) const {
    return {input_after_chosen(args, 3), tile_.down, tile_.hidden, tile_.channels, !tile_.settings.transposed};
  }

  /// The factors of the adapter on the first product, or on the second.
  std::array<Matrices, 2> adapter(int which, const KernelArgs& args) const {
    const Matrices weight = which == 0 ? up(args) : down(args);
    const int input = tile_.adapter_input(which);
    const int64_t rank = tile_.ranks[which];
    return {Matrices{args.inputs[input], {tile_.type}, weight.inputs, rank, true},
            Matrices{args.inputs[input + 1], {tile_.type}, rank, weight.outputs, false}};
  }

  Routes routes(const KernelArgs& args) const {
    const auto* first = reinterpret_cast<const int32_t*>(buffers_.routes.in(args));
    const int64_t slots = tile_.slots();
    return {first, first + slots, first + 2 * slots, first + 3 * slots, tile_.choices};
  }

  void sort(const KernelArgs& args) {
    const int64_t slots = tile_.slots();
    args.stream->copy(chosen_.data(), input_after_chosen(args, 0), slots * kElementBytes);
#ifdef SOYBEAN_WITH_CUDA
    if (on_gpu()) SOYBEAN_CUDA(cudaStreamSynchronize, native_stream(*args.stream));
#endif
    const auto own = [&](int32_t expert) {
      return expert >= tile_.experts.begin && expert < tile_.experts.end ? expert - tile_.experts.begin : -1;
    };
    int32_t* firsts = tables_.data() + 3 * slots;
    std::fill_n(firsts, tile_.experts.size() + 1, 0);
    for (const int32_t expert : chosen_) firsts[own(expert) + 1] += own(expert) >= 0 ? 1 : 0;
    std::partial_sum(firsts, firsts + tile_.experts.size() + 1, firsts);
    std::copy_n(firsts, ends_.size(), ends_.begin());
    for (int32_t slot = 0; slot < slots; ++slot) {
      const int64_t expert = own(chosen_[slot]);
      const int32_t row = tables_[2 * slots + slot] = expert < 0 ? -1 : ends_[expert]++;
      if (row < 0) continue;
      tables_[row] = slot;
      tables_[slots + row] = static_cast<int32_t>(expert);
    }
    args.stream->copy(buffers_.routes.in(args), tables_.data(), std::ssize(tables_) * kElementBytes);
  }

  /// The threads of a CPU take whole experts if that shares the rows evenly.
  void for_each_expert(int64_t first, FunctionRef<void(int64_t expert, Range rows)> visit) const {
    const int64_t count = tile_.experts.size() - first;
    const auto visit_some = [&](Range some) {
      for (int64_t expert = first + some.begin; expert < first + some.end; ++expert)
        visit(expert, {starts()[expert], starts()[expert + 1]});
    };
    int64_t most = 0;
    for (int64_t expert = 0; expert < tile_.experts.size(); ++expert)
      most = std::max<int64_t>(most, starts()[expert + 1] - starts()[expert]);
    const bool shares = !on_gpu() && 4 * most * thread_count() <= rows();
    shares ? parallel_for_balanced(count, width_ * tile_.channels, visit_some) : visit_some({0, count});
  }

  void run_gemm(const Gemm& gemm, ElementPointer a, const float* b, ElementPointer c) const {
#ifdef SOYBEAN_WITH_CUDA
    if (on_gpu()) return run_gemm_on_gpu(gemm, a.as<float>(), b, c, *loops_.gpu());
#endif
    cpu_gemm(gemm, a.as<float>(), b, c.as<float>());
  }

  void multiply(Region from, const Matrices& weight, Region to, const KernelArgs& args, int64_t first = 0,
                bool adds = false) const {
    for_each_expert(first, [&](int64_t expert, Range own) {
      if (own.empty()) return;
      Gemm gemm = Gemm::dense(own.size(), weight.outputs, weight.inputs, false, weight.by_outputs, type_);
      gemm.accumulate = adds;
      const auto* matrix = reinterpret_cast<const float*>(reinterpret_cast<const std::byte*>(weight.first) +
                                                          weight.form.bytes_before(expert * gemm.n * gemm.k));
      if (weight.form.type != type_ && on_gpu()) {
        loops_.run_elementwise(WidenBody{weight.form, 0, gemm.b_stride}, grid_of(gemm.b_storage()), type_,
                               {{matrix}, {buffers_.matrix.in(args)}}, args);
        matrix = buffers_.matrix.in(args);
      } else if (weight.form.type != type_) {
        gemm.b_stored = weight.form;
      }
      run_gemm(gemm, typed(from, args) + own.begin * gemm.k, matrix, typed(to, args) + own.begin * gemm.n);
    });
  }

  void find_gradient(Region inputs, const Matrices& weight, Region outputs, ElementPointer gradient,
                     const KernelArgs& args) const {
    const Matrices stored = weight.by_outputs ? weight : weight.reversed();
    if (!weight.by_outputs) std::swap(inputs, outputs);
    for_each_expert(0, [&](int64_t expert, Range own) {
      const ElementPointer matrix = gradient + expert * stored.outputs * stored.inputs;
      if (own.empty()) return args.stream->apply(BoxOp::run(matrix, stored.outputs * stored.inputs));
      const ElementPointer b = typed(inputs, args) + own.begin * stored.inputs;
      run_gemm(Gemm::dense(stored.outputs, stored.inputs, own.size(), true, false, type_),
               typed(outputs, args) + own.begin * stored.outputs, b.as<float>(), matrix);
    });
  }

  /// The first product or the second, with any adapter.
  void product(int which, Region from, Region to, const KernelArgs& args, int64_t first = 0) const {
    multiply(from, which == 0 ? up(args) : down(args), to, args, first);
    if (tile_.ranks[which] == 0) return;
    const auto [inner, outer] = adapter(which, args);
    multiply(from, inner, buffers_.low, args, first);
    multiply(buffers_.low, outer, to, args, first, true);
  }

  /// From its outputs' gradient to its inputs'. That of any adapter's rank is left in `low`.
  void pass_back(int which, Region from, Region to, const KernelArgs& args) const {
    multiply(from, (which == 0 ? up(args) : down(args)).reversed(), to, args);
    if (tile_.ranks[which] == 0) return;
    const auto [inner, outer] = adapter(which, args);
    multiply(from, outer.reversed(), buffers_.low, args);
    multiply(buffers_.low, inner.reversed(), to, args, 0, true);
  }

  /// After `pass_back`, from the product's inputs and its outputs' gradient.
  void find_adapter_gradients(int which, Region inputs, Region outputs, const KernelArgs& args) const {
    if (!tile_.trains_adapters || tile_.ranks[which] == 0) return;
    const auto [inner, outer] = adapter(which, args);
    const int output = tile_.adapter_output(which);
    find_gradient(inputs, inner, buffers_.low, args.outputs[output], args);
    multiply(inputs, inner, buffers_.low, args);
    find_gradient(buffers_.low, outer, outputs, args.outputs[output + 1], args);
  }

  template <typename Body>
  void on_rows(const Body& body, Grid grid, const Operands& operands, const KernelArgs& args) const {
    if (grid.rows > 0) loops_.run_elementwise(body, grid, type_, operands, args);
  }

  void gather(const float* tokens, Region to, const KernelArgs& args) const {
    on_rows(RowsOfTokens{routes(args), tile_.channels}, {rows(), tile_.channels}, {{tokens}, {to.in(args)}}, args);
  }

  /// From `outputs`, into the first output.
  void combine(const KernelArgs& args) const {
    const float* from = buffers_.outputs.in(args);
    const int64_t channels = tile_.channels;
    const Routes table = routes(args);
    if (on_gpu())
      return on_rows(TokensOfRows{table, channels}, {tile_.tokens, channels}, {{from}, {args.outputs[0]}}, args);
    // The body's inner loop would keep a CPU from using vectors.
    parallel_for(tile_.tokens, table.choices * channels, [&](Range tokens) {
      std::fill_n(args.outputs[0] + tokens.begin * channels, tokens.size() * channels, 0.0F);
      for (int64_t slot = tokens.begin * table.choices; slot < tokens.end * table.choices; ++slot) {
        if (table.rows[slot] < 0) continue;
        float* sum = args.outputs[0] + slot / table.choices * channels;
        std::transform(sum, sum + channels, from + table.rows[slot] * channels, sum, std::plus<>());
      }
    });
  }

  /// For the experts from `first` on.
  void first_product(int64_t first, const KernelArgs& args) const {
    product(0, buffers_.inputs, buffers_.products, args, first);
    if (!tile_.has_bias) return;
    const int64_t row = starts()[first];
    auto* products = (typed(buffers_.products, args) + row * width_).as<float>();
    on_rows(ExpertBias{routes(args).experts + row, width_}, {rows() - row, width_},
            {{products, input_after_chosen(args, 4)}, {products}}, args);
  }

  template <int Step>
  void run_with(const KernelArgs& args) const {
    const int64_t apart = tile_.pair() == 1 ? 0 : Step == 2 ? 1 : tile_.hidden;
    const HiddenUnits<Step> units{routes(args), tile_.settings, width_, apart};
    // The experts whose rows all fit in `kept`.
    const int64_t kept =
        std::upper_bound(starts(), starts() + tile_.experts.size() + 1, tile_.kept_rows) - starts() - 1;
    tile_.is_gradient ? backward(units, kept, args) : forward(units, kept, args);
  }

  template <int Step>
  void forward(const HiddenUnits<Step>& units, int64_t kept, const KernelArgs& args) const {
    const ExpertsBuffers& b = buffers_;
    gather(args.inputs[0], b.inputs, args);
    first_product(0, args);
    if (starts()[kept] > 0)
      args.stream->apply(BoxOp::run(args.output(1, type_), starts()[kept] * width_, typed(b.products, args)));
    on_rows(GatedUnits<Step>{units}, {rows(), tile_.hidden},
            {{b.products.in(args), input_after_chosen(args, 1)}, {b.units.in(args)}}, args);
    product(1, b.units, b.outputs, args);
    combine(args);
  }

  template <int Step>
  void backward(const HiddenUnits<Step>& units, int64_t kept, const KernelArgs& args) const {
    const ExpertsBuffers& b = buffers_;
    if (tile_.trains_weights || tile_.trains_adapters || starts()[kept] < rows())
      gather(args.inputs[0], b.inputs, args);
    if (starts()[kept] > 0)
      args.stream->apply(BoxOp::run(typed(b.products, args), starts()[kept] * width_, args.input(1, type_)));
    first_product(kept, args);
    gather(args.inputs[2], b.outputs, args);
    pass_back(1, b.outputs, b.units, args);

    Operands operands{{b.products.in(args), input_after_chosen(args, 1), b.units.in(args)}, {args.outputs[1]}};
    args.stream->apply(BoxOp::run(args.outputs[1], tile_.slots()));
    if (rows() > 0) loops_.run_row_reduction(GateGradients<Step>{units}, {rows(), tile_.hidden}, type_, operands, args);
    operands.outputs = {b.units.in(args), b.products.in(args)};
    on_rows(UnitGradients<Step>{units}, {rows(), tile_.hidden}, operands, args);

    if (tile_.trains_weights) {
      find_gradient(b.inputs, up(args), b.products, args.outputs[2], args);
      find_gradient(b.units, down(args), b.outputs, args.outputs[3], args);
    }
    if (tile_.trains_bias) {
      on_rows(ExpertBiasGradient{routes(args), width_}, {tile_.experts.size(), width_},
              {{b.products.in(args)}, {args.outputs[tile_.trains_weights ? 4 : 2]}}, args);
    }
    find_adapter_gradients(1, b.units, b.outputs, args);
    pass_back(0, b.products, b.outputs, args);
    find_adapter_gradients(0, b.inputs, b.products, args);
    combine(args);
  }

  ExpertsTile tile_;
  Loops loops_;
  ElementType type_;
  /// Of the first product.
  int64_t width_;
  ExpertsBuffers buffers_;
  /// These are on the host, and of the run under way.
  std::vector<int32_t> chosen_;
  std::vector<int32_t> tables_;
  std::vector<int32_t> ends_;
};

}  // namespace

ExpertsTile::ExpertsTile(const ExpertsKind& kind, const Tile& tile) : ExpertsKind(kind), type(tile.type) {
  const Box& x = tile.inputs[0];
  const Box& second = tile.inputs[chosen_input() + 3];
  const int hidden_dim = settings.transposed ? 1 : 2;
  channels = x.size(x.rank() - 1);
  tokens = x.volume() / channels;
  choices = tile.input_shapes[chosen_input()].back();
  hidden = second.size(hidden_dim) * settings.hidden / tile.input_shapes[chosen_input() + 3][hidden_dim];
  experts = second[0];
  kept_rows = (is_gradient ? tile.inputs[1] : tile.outputs[1]).volume() / std::max<int64_t>(pair() * hidden, 1);
  const StoredForm plain{tile.stored.value_or(type)};
  up = settings.up_block > 0 ? StoredForm::nf4(settings.up_block) : plain;
  down = settings.down_block > 0 ? StoredForm::nf4(settings.down_block) : plain;
}

int64_t ExpertsTile::workspace_bytes(bool on_gpu) const { return ExpertsBuffers(*this, on_gpu).layout.bytes(); }

std::unique_ptr<Kernel> experts_kernel(const ExpertsKind& kind, const Tile& tile, Loops loops) {
  std::unique_ptr<Kernel> kernel = std::make_unique<ExpertsKernel>(ExpertsTile(kind, tile), loops);
  if (loops.gpu() != nullptr) return kernel;
  return through_float32(std::move(kernel), tile, kind.chosen_input(), kind.is_gradient ? 1 : 2);
}

}  // namespace soybean
