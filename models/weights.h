#pragma once

#include <filesystem>
#include <optional>

#include "data/safetensors.h"
#include "models/network.h"

namespace soybean {

/// The values that a network's parameters start from.
class StartingWeights {
 public:
  /// Those of the ONNX file that the model came from, as far as they fit; otherwise random ones.
  StartingWeights(const Network& network, uint64_t seed)
      : parameters_(network.parameters), seed_(seed), imported_(network.imported) {}

  /// Those of a safetensors file, whose names may all start with "module.". With `new_classes`, the last layer with
  /// parameters starts at random if its size differs. Throws InputError listing every tensor that does not fit.
  StartingWeights(const Network& network, uint64_t seed, const std::filesystem::path& path, bool new_classes);

  /// Gives random values to the parameters that would start at zero, which hide faults from a comparison.
  void randomise_zeros();

  HostTensor value_of(const Parameter& parameter) const;
  const std::vector<Parameter>& parameters() const { return parameters_; }
  /// Whether a parameter's value is read from a file, and not drawn.
  bool is_stored(const Parameter& parameter) const {
    return stored_.contains(parameter.name) || find_imported(parameter) != nullptr;
  }
  /// The names that the file gives its classes, if its last layer is kept.
  std::vector<std::string> classes() const;

 private:
  /// Null unless the ONNX file has it, in this shape.
  const HostTensor* find_imported(const Parameter& parameter) const;

  std::vector<Parameter> parameters_;
  uint64_t seed_;
  std::shared_ptr<const ImportedModel> imported_;
  std::optional<SafetensorsFile> file_;
  /// The file's name for each parameter that is read from it.
  std::map<std::string, std::string> stored_;
};

/// How many classes the weights at `path` are for, if that is not the network's number.
std::optional<int64_t> classes_in_weights(const std::filesystem::path& path, const Network& network);

/// The shape that a weights file gives a parameter: that of the model's ONNX file, if it has one.
Shape shape_to_store(const Network& network, const Parameter& parameter);

}  // namespace soybean
