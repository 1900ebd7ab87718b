#include "ops/norm/norm_kernels.h"

#include "engine/program/fuse.h"
#include "engine/program/repeat.h"
#include "ops/kernels/joined.h"

namespace soybean {
namespace {

/// A warp takes a row. Longer rows are few, and would leave most of a GPU idle.
constexpr int64_t kLongestJoinedRow = 16384;

/// The sums and the norm, or its gradient, and perhaps the kernel before them.
template <typename First, typename Sums, typename Last>
class NormPass final : public JoinedOp, public JoiningOp {
 public:
  NormPass(std::vector<Compute> parts, const RowPass<First, Sums, Last>& stages)
      : JoinedOp(std::move(parts)), stages_(stages) {}

#ifdef SOYBEAN_WITH_CUDA
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    const size_t count = parts().size();
    return make_kernel([stages = stages_, has_first = count > 2, first = wiring(0), sums = wiring(count - 2),
                        last = wiring(count - 1), grid = grid_of(tile.outputs[0]),
                        type = tile.type](const KernelArgs& args) mutable {
      if (has_first) stages.first.operands = first(args);
      stages.sums.operands = sums(args);
      stages.last.operands = last(args);
      launch_row_pass(stages, Launch{grid, type, args, args.stream, args.on_device});
    });
  }
#endif

  /// Takes in the sum that gives a norm its input, and any dropout before that.
  std::optional<Compute> join(const Compute& earlier, const Compute& later, bool /*only_reader*/) const override {
    if constexpr (std::is_same_v<First, BranchBody>) {
      const Compute& sums = parts().front();
      if (later.op.get() != this || parts().size() > 2 || earlier.outputs[0] != sums.inputs[0] ||
          earlier.tile.outputs[0] != sums.tile.inputs[0])
        return std::nullopt;
      const auto [host, chain] = Unchained(*earlier.op);
      RowPass<First, Sums, Last> stages = stages_;
      if (const auto* dropout = dynamic_cast<const DropoutOp*>(host)) {
        stages.first = {BranchBody(dropout->body(earlier.tile)), {}, chain};
      } else if (const auto* step = dynamic_cast<const SingleStep*>(host)) {
        stages.first.chain = step->before(chain);
      } else {
        return std::nullopt;
      }
      return std::make_shared<NormPass>(std::vector{earlier, sums, parts().back()}, stages)->kernel();
    }
    return std::nullopt;
  }

 private:
  RowPass<First, Sums, Last> stages_;
};

/// `Last` reads the results of `Sums` as its input number `SumsInput`.
template <typename First, typename Sums, typename Last, int SumsInput>
class AfterSums : public ElementwiseOp<AfterSums<First, Sums, Last, SumsInput>>, public JoiningOp {
 public:
  AfterSums(std::string name, Signature signature, const Sums& sums, const Last& last)
      : name_(std::move(name)), signature_(std::move(signature)), sums_(sums), last_(last) {}

  std::string name() const override { return name_; }
  Signature signature() const override { return signature_; }
  Last body(const Tile& /*tile*/) const { return last_; }

  std::optional<Compute> join(const Compute& earlier, const Compute& later, bool /*only_reader*/) const override {
    const auto [host, chain] = Unchained(*later.op);
    // Sums that are partial have been through a transfer, and lie elsewhere.
    if (host != this || earlier.outputs[0] != later.inputs[SumsInput] || earlier.inputs[0] != later.inputs[0] ||
        earlier.tile.inputs[0] != later.tile.inputs[0] || grid_of(later.tile.inputs[0]).columns > kLongestJoinedRow)
      return std::nullopt;
    const RowPass<First, Sums, Last> stages{{First()}, {sums_}, {last_, {}, chain}};
    return std::make_shared<NormPass<First, Sums, Last>>(std::vector{earlier, later}, stages)->kernel();
  }

 private:
  std::string name_;
  Signature signature_;
  Sums sums_;
  Last last_;
};

class Normalise final : public AfterSums<BranchBody, RowMoments, NormBody, 1>, public FormedOp, public RepeatableOp {
 public:
  Normalise(std::string name, Signature signature, Normalising settings, double eps, MakeGradient gradient)
      : AfterSums(std::move(name), std::move(signature), {}, {settings}), eps_(eps), gradient_(std::move(gradient)) {}

  Form form() const override { return {.settings = {eps_}}; }
  Tensors gradient(const GradientArgs& args) const override { return gradient_(args); }

  /// From the values before the weight, which the gradient keeps.
  std::optional<Compute> repeated(const Compute& own) const override {
    if (own.outputs.size() < 2) return std::nullopt;
    Compute again = own;
    const NormAgainBody rest{body(own.tile)};
    const Signature operands(fmt::format("normal[n,c], weight[c]{} -> y[n,c]", rest.has_bias ? ", bias[c]" : ""));
    again.op = std::make_shared<BodyOp<NormAgainBody>>(name(), operands, rest);
    again.inputs.erase(again.inputs.begin() + 1);
    again.tile.inputs.erase(again.tile.inputs.begin() + 1);
    again.tile.input_shapes.erase(again.tile.input_shapes.begin() + 1);
    again.inputs.front() = own.outputs.back();
    again.outputs.pop_back();
    again.tile.outputs.pop_back();
    again.in_place = {-1};
    return again;
  }

 private:
  double eps_;
  MakeGradient gradient_;
};

}  // namespace

std::shared_ptr<const Op> normalising_op(std::string name, Signature signature, Normalising settings, double eps,
                                         MakeGradient gradient) {
  return std::make_shared<Normalise>(std::move(name), std::move(signature), settings, eps, std::move(gradient));
}

std::shared_ptr<const Op> norm_gradient_op(std::string name, Signature signature, Normalising settings) {
  return std::make_shared<AfterSums<ChainStart, NormGradientSums, NormGradientBody, 3>>(
      std::move(name), std::move(signature), NormGradientSums{{}, settings}, NormGradientBody{settings});
}

}  // namespace soybean
