#pragma once

#include <memory>

#include "engine/core/parallel.h"
#include "engine/core/simd.h"
#include "engine/device/cuda/launch.h"
#include "engine/graph/op.h"

namespace soybean {

// A body is a small struct that computes one element, on the host or a GPU:
//
//     SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const;
//     void prepare(const KernelArgs& args);    // optional: called on a copy before each run
//
// No element may depend on what another writes.

template <typename Body>
Body prepared(Body body, const KernelArgs& args) {
  if constexpr (requires { body.prepare(args); }) body.prepare(args);
  return body;
}

/// Runs `body` for `count` elements on the CPU.
template <typename Body>
std::unique_ptr<Kernel> cpu_elementwise(const Body& body, int64_t count) {
  return make_kernel([body, count](const KernelArgs& args) {
    parallel_for(count, 1, [&](Range part) {
      with_best_instructions([&] {
        // Local copies tell the compiler that no store changes them.
        const Body local = prepared(body, args);
        const Operands operands = args;
        vectorised(part, [&](int64_t i) { local(i, operands); });
      });
    });
  });
}

/// Runs `body` for `count` elements on a GPU. It must be declared SOYBEAN_LAUNCHABLE.
template <typename Body>
std::unique_ptr<Kernel> cuda_elementwise(const Body& body, int64_t count) {
  return make_kernel(
      [body, count](const KernelArgs& args) { launch(prepared(body, args), args, count, *args.stream); });
}

/// An op whose kernel on every device is `Derived::body(tile)` for each element of its first output.
template <typename Derived, typename Base = Op>
class ElementwiseOp : public Base {
 public:
  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    return cpu_elementwise(static_cast<const Derived&>(*this).body(tile), tile.outputs[0].volume());
  }
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    return cuda_elementwise(static_cast<const Derived&>(*this).body(tile), tile.outputs[0].volume());
  }
};

/// Such an op with no gradient, whose body is the same for every tile.
template <typename Body, typename Base = Op>
class BodyOp final : public ElementwiseOp<BodyOp<Body, Base>, Base> {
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

}  // namespace soybean
