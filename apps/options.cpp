#include "apps/options.h"

#include <fmt/format.h>

#include "engine/core/text.h"

namespace soybean {

void agree_on_flags(const Options& options) {
  const auto agree = [&](const char* flag, const auto& value) {
    options.job->require_same(flag, fmt::format("{}", value));
  };
  agree("--seed", options.seed);
  agree("--steps", options.steps.value_or(0));
  agree("--no-shuffle", options.no_shuffle);
  agree("--weights", options.weights.has_value());
  agree("--resume", options.resume);
  agree("--checkpoint-every", options.checkpoint_every);
  agree("--skip-bad-images", options.skip_bad_images);
  agree("--val", options.val.has_value());
  agree("--text-order", options.text_order);
  agree("--trace", options.trace.has_value());
  agree("--layers", options.layers);
  agree("--strategies", fmt::to_string(fmt::join(options.strategies, ",")));
}

}  // namespace soybean
