#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <string>
#include <utility>

#include "ops/kernels/per_channel.h"

namespace soybean {

/// An op whose output, a scalar, is `weight` times the sum of a term (per_channel_body.h) over the elements of its
/// first input. The order of the sum never varies, and its first level is in double precision.
template <typename Term>
class TotalOp : public Op {
 public:
  TotalOp(std::string name, Signature signature, double weight = 1)
      : name_(std::move(name)), signature_(std::move(signature)), weight_(weight) {}

  std::string name() const override { return name_; }
  Signature signature() const override { return signature_; }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    constexpr int64_t kLanes = 16;
    const int64_t count = tile.inputs[0].volume();
    const int64_t parts = std::min<int64_t>(divide_up(count, 1 << 14), 256);
    const auto run = [=, weight = weight_](const KernelArgs& args) {
      auto* sums = reinterpret_cast<double*>(args.workspace);
      parallel_for(parts, count / parts, [&](Range some) {
        with_best_instructions([=, operands = Operands(args)] {
          for (int64_t part = some.begin; part < some.end; ++part) {
            const Range range = Range{0, count}.part(part, parts);
            std::array<double, kLanes> lanes{};
            for (int64_t at = range.begin; at < range.end; at += kLanes) {
              vectorised({0, std::min(kLanes, range.end - at)}, [&](int64_t i) {
                lanes[i] += Term()({at + i, at + i, 0}, operands);
              });
            }
            sums[part] = std::accumulate(lanes.begin(), lanes.end(), 0.0);
          }
        });
      });
      args.outputs[0][0] = static_cast<float>(weight * std::accumulate(sums, sums + parts, 0.0));
    };
    return make_kernel(run, parts * static_cast<int64_t>(sizeof(double)));
  }

  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    const int64_t count = tile.inputs[0].volume();
    return cuda_channel_sums(
        ChannelSumBody<Term>{{}, weight_, 1, count, 1, std::min<int64_t>(divide_up(count, 32), 1 << 20)});
  }

 protected:
  double weight() const { return weight_; }

 private:
  std::string name_;
  Signature signature_;
  double weight_;
};

}  // namespace soybean
