#pragma once

#include <algorithm>
#include <vector>

#include "engine/core/element_type.h"
#include "tests/standin/memory.h"

namespace soybean::standin {

/// The libraries' arithmetic is modelled on float32, so bfloat16 is widened first.
inline std::vector<float> widened(Range range, ElementType type) {
  std::vector<float> values(range.bytes / element_bytes(type));
  with_floating_type(type, [&]<typename T>(T) {
    std::transform(static_cast<const T*>(range.start), static_cast<const T*>(range.start) + values.size(),
                   values.begin(), [](T value) { return static_cast<float>(value); });
  });
  return values;
}

inline void store_as(ElementType type, const std::vector<float>& values, void* target) {
  with_floating_type(type, [&]<typename T>(T) {
    std::ranges::transform(values, static_cast<T*>(target), [](float value) { return T(value); });
  });
}

inline std::shared_ptr<Allocation> locate_elements(int device, Range range, ElementType type, const char* what) {
  return type == ElementType::Float32 ? locate_floats(device, range, what) : locate_on(device, range, what);
}

}  // namespace soybean::standin
