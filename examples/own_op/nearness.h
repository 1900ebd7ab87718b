#pragma once

#include <soybean/soybean.h>

#include <algorithm>

/// y[n, k] = -(sum over c of (x[n, c] - p[k, c])²): how near each sample is to each of k prototypes.
///
/// Nothing here mentions devices. From the signatures, SoyBean knows that it may split n, k or c, which box of each
/// operand a device then needs, and that splitting an index which the output lacks leaves partial sums.
class Nearness final : public soybean::Op {
 public:
  enum class Pass { Forward, SampleGradient, PrototypeGradient };

  explicit Nearness(Pass pass = Pass::Forward) : pass_(pass) {}

  std::string name() const override { return pass_ == Pass::Forward ? "nearness" : "nearness gradient"; }

  soybean::Signature signature() const override {
    const char* text = pass_ == Pass::Forward          ? "x[n,c], p[k,c] -> y[n,k]"
                       : pass_ == Pass::SampleGradient ? "x[n,c], p[k,c], dy[n,k] -> dx[n,c]"
                                                       : "x[n,c], p[k,c], dy[n,k] -> dp[k,c]";
    return soybean::Signature(text).flops(3);
  }

  soybean::Tensors gradient(const soybean::GradientArgs& args) const override {
    const auto [x, p] = args.inputs<2>();
    soybean::Tensors gradients(2);
    if (args.wants(0)) gradients[0] = soybean::apply_op<Nearness>({x, p, args.dy()}, Pass::SampleGradient);
    if (args.wants(1)) gradients[1] = soybean::apply_op<Nearness>({x, p, args.dy()}, Pass::PrototypeGradient);
    return gradients;
  }

  /// A kernel sees only its own tiles, as small dense matrices.
  std::unique_ptr<soybean::Kernel> cpu_kernel(const soybean::Tile& tile) const override {
    return soybean::make_kernel([pass = pass_, tile](const soybean::KernelArgs& args) {
      const int64_t features = tile.inputs[0].size(1);
      const int64_t prototypes = tile.inputs[1].size(0);
      float* output = args.outputs[0];
      std::fill_n(output, tile.outputs[0].volume(), 0.0F);
      for (int64_t n = 0; n < tile.inputs[0].size(0); ++n) {
        for (int64_t k = 0; k < prototypes; ++k) {
          for (int64_t c = 0; c < features; ++c) {
            const float gap = args.inputs[0][n * features + c] - args.inputs[1][k * features + c];
            if (pass == Pass::Forward) {
              output[n * prototypes + k] -= gap * gap;
            } else if (pass == Pass::SampleGradient) {
              output[n * features + c] -= 2 * gap * args.inputs[2][n * prototypes + k];
            } else {
              output[k * features + c] += 2 * gap * args.inputs[2][n * prototypes + k];
            }
          }
        }
      }
    });
  }

 private:
  Pass pass_;
};
