#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "engine/core/fields.h"
#include "models/model.h"
#include "ops/kernels/sliding.h"

namespace soybean {

/// What a layer's reader knows beside its own keys.
struct LayerDefaults {
  std::string name;
  /// The model's `init`.
  std::string init;
};

struct LayerType {
  std::string name;
  /// Beside those that every layer has.
  std::vector<std::string> keys;
  LayerBuilder (*read)(const Fields& fields, const LayerDefaults& defaults);
  /// How many layers its `from` may name.
  Bounds inputs = {1, 1};
};

const std::vector<LayerType>& layer_types();

/// Reads and checks one layer that follows `earlier`. Throws InputError.
Layer read_layer(const YamlNode& node, const std::vector<Layer>& earlier, const std::string& init = "default");

/// `name` if it is there and plain text, and otherwise `fallback`.
std::string read_name(const Fields& fields, std::string fallback);

inline constexpr double kBatchNormEps = 1e-5;
inline constexpr double kBatchNormMomentum = 0.1;
/// Of a window, a stride or a border.
inline constexpr double kMostSize = 4096;

using Pair = std::array<int64_t, 2>;
/// One number, or [h, w].
Pair read_pair(const Fields& fields, std::string_view key, double least, std::optional<Pair> fallback = {});
/// `padding`, as [top, left, bottom, right]: from one number, [h, w] or all four.
std::array<int64_t, 4> read_padding(const Fields& fields);
Windows read_windows(const Fields& fields, bool stride_is_kernel);

/// The values of `init`.
const std::vector<std::string>& init_names();

}  // namespace soybean
