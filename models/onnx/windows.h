#pragma once

#include <string>

#include "models/onnx/onnx_file.h"
#include "models/windows.h"
#include "ops/lrn/lrn.h"

namespace soybean {

// The attributes of operators on images. Each throws InputError, as "name=value".

inline constexpr const char* kConvAttributes = "auto_pad dilations group kernel_shape pads strides";
inline constexpr const char* kMaxPoolAttributes =
    "auto_pad ceil_mode dilations=1 kernel_shape pads storage_order strides";
inline constexpr const char* kAveragePoolAttributes =
    "auto_pad ceil_mode count_include_pad dilations=1 kernel_shape pads strides";

Pair pair_of(const OnnxNode& node, const std::string& key, const Shape& fallback);

/// `image` is [c, h, w].
Windows windows_of(const OnnxNode& node, const Shape& image, Pair kernel);

LrnSettings lrn_settings_of(const OnnxNode& node);

}  // namespace soybean
