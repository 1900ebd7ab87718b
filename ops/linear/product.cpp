#include "ops/linear/product.h"

#include "ops/kernels/joined.h"
#include "ops/kernels/loops.h"

namespace soybean {
namespace {

/// A kernel that is a product and a chain.
struct Term {
  Gemm gemm;
  Chain chain;
};

std::optional<Term> term_of(const Compute& kernel) {
  const auto [host, chain] = Unchained(*kernel.op);
  const auto* product = dynamic_cast<const ProductOp*>(host);
  return product != nullptr ? std::optional(Term{product->gemm(kernel.tile), chain}) : std::nullopt;
}

/// The second part's chain starts by adding the first's output, which the CPU's kernel never stores.
class SumOfProducts final : public JoinedOp {
 public:
  SumOfProducts(const Compute& earlier, const Compute& later, const std::array<Term, 2>& terms)
      : JoinedOp({earlier, later}), terms_(terms) {}

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    const size_t longer = terms_[0].gemm.k < terms_[1].gemm.k ? 1 : 0;
    const std::array chains = {terms_[0].chain, terms_[1].chain.without_first()};
    Chain both{{}, 0, 4};
    // For each of its operands, the part that has it, and as which input.
    std::vector<std::pair<size_t, int>> sources = {{longer, 0}, {longer, 1}, {1 - longer, 0}, {1 - longer, 1}};
    for (const size_t part : {0, 1}) {
      for (int i = 0, input = chains[part].first_operand; i < chains[part].length; ++i) {
        both = both.then(chains[part].steps[i]);
        if (chains[part].steps[i].has_operand()) sources.emplace_back(part, input++);
      }
    }
    const std::shared_ptr<Kernel> sum = cpu_gemm_sum_kernel(terms_[longer].gemm, terms_[1 - longer].gemm, both);
    if (!sum) return JoinedOp::cpu_kernel(tile);
    const auto run = [sum, sources, wirings = std::array{wiring(0), wiring(1)}](const KernelArgs& args) {
      const std::array given = {wirings[0](args), wirings[1](args)};
      Operands operands = given[1];
      for (size_t i = 0; i < sources.size(); ++i)
        operands.inputs[i] = given[sources[i].first].inputs[sources[i].second];
      sum->run(Loops::with(operands, args));
    };
    return make_kernel(run, sum->workspace_bytes());
  }

 private:
  std::array<Term, 2> terms_;
};

}  // namespace

std::unique_ptr<Kernel> ProductOp::cpu_kernel_with(const Tile& tile, const Chain& chain) const {
  return cpu_gemm_kernel(gemm(tile), chain);
}

std::unique_ptr<Kernel> ProductOp::cuda_kernel_with(const Tile& tile, const Chain& chain, CudaContext& context) const {
#ifdef SOYBEAN_WITH_CUDA
  return cublas_gemm(gemm(tile), chain, context);
#else
  return ChainHost::cuda_kernel_with(tile, chain, context);
#endif
}

std::optional<Compute> ProductOp::join(const Compute& earlier, const Compute& later, bool only_reader) const {
  using enum ChainStep::Kind;
  const std::optional<Term> first = term_of(earlier);
  const std::optional<Term> second = term_of(later);
  if (!only_reader || !first || !second || !second->chain.starts_with(Add)) return std::nullopt;
  const Address between = earlier.outputs[0];
  const int added = second->chain.first_operand;
  const auto only_adds = [](const ChainStep& step) { return step.kind == Add || step.kind == Bias; };
  if (later.inputs[added] != between || std::ranges::count(later.inputs, between.buffer, &Address::buffer) > 1 ||
      later.tile.inputs[added] != earlier.tile.outputs[0] ||
      !std::all_of(first->chain.steps.begin(), first->chain.steps.begin() + first->chain.length, only_adds) ||
      first->chain.length + second->chain.length - 1 > Chain::kMostSteps ||
      !(can_add_to(first->gemm, second->gemm) || can_add_to(second->gemm, first->gemm)))
    return std::nullopt;
  return std::make_shared<SumOfProducts>(earlier, later, std::array{*first, *second})->kernel();
}

}  // namespace soybean
