#pragma once

#include <optional>

#include "data/safetensors.h"
#include "models/model.h"

namespace soybean {

// What a run's weights say of themselves, in their metadata.

/// The settings of `use_in_words`, and any --val-fraction with the samples that it held out.
Metadata describe_run(const Model& model, std::optional<double> val_fraction, const std::string& held_out);

struct HeldOutFraction {
  double fraction = 0;
  /// The held-out samples, as `data_in_words` gives them.
  std::string samples;
};
std::optional<HeldOutFraction> held_out_fraction(const Metadata& description);

/// A warning for each of the model's settings that the description has otherwise.
std::vector<std::string> differences_from(const Metadata& description, const Model& model);

/// As `differences_from`, for a model that SoyBean exported as ONNX, and the preprocessing that it had then.
std::vector<std::string> differences_from_export(const Model& model);

/// The model with the description's settings, except those that `overrides`, the values of --set, are about. It adds a
/// warning for each difference. Class weights that are `balanced` become the run's.
Model adopt_description(const Metadata& description, Model model, const std::vector<std::string>& overrides,
                        std::vector<std::string>& warnings);

}  // namespace soybean
