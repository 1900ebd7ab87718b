#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "tiling/plan/baselines.h"

namespace soybean {

/// How a plan is chosen.
struct Strategy {
  enum class Kind { Auto, Data, Model, Owt, Tensor, Fsdp, Pipeline, Random, Hybrid };

  Kind kind = Kind::Auto;
  uint64_t seed = 0;
  Hybrid hybrid = {};

  /// From "auto", "data", "model", "owt", "tensor", "fsdp", "pipeline", "random:SEED", or a hybrid such as
  /// "data=2,tensor=2,pipeline=2" or "fsdp=4,recompute". Throws InputError.
  static Strategy parse(std::string_view text);
  std::string name() const;
};

inline constexpr std::array kBaselines = {Strategy{Strategy::Kind::Data}, Strategy{Strategy::Kind::Model},
                                          Strategy{Strategy::Kind::Owt},  Strategy{Strategy::Kind::Tensor},
                                          Strategy{Strategy::Kind::Fsdp}, Strategy{Strategy::Kind::Pipeline}};

/// Every hybrid of so many devices that does not recompute.
std::vector<Strategy> hybrids_of(int devices);

/// The strategies in a list such as "auto,data=2,tensor=2,data". A hybrid ends before a word that it already has.
std::vector<std::string> split_strategies(std::string_view text);

}  // namespace soybean
