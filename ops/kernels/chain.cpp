#include "ops/kernels/chain.h"

#include "engine/program/fuse.h"
#include "ops/kernels/chain_body.h"
#include "ops/kernels/elementwise.h"

namespace soybean {
namespace {

/// `host`, then `chain` and then `next` as one op; null unless `next` is a step that fits.
std::shared_ptr<const Op> extend(std::shared_ptr<const ChainHost> host, const std::string& name, const Chain& chain,
                                 const Op& next, size_t input);

class WithChain final : public Op, public JoiningOp {
 public:
  WithChain(std::shared_ptr<const ChainHost> host, std::string name, const Chain& chain)
      : host_(std::move(host)), name_(std::move(name)), chain_(chain) {}

  std::string name() const override { return name_; }
  Signature signature() const override { return host_->signature(); }
  Work work(const Tile& tile, double flops, DeviceKind kind) const override { return host_->work(tile, flops, kind); }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override { return host_->cpu_kernel_with(tile, chain_); }
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& context) const override {
    return host_->cuda_kernel_with(tile, chain_, context);
  }

  std::shared_ptr<const Op> fused_with(const std::shared_ptr<const Op>& next, size_t input) const override {
    return extend(host_, name_, chain_, *next, input);
  }

  std::optional<Compute> join(const Compute& earlier, const Compute& later, bool only_reader) const override {
    const auto* op = dynamic_cast<const JoiningOp*>(host_.get());
    return op != nullptr ? op->join(earlier, later, only_reader) : std::nullopt;
  }

  const ChainHost& host() const { return *host_; }
  const Chain& chain() const { return chain_; }

 private:
  std::shared_ptr<const ChainHost> host_;
  std::string name_;
  Chain chain_;
};

std::shared_ptr<const Op> extend(std::shared_ptr<const ChainHost> host, const std::string& name, const Chain& chain,
                                 const Op& next, size_t input) {
  const std::optional<ChainStep> step = host->step_of(next, input);
  // One step of the chain is left free for the host's own.
  if (!step || chain.length + 1 == Chain::kMostSteps) return nullptr;
  return std::make_shared<WithChain>(std::move(host), name + " + " + next.name(), chain.then(*step));
}

/// y = step(x, operand) for a run of elements. The kind is fixed, so that the loop has no branch.
template <ChainStep::Kind Kind, typename T, typename Operand>
void apply_step(ChainStep step, const T* x, const Operand* operand, T* y, int64_t count) {
  with_best_instructions([=] {
    vectorised({0, count}, [=](int64_t i) {
      const float other = Kind == ChainStep::Kind::Clip ? 0 : static_cast<float>(operand[i]);
      y[i] = T(ChainStep{Kind, step.least, step.most}.apply(static_cast<float>(x[i]), other));
    });
  });
}

std::unique_ptr<Kernel> cpu_chain(const Tile& tile, const Chain& chain, bool in_place) {
  return make_kernel([=, grid = grid_for(tile, chain), type = tile.type](const KernelArgs& args) {
    for_each_block(grid, [&](Range rows, Range columns) {
      apply_chain_on_cpu(chain, args, in_place ? args.outputs[0] : args.inputs[0], type, grid, rows, columns);
    });
  });
}

std::unique_ptr<Kernel> one_after_another(const std::shared_ptr<Kernel>& first, const std::shared_ptr<Kernel>& second) {
  const auto body = [first, second](const KernelArgs& args) {
    first->run(args);
    second->run(args);
  };
  return make_kernel(body, first->workspace_bytes());
}

}  // namespace

std::shared_ptr<const Op> ChainHost::fused_with(const std::shared_ptr<const Op>& next, size_t input) const {
  const Chain none{{}, 0, static_cast<int>(signature().inputs().size())};
  return extend(std::static_pointer_cast<const ChainHost>(shared_from_this()), name(), none, *next, input);
}

std::optional<ChainStep> ChainHost::step_of(const Op& next, size_t input) const {
  const auto* op = dynamic_cast<const StepOp*>(&next);
  return op != nullptr ? op->step(input) : std::nullopt;
}

Unchained::Unchained(const Op& op) : host(&op) {
  if (const auto* fused = dynamic_cast<const WithChain*>(&op)) {
    host = &fused->host();
    chain = fused->chain();
  }
}

Chain SingleStep::before(const Chain& chain) const {
  Chain all = Chain{{}, 0, 1}.then(step(0).value());
  for (int i = 0; i < chain.length; ++i) all = all.then(chain.steps[i]);
  return all;
}

std::unique_ptr<Kernel> SingleStep::cpu_kernel_with(const Tile& tile, const Chain& chain) const {
  return cpu_chain(tile, before(chain), false);
}

std::unique_ptr<Kernel> SingleStep::cuda_kernel_with(const Tile& tile, const Chain& chain,
                                                     CudaContext& /*context*/) const {
  const Chain all = before(chain);
  return cuda_elementwise(ChainStart(), grid_for(tile, all), tile.type, all);
}

Grid grid_for(const Tile& tile, const Chain& chain) {
  return chain.has(ChainStep::Kind::Bias) ? grid_of(tile.outputs[0]) : flat_grid(tile.outputs[0]);
}

void apply_chain_on_cpu(const Chain& chain, const Operands& operands, const void* source, ElementType type, Grid grid,
                        Range rows, Range columns) {
  using enum ChainStep::Kind;
  const int64_t first = rows.begin * grid.columns + columns.begin;
  const int64_t count = rows.size() * columns.size();
  with_floating_type(type, [&]<typename T>(T) {
    const T* x = static_cast<const T*>(source) + first;
    T* y = operands.output<T>(0) + first;
    for (int i = 0, input = chain.first_operand; i < chain.length; ++i, x = y) {
      const ChainStep step = chain.steps[i];
      if (step.kind == Clip) {
        apply_step<Clip>(step, x, x, y, count);
      } else if (step.kind == Bias) {
        const float* bias = operands.inputs[input++] + columns.begin;
        for (int64_t at = 0; at < count; at += columns.size())
          apply_step<Bias>(step, x + at, bias, y + at, columns.size());
      } else {
        const auto apply = step.kind == Add        ? apply_step<Add, T, T>
                           : step.kind == Multiply ? apply_step<Multiply, T, T>
                                                   : apply_step<Mask, T, T>;
        apply(step, x, operands.input<T>(input++) + first, y, count);
      }
    }
  });
}

std::unique_ptr<Kernel> then_on_cpu(std::unique_ptr<Kernel> kernel, const Tile& tile, const Chain& chain) {
  if (chain.empty()) return kernel;
  return one_after_another(std::move(kernel), cpu_chain(tile, chain, true));
}

std::unique_ptr<Kernel> then_on_gpu(std::unique_ptr<Kernel> kernel, const Tile& tile, const Chain& chain) {
  if (chain.empty()) return kernel;
  return one_after_another(std::move(kernel),
                           cuda_elementwise(ChainStart{true}, grid_for(tile, chain), tile.type, chain));
}

}  // namespace soybean
