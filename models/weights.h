#pragma once

#include <filesystem>
#include <optional>

#include "data/safetensors.h"
#include "models/network.h"
#include "models/weights_file.h"

namespace soybean {

/// The values that a network's parameters start from.
class StartingWeights {
 public:
  /// Those that the model gives, as an ONNX file does; otherwise random ones.
  StartingWeights(const Network& network, uint64_t seed) : StartingWeights(network.parameters, seed) {}
  StartingWeights(std::vector<Parameter> parameters, uint64_t seed) : parameters_(std::move(parameters)), seed_(seed) {}

  /// Those of a file, whose names may all have a wrapper's prefix. A tied weight may be there under any of
  /// its names. With `new_classes`, the head starts at random if its size differs. Throws InputError listing every
  /// tensor that does not fit.
  StartingWeights(const Network& network, uint64_t seed, const std::filesystem::path& path, bool new_classes);

  /// Gives random values to the parameters that would start at zero, which hide faults from a comparison.
  void randomise_zeros();

  HostTensor value_of(const Parameter& parameter) const;
  const std::vector<Parameter>& parameters() const { return parameters_; }
  /// Whether a parameter's value is read from a file, and not drawn.
  bool is_stored(const Parameter& parameter) const { return stored_.contains(parameter.name) || keeps_own(parameter); }
  /// Whether the last layer's are, and whether `graph` updates any that are from a file of weights.
  bool has_stored_head() const;
  bool trains_stored(const Graph& graph) const;
  /// The names that the file gives its classes, or else `own`, the model's; none if the head starts at random.
  std::vector<std::string> classes(const std::vector<std::string>& own) const;

  /// The file's, if there is one. A counter that it lacks is 0.
  int64_t count_of(const std::string& counter) const { return file_ ? file_->count_of(counter) : 0; }
  Metadata metadata() const { return file_ ? file_->first().metadata() : Metadata(); }

 private:
  /// Whether it has the value that the model gives it.
  bool keeps_own(const Parameter& parameter) const {
    return (parameter.value || parameter.elements) && (!file_ || parameter.is_constant);
  }
  /// Takes a parameter's names out of `unused`, and returns what is wrong with them, if anything is.
  std::optional<std::string> claim(const Parameter& parameter, const std::string& prefix, bool new_classes,
                                   std::map<std::string, WeightsFile::Entry>& unused);

  std::vector<Parameter> parameters_;
  uint64_t seed_;

  std::optional<WeightsFile> file_;
  /// For each parameter that is read from it.
  std::map<std::string, WeightsFile::Entry> stored_;
};

/// A parameter's own name, and then those that are tied to it.
std::vector<std::string> names_of(const Parameter& parameter);

/// How many classes the weights at `path` are for, if that is not the network's number.
std::optional<int64_t> classes_in_weights(const std::filesystem::path& path, const Network& network);

}  // namespace soybean
