#pragma once

#include <algorithm>
#include <string>
#include <utility>

#include "engine/core/host_tensor.h"
#include "engine/runtime/feed.h"

namespace soybean {

/// Feeds each input from the whole tensor of its name, whose values it converts to the input's type.
class TensorFeed final : public Feed {
 public:
  explicit TensorFeed(NamedTensors tensors) : tensors_(std::move(tensors)) {}

  void fill(const std::string& name, const Box& box, ElementPointer tile) const override {
    with_element_type(tile.type, [&]<typename T>(T) {
      std::ranges::transform(tensors_.at(name).tile(box), tile.as<T>(), [](float value) { return T(value); });
    });
  }

 private:
  NamedTensors tensors_;
};

}  // namespace soybean
