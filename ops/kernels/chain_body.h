#pragma once

#include "engine/device/cuda/launch.h"

namespace soybean {

/// The start of a chain that no other work comes before: the first input, or the first output as it stands.
struct ChainStart {
  bool in_place = false;

  template <typename At>
  SOYBEAN_PORTABLE auto operator()(const At& at) const {
    using T = typename At::Element;
    return load_pack<At::kWidth>((in_place ? at.operands.template output<T>(0) : at.operands.template input<T>(0)) +
                                 at.offset);
  }
};

SOYBEAN_ELEMENTWISE(ChainStart);

}  // namespace soybean
