#pragma once

#include <string>

#include "engine/device/cuda/launch.h"
#include "engine/device/grids.h"
#include "ops/kernels/chain.h"
#include "ops/kernels/cpu_loops.h"

namespace soybean {

/// Runs an element-wise body (engine/device/body.h) on the CPU. The chain follows on each block while that is cached.
template <typename Body>
void run_elementwise_on_cpu(Body prepared, Grid grid, ElementType type, const Chain& chain, const KernelArgs& args) {
  const PassState pass{args.state, args.first_sample, args.updates};
  prepare_body(prepared, &pass);
  auto* table = reinterpret_cast<float*>(args.workspace);
  with_type_for<Body>(type, [&]<typename T>(T) {
    tabulate_coefficients<T>(prepared, args, grid, table);
    if constexpr (requires { prepared.once(Spot<T, 1>{args}); }) {
      for (int64_t column = 0; column < grid.columns; ++column) prepared.once(Spot<T, 1>{args, 0, column});
    }
    for_each_block(grid, [&](Range rows, Range columns) {
      with_best_instructions([&] {
        // Local copies tell the compiler that no store changes them.
        Body local = prepared;
        const Operands operands = args;
        for (int64_t row = rows.begin; row < rows.end; ++row) {
          begin_row(local, static_cast<uint32_t>(row), operands);
          for_each_spot<T, Body>(operands, grid, table, row, columns, [&](const auto& at) {
            if constexpr (GivesValues<Body>) {
              at.store(0, local(at));
            } else {
              local(at);
            }
          });
        }
      });
      if (!chain.empty()) apply_chain_on_cpu(chain, args, args.outputs[0], type, grid, rows, columns);
    });
  });
}

/// A kernel that calls `run_elementwise_on_cpu`.
template <typename Body>
std::unique_ptr<Kernel> cpu_elementwise(const Body& body, Grid grid, ElementType type, const Chain& chain = {}) {
  return make_kernel([=](const KernelArgs& args) { run_elementwise_on_cpu(body, grid, type, chain, args); },
                     coefficient_bytes<Body>(grid));
}

/// As `cpu_elementwise` on a GPU, for a body that is declared SOYBEAN_ELEMENTWISE.
template <typename Body>
std::unique_ptr<Kernel> cuda_elementwise(const Body& body, Grid grid, ElementType type, const Chain& chain = {}) {
  return make_kernel([=](const KernelArgs& args) {
    launch_elementwise(body, Launch{grid, type, args, args.stream, args.on_device, chain});
  });
}

/// An op whose first output has the values of `Derived::body(tile)` on every device. A body with `kFlat` needs no
/// rows or columns; for any other, the columns are the output's innermost dimension.
template <typename Derived>
class ElementwiseOp : public ChainHost {
 public:
  std::unique_ptr<Kernel> cpu_kernel_with(const Tile& tile, const Chain& chain) const override {
    const auto body = static_cast<const Derived&>(*this).body(tile);
    return cpu_elementwise(body, grid(body, tile, chain), tile.type, chain);
  }

  std::unique_ptr<Kernel> cuda_kernel_with(const Tile& tile, const Chain& chain,
                                           CudaContext& /*context*/) const override {
    const auto body = static_cast<const Derived&>(*this).body(tile);
    return cuda_elementwise(body, grid(body, tile, chain), tile.type, chain);
  }

 private:
  template <typename Body>
  static Grid grid(const Body& /*body*/, const Tile& tile, const Chain& chain) {
    static_assert(GivesValues<Body>);
    return (requires { Body::kFlat; }) ? grid_for(tile, chain) : grid_of(tile.outputs[0]);
  }
};

/// An ElementwiseOp with no gradient, whose body is the same for every tile.
template <typename Body>
class BodyOp : public ElementwiseOp<BodyOp<Body>> {
 public:
  BodyOp(std::string name, Signature signature, Body body)
      : name_(std::move(name)), signature_(std::move(signature)), body_(body) {}

  std::string name() const override { return name_; }
  Signature signature() const override { return signature_; }
  Body body(const Tile& /*tile*/) const { return body_; }

 private:
  std::string name_;
  Signature signature_;
  Body body_;
};

/// An op with no gradient, whose body stores its outputs itself and takes the first as one row.
template <typename Body, typename Base = Op>
class StoringOp : public Base {
 public:
  StoringOp(std::string name, Signature signature, Body body)
      : name_(std::move(name)), signature_(std::move(signature)), body_(body) {}

  std::string name() const override { return name_; }
  Signature signature() const override { return signature_; }
  const Body& body() const { return body_; }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    return cpu_elementwise(body_, flat_grid(tile.outputs[0]), tile.type);
  }
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    return cuda_elementwise(body_, flat_grid(tile.outputs[0]), tile.type);
  }

 private:
  std::string name_;
  Signature signature_;
  Body body_;
};

}  // namespace soybean
