#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "models/builder.h"

namespace soybean {

/// A model that is one function, and not a list of layers: a transformer, or an ONNX file.
struct Architecture {
  struct Input {
    std::string name;
    /// Of one sample.
    Shape shape;
    ElementType type = ElementType::Float32;
  };

  /// Its last hidden state goes through a head that is fused with the loss.
  struct Language {
    int64_t vocabulary = 0;
    int64_t positions = 0;
    /// Gives the head's weight, [vocabulary, features].
    std::function<Tensor(Builder&)> head;
  };

  /// What transformers needs to load a run.
  struct HuggingFace {
    /// As JSON.
    std::string config;
    /// The folder that it came from, if any, and whether that has weights.
    std::filesystem::path folder = {};
    bool has_weights = false;
  };

  /// From the samples, or the `inputs`, to the scores. A language model's goes from token ids and their mask, which may
  /// be a default tensor, to its last hidden state.
  std::function<Tensor(const Tensors& inputs, Builder& builder)> forward;
  /// What tells it from another model, a line at a time.
  std::vector<std::string> words = {};
  /// For one that takes these in place of samples.
  std::vector<Input> inputs = {};
  std::optional<Language> language = {};
  std::optional<HuggingFace> hugging_face = {};
  std::vector<std::string> classes = {};
  std::vector<std::string> warnings = {};
};

}  // namespace soybean
