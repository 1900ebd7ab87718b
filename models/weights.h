#pragma once

#include <filesystem>
#include <optional>

#include "engine/data/safetensors.h"
#include "engine/runtime/executor.h"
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
  void write_to(Executor& executor) const;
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

/// Writes the parameters in PyTorch's names and layouts, with `steps` as each batch norm's `num_batches_tracked`.
/// Throws RunError, and writes nothing, if any is not finite.
void save_weights(const std::filesystem::path& path, const Network& network, Executor& executor,
                  const std::vector<std::string>& classes = {}, int64_t steps = 0);

}  // namespace soybean
