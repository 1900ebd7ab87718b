// A user's program, built against the installed library. It uses each name that docs/library.md promises, and has ops
// of its own that rely on how rank-4 tiles are laid out. It must give the losses that release 0.1 gave.

#include <cmath>
#include <cstdio>

#include <soybean/session.h>

namespace documented {
#include "documented_names.inc"
}  // namespace documented

using namespace soybean;

/// y[n, k, h, w] = sum over c of x[n, c, h, w] * f[k, c, h, w]: each pixel has a matrix of its own.
class PixelMix final : public Op {
 public:
  enum class Pass { Forward, InputGradient, FilterGradient };
  explicit PixelMix(Pass pass = Pass::Forward) : pass_(pass) {}

  std::string name() const override { return "pixel mix"; }
  Signature signature() const override {
    return Signature(pass_ == Pass::Forward         ? "x[n,c,h,w], f[k,c,h,w] -> y[n,k,h,w]"
                     : pass_ == Pass::InputGradient ? "dy[n,k,h,w], f[k,c,h,w] -> dx[n,c,h,w]"
                                                    : "x[n,c,h,w], dy[n,k,h,w] -> df[k,c,h,w]")
        .flops(2);
  }
  Tensors gradient(const GradientArgs& args) const override {
    const auto [x, f] = args.inputs<2>();
    return {args.wants(0) ? apply_op<PixelMix>({args.dy(), f}, Pass::InputGradient) : Tensor(),
            args.wants(1) ? apply_op<PixelMix>({x, args.dy()}, Pass::FilterGradient) : Tensor()};
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    const Box x = pass_ == Pass::InputGradient ? tile.outputs[0] : tile.inputs[0];
    const Box f = pass_ == Pass::FilterGradient ? tile.outputs[0] : tile.inputs[1];
    return make_kernel([pass = pass_, x, f, count = tile.outputs[0].volume()](const KernelArgs& args) {
      const float* first = args.inputs[0];
      const float* second = args.inputs[1];
      float* out = args.outputs[0];
      std::fill_n(out, count, 0.0F);
      const int64_t pixels = x.size(2) * x.size(3);
      for (int64_t i = 0; i < x.volume() * f.size(0); ++i) {
        const int64_t x_at = i / f.size(0);
        const int64_t k = i % f.size(0);
        const int64_t y_at = x_at / x.size(1) * f.size(0) + k;
        const int64_t f_at = k * pixels * x.size(1) + x_at % (pixels * x.size(1));
        if (pass == Pass::Forward) out[y_at] += first[x_at] * second[f_at];
        if (pass == Pass::InputGradient) out[x_at] += first[y_at] * second[f_at];
        if (pass == Pass::FilterGradient) out[f_at] += first[x_at] * second[y_at];
      }
    });
  }

 private:
  Pass pass_;
};

/// y = x times a number that depends on the element's index in the whole tensor, and on the step.
class Scale final : public Op {
 public:
  std::string name() const override { return "ramp"; }
  Signature signature() const override { return Signature("x[...] -> y[...]").in_place("y", "x"); }
  Tensors gradient(const GradientArgs& args) const override { return {apply_op<Scale>({args.dy()})}; }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    const auto body = [box = tile.inputs[0], whole = tile.input_shapes[0]](const KernelArgs& args) {
      const auto strides = box.dim_strides();
      auto* factors = reinterpret_cast<float*>(args.workspace);
      parallel_for(box.volume(), 1, [&](Range part) {
        for (int64_t i = part.begin; i < part.end; ++i) {
          int64_t index = args.state.step;
          for (int position = 0; position < box.rank(); ++position) {
            const int dim = box.dim_at(position);
            index = index * whole[dim] + box[dim].begin + i / strides[dim] % box.size(dim);
          }
          factors[i] = 1 + static_cast<float>(index % 7) / 10;
          args.outputs[0][i] = args.inputs[0][i] * factors[i];
        }
      });
    };
    return make_kernel(body, tile.outputs[0].volume() * static_cast<int64_t>(sizeof(float)));
  }
};

struct Model {
  Tensor operator()(Tensor x, Builder& builder) const {
    builder.layer("mix");
    x = apply_op<Scale>({apply_op<PixelMix>({x, builder.parameter("weight", {4, 3, 5, 6}, 0.5)})});
    builder.layer("conv");
    Tensor y = conv(tanh(x), builder.parameter("weight", {3, 4, 3, 3}, 0.2), {{{3, 1, 1}, {3, 1, 1}}});
    builder.layer("norm");
    const BatchNormTensors norm{builder.parameter("weight", {3}, 0, 1), builder.parameter("bias", {3}, 0),
                                builder.statistic("running_mean", {3}, 0), builder.statistic("running_var", {3}, 1)};
    y = builder.training() ? dropout(batch_norm(y, norm, 1e-5, 0.1), 0.2, "norm") : frozen_batch_norm(y, norm, 1e-5);
    builder.layer("head");
    y = flatten(avg_pool(pad(concat({x, sigmoid(y)}), {1, 0, 0, 0}), {{{2, 2}, {2, 2}}}));
    return add_bias(linear(y, builder.parameter("weight", {5, 63}, 0.1)), builder.parameter("bias", {5}, 0));
  }
};

struct Training {
  /// Four losses, and then the first score of a prediction.
  static std::vector<double> run(int workers, const char* strategy) {
    Trainer trainer(Model(), {{3, 5, 6}, 6, workers, 0, {}, strategy, {}, Sgd{0.9}, 3});
    HostTensor samples({6, 3, 5, 6});
    auto& [shape, values] = samples;
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i * 37 % 23) / 11 - 1;
    std::vector<double> found;
    for (int step = 0; step < 4; ++step) {
      const auto [loss, bytes] = trainer.step(samples, {0, 1, 2, 3, 4, 0}, 0.05);
      found.push_back(bytes == trainer.plan().bytes_per_step ? loss : NAN);
    }
    found.push_back(trainer.predict(samples).values[0]);
    return found;
  }
};

int main() {
  const std::vector<double> released = {1.6239783, 1.5741376, 1.5227268, 1.4324121, 0.5535326};
  bool same = true;
  for (const auto& [workers, strategy] : {std::pair(1, "auto"), {3, "auto"}, {4, "model"}, {6, "random:1"}}) {
    const std::vector<double> found = Training::run(workers, strategy);
    for (size_t i = 0; i < found.size(); ++i) {
      std::printf("%.7f%s", found[i], i + 1 < found.size() ? ", " : "\n");
      same = same && std::abs(found[i] - released[i]) < 1e-5;
    }
  }
  return same ? 0 : 1;
}
