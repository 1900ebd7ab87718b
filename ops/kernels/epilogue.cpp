#include "ops/kernels/epilogue.h"

#include <optional>

#include "ops/kernels/elementwise.h"

namespace soybean {
namespace {

/// Only a bias tells channels apart, and its tiles are channels-last.
int64_t channels_of(const Box& box) { return box.rank() > 1 ? box.size(1) : box.volume(); }

/// `first` and then `next` as one epilogue, if `next` is one and they fit its order.
std::optional<Epilogue> chain(Epilogue first, const Op& next, size_t input) {
  const auto* op = dynamic_cast<const EpilogueOp*>(&next);
  if (op == nullptr || input != 0) return std::nullopt;
  const Epilogue second = op->epilogue();
  if (first.empty()) return second;
  if (first.mask || second.bias || second.mask) return std::nullopt;
  return Epilogue{first.bias, true, false};
}

class ChainedEpilogue final : public EpilogueOp {
 public:
  ChainedEpilogue(const Op& first, const Op& next, Epilogue epilogue)
      : name_(first.name() + " + " + next.name()), signature_(first.signature()), epilogue_(epilogue) {}

  std::string name() const override { return name_; }
  Signature signature() const override { return signature_; }
  Epilogue epilogue() const override { return epilogue_; }

 private:
  std::string name_;
  Signature signature_;
  Epilogue epilogue_;
};

/// Runs `kernel`, then `after(operands)` with its output as both the first input and the output.
template <typename After>
std::unique_ptr<Kernel> followed_by(const std::shared_ptr<Kernel>& kernel, After after) {
  const auto body = [kernel, after](const KernelArgs& args) {
    kernel->run(args);
    KernelArgs in_place = args;
    in_place.inputs = {args.outputs[0], args.inputs[2]};
    after(in_place);
  };
  return make_kernel(body, kernel->workspace_bytes());
}

class WithEpilogue final : public Op {
 public:
  WithEpilogue(std::shared_ptr<const EpilogueHost> host, std::string name, Epilogue epilogue)
      : host_(std::move(host)), name_(std::move(name)), epilogue_(epilogue) {}

  std::string name() const override { return name_; }
  Signature signature() const override { return host_->signature(); }
  Work work(const Tile& tile, double flops, DeviceKind kind) const override {
    Work total = host_->work(tile, flops, kind);
    if (kind == DeviceKind::Gpu) total.bytes += static_cast<double>(2 * tile.outputs[0].volume() * kElementBytes);
    return total;
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    return host_->cpu_kernel_with(tile, epilogue_);
  }

  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& context) const override {
    const std::shared_ptr<Kernel> after =
        cuda_elementwise(EpilogueBody{epilogue_, channels_of(tile.outputs[0])}, tile.outputs[0].volume());
    return followed_by(host_->cuda_kernel(tile, context), [after](const KernelArgs& args) { after->run(args); });
  }

  std::shared_ptr<const Op> fused_with(const std::shared_ptr<const Op>& next, size_t input) const override {
    const std::optional<Epilogue> both = chain(epilogue_, *next, input);
    return both ? std::make_shared<WithEpilogue>(host_, name_ + " + " + next->name(), *both) : nullptr;
  }

 private:
  std::shared_ptr<const EpilogueHost> host_;
  std::string name_;
  Epilogue epilogue_;
};

auto cpu_epilogue(Epilogue epilogue, const Box& box) {
  return [epilogue, channels = channels_of(box), count = box.volume()](const KernelArgs& args) {
    apply_epilogue(epilogue, args.inputs[0], args.inputs[1], args.outputs[0], count / channels, channels);
  };
}

}  // namespace

void apply_epilogue(Epilogue epilogue, const float* x, const float* extra, float* y, int64_t pixels, int64_t channels) {
  if (epilogue.empty()) return;
  parallel_for(pixels, channels, [&](Range part) {
    // Only a bias needs to know where a pixel starts.
    const int64_t run = epilogue.bias ? channels : part.size() * channels;
    with_best_instructions([=] {
      for (int64_t start = part.begin * channels; start < part.end * channels; start += run) {
        for_each_lanes(run, [=]<typename T>(int64_t i) {
          T value;
          load(value, x + start + i);
          epilogue.apply(value, extra, i, start + i);
          store(y + start + i, value);
        });
      }
    });
  });
}

std::unique_ptr<Kernel> EpilogueOp::cpu_kernel(const Tile& tile) const {
  return make_kernel(cpu_epilogue(epilogue(), tile.outputs[0]));
}

std::unique_ptr<Kernel> EpilogueOp::cuda_kernel(const Tile& tile, CudaContext& /*context*/) const {
  return cuda_elementwise(EpilogueBody{epilogue(), channels_of(tile.outputs[0])}, tile.outputs[0].volume());
}

std::shared_ptr<const Op> EpilogueOp::fused_with(const std::shared_ptr<const Op>& next, size_t input) const {
  const std::optional<Epilogue> both = chain(epilogue(), *next, input);
  return both ? std::make_shared<ChainedEpilogue>(*this, *next, *both) : nullptr;
}

std::unique_ptr<Kernel> EpilogueHost::cpu_kernel_with(const Tile& tile, Epilogue epilogue) const {
  return then_epilogue(cpu_kernel(tile), tile, epilogue);
}

std::unique_ptr<Kernel> then_epilogue(std::unique_ptr<Kernel> kernel, const Tile& tile, Epilogue epilogue) {
  if (epilogue.empty()) return kernel;
  return followed_by(std::move(kernel), cpu_epilogue(epilogue, tile.outputs[0]));
}

std::shared_ptr<const Op> EpilogueHost::fused_with(const std::shared_ptr<const Op>& next, size_t input) const {
  const std::optional<Epilogue> epilogue = chain({}, *next, input);
  if (!epilogue) return nullptr;
  return std::make_shared<WithEpilogue>(std::static_pointer_cast<const EpilogueHost>(shared_from_this()),
                                        name() + " + " + next->name(), *epilogue);
}

}  // namespace soybean
