#include "train/adopting.h"

#include <cmath>

#include "engine/core/host_tensor.h"
#include "train/judging.h"

namespace soybean {
namespace {

class Adopting final : public Op {
 public:
  Adopting(std::shared_ptr<const Op> op, std::shared_ptr<AdoptedChoices> choices)
      : op_(std::move(op)), choices_(std::move(choices)) {}

  std::string name() const override { return op_->name(); }
  /// The margin is judged on the input, so that must survive.
  Signature signature() const override { return op_->signature().never_in_place(); }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    const std::shared_ptr<Kernel> kernel = op_->cpu_kernel(tile);
    const auto body = [this, tile, kernel](const KernelArgs& args) {
      kernel->run(args);
      op_->adopt_choices(tile, args, choices_->tested,
                         margin_for({args.inputs[0], static_cast<size_t>(tile.inputs[0].volume())}));
    };
    return make_kernel(body, kernel->workspace_bytes());
  }

 private:
  float margin_for(std::span<const float> input) const {
    AdoptedChoices& choices = *choices_;
    const double rms = norm(input) / std::sqrt(static_cast<double>(input.size()));
    if (choices.task == AdoptedChoices::Task::Remember) choices.remembered.assign(input.begin(), input.end());
    if (choices.task == AdoptedChoices::Task::Measure) {
      const std::vector<float> other = std::move(choices.remembered);
      for (size_t i = 0; i < input.size(); ++i)
        choices.measured_margin = std::max(choices.measured_margin, kRoundingAllowance * std::abs(input[i] - other[i]));
    }
    return static_cast<float>(std::max(choices.margin * rms, choices.measured_margin));
  }

  std::shared_ptr<const Op> op_;
  std::shared_ptr<AdoptedChoices> choices_;
};

}  // namespace

std::shared_ptr<const Op> adopting(std::shared_ptr<const Op> op, std::shared_ptr<AdoptedChoices> choices) {
  return std::make_shared<Adopting>(std::move(op), std::move(choices));
}

}  // namespace soybean
