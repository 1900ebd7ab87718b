#include "models/lr_schedule.h"

#include <cmath>
#include <numbers>

namespace soybean {

double LrSchedule::factor(int64_t step, int64_t epoch, int64_t horizon) const {
  const double decay = kind == Kind::Step ? std::pow(gamma, (epoch - 1) / every_epochs) : 1;
  if (step <= warmup_steps) return decay * static_cast<double>(step) / static_cast<double>(warmup_steps);
  if (kind != Kind::Cosine && kind != Kind::Linear) return decay;
  const double progress = static_cast<double>(step - 1 - warmup_steps) / static_cast<double>(horizon - warmup_steps);
  return kind == Kind::Linear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace soybean
