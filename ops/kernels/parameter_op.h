#pragma once

#include <vector>

#include "engine/core/stream.h"
#include "engine/device/device.h"
#include "engine/program/batch.h"
#include "ops/kernels/elementwise.h"
#include "ops/kernels/parameter_body.h"

namespace soybean {

/// A StoringOp in a parameter's group. On a GPU, all such ops of one body on small tiles share a launch.
template <typename Body, typename Base = Op>
class ParameterOp final : public StoringOp<Body, Base>, public BatchOp {
 public:
  using StoringOp<Body, Base>::StoringOp;

  std::unique_ptr<BatchKernel> cuda_batch_kernel(std::span<const Compute> parts, Device& device) const override {
    return std::make_unique<Batch>(parts, device);
  }

 private:
  class Batch final : public BatchKernel {
   public:
    Batch(std::span<const Compute> parts, Device& device)
        : type_(parts.front().tile.type), grid_{std::ssize(parts), 0} {
      for (const Compute& part : parts) {
        parts_.push_back({static_cast<const ParameterOp&>(*part.op).body(), {}, part.tile.outputs[0].volume()});
        grid_.columns = std::max(grid_.columns, parts_.back().elements);
      }
      table_ = device.allocate(bytes());
    }

    void locate(std::span<const KernelArgs> args) override {
      for (size_t i = 0; i < args.size(); ++i) parts_[i].operands = args[i];
      args.front().stream->copy(table_.get(), parts_.data(), bytes());
    }

    void run(const PassState* pass, Stream& stream) override {
      launch_elementwise(BatchBody<Body>{reinterpret_cast<const Part*>(table_.get()), pass},
                         Launch{grid_, type_, {}, &stream});
    }

   private:
    using Part = typename BatchBody<Body>::Part;

    int64_t bytes() const { return static_cast<int64_t>(parts_.size() * sizeof(Part)); }

    ElementType type_;
    Grid grid_;
    std::vector<Part> parts_;
    Memory table_;
  };
};

}  // namespace soybean
