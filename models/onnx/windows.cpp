#include "models/onnx/windows.h"

#include <algorithm>

#include "models/onnx/attributes.h"

namespace soybean {

Pair pair_of(const OnnxNode& node, const std::string& key, const Shape& fallback) {
  const Shape pair = node.integers(key, fallback);
  if (pair.size() != 2 ||
      std::ranges::any_of(pair, [](int64_t value) { return value < 1 || static_cast<double>(value) > kMostSize; })) {
    throw InputError("{}={}", key, to_string(pair));
  }
  return {pair[0], pair[1]};
}

Windows windows_of(const OnnxNode& node, const Shape& image, Pair kernel) {
  const Pair strides = pair_of(node, "strides", {1, 1});
  const Pair dilations = pair_of(node, "dilations", {1, 1});
  Shape pads = node.integers("pads", {0, 0, 0, 0});
  const std::string automatic = node.get<std::string>("auto_pad").value_or("NOTSET");
  if (pads.size() != 4 ||
      std::ranges::any_of(pads, [](int64_t side) { return side < 0 || static_cast<double>(side) > kMostSize; }))
    throw InputError("pads={}", to_string(pads));
  for (size_t i = 0; i < 2 && automatic != "NOTSET" && automatic != "VALID"; ++i) {
    if (automatic != "SAME_UPPER" && automatic != "SAME_LOWER") throw InputError("auto_pad={}", automatic);
    const int64_t extent = image[i + 1];
    const int64_t total = std::max<int64_t>(
        (divide_up(extent, strides[i]) - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1 - extent, 0);
    pads[i] = automatic == "SAME_UPPER" ? total / 2 : total - total / 2;
    pads[i + 2] = total - pads[i];
  }
  return make_windows(kernel, strides, {pads[0], pads[1], pads[2], pads[3]}, dilations,
                      node.integer("ceil_mode", 0) != 0);
}

LrnSettings lrn_settings_of(const OnnxNode& node) {
  return {node.integer("size", 0), real_attribute(node, "alpha", 1e-4F), real_attribute(node, "beta", 0.75F),
          real_attribute(node, "bias", 1)};
}

}  // namespace soybean
