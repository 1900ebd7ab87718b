#pragma once

namespace soybean {

// The names of a run's files.

inline constexpr const char* kConfigFile = "config.yaml";
inline constexpr const char* kPlanFile = "plan.json";
inline constexpr const char* kMetricsFile = "metrics.jsonl";
inline constexpr const char* kCheckpointFile = "checkpoint.safetensors";
inline constexpr const char* kPreviousCheckpointFile = "checkpoint.previous.safetensors";
inline constexpr const char* kWeightsFile = "model.safetensors";
/// An overwritten run's weights stay under this name until the new ones are safe.
inline constexpr const char* kPreviousWeightsFile = "model.previous.safetensors";
inline constexpr const char* kAverageFile = "model.ema.safetensors";
inline constexpr const char* kBestFile = "model.best.safetensors";
/// The best weights at the end of an epoch, where a run that ended within one did better. A resumed run goes on from
/// these.
inline constexpr const char* kEpochBestFile = "model.best.epoch.safetensors";

/// A copy of the ONNX file that the run started from, with its external data.
inline constexpr const char* kOnnxFolder = "onnx-source";

}  // namespace soybean
