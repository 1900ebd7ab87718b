#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/graph/graph.h"
#include "models/builder.h"
#include "models/recipe.h"

namespace soybean {

using Parameter = Builder::Parameter;

/// The input of a loss over labels that the runner fills: all of the step's labels over those that count.
inline constexpr const char* kLabelWeightsInput = "soybean.label_weights";

enum class Mode {
  Training,    ///< Forward, backward and updates.
  Evaluation,  ///< Forward, with the loss.
  Prediction,  ///< Forward alone.
  Preview,     ///< Training's forward pass alone, in the same micro-batches.
};

/// Which of a model's graphs is meant.
struct Microbatch {
  Mode mode = Mode::Training;
  int64_t samples = 1;
  /// The samples of its whole step. If those are more, it adds its gradients to those of the micro-batches before it.
  int64_t batch = samples;
  /// Only a step's last updates the parameters.
  bool is_last = true;
  /// As Builder::variant has it.
  int variant = 0;

  auto operator<=>(const Microbatch&) const = default;  // NOLINT(modernize-use-nullptr): clang-tidy 14 misreads it
};

/// One of a model's graphs, with all that its function has declared.
struct Network {
  struct Pin {
    std::string layer;
    std::vector<std::string> words;
    std::string origin;
  };

  struct Result {
    /// Among the graph's results.
    int place = 0;
    /// Whether micro-batches are joined along its first dimension, and not averaged.
    bool has_samples = false;
  };

  std::unique_ptr<Graph> graph = std::make_unique<Graph>();
  std::vector<Parameter> parameters = {};
  std::vector<std::string> counters = {};
  std::vector<Pin> pins = {};
  std::map<std::string, Result> results = {};
  /// These two are places among the graph's results.
  std::optional<int> loss = {};
  /// Before clipping; only where there is a limit.
  std::optional<int> grad_norm = {};

  struct Labels {
    std::string name;
    Shape shape;
  };
  /// The input, if the loss is a mean over those of its labels that are not ignored.
  std::optional<Labels> counted_labels = {};
  /// Patterns of what a file of weights may have beside the parameters.
  std::vector<std::string> unread_weights = {};
  bool needs_whole_batch = false;
  std::optional<Builder::Halves> halves = {};

  bool only_updates() const { return halves && halves->only_updates; }

  /// By any of its names. Throws InputError, with the nearest name, if there is none.
  const Parameter& parameter(const std::string& name) const;
};

/// What a Builder works on.
struct Builder::State {
  Microbatch pass;
  /// As a Recipe has them.
  std::vector<std::string> frozen = {};
  Network network = {};

  std::string layer = {};
  /// Inputs and parameters, under each of their names.
  std::map<std::string, Tensor> named = {};
  std::set<int> frozen_ids = {};
  ElementType frozen_type = ElementType::Float32;
  /// The patterns that have matched something.
  std::set<std::string> matched = {};
  /// The recipe's, and the place among them for each parameter that has one.
  std::vector<OptimizerGroup> groups = {};
  std::map<int, size_t> group_of = {};
  bool finds_patterns = false;
  std::map<std::string, std::shared_ptr<const HostTensor>> fixed_inputs = {};
};

/// Calls the model's function and, for training, adds the backward pass and what the recipe does with its gradients.
/// Throws InputError where they do not fit.
Network build_network(const ModelDefinition& model, const Recipe& recipe, const Microbatch& pass,
                      ElementType precision = ElementType::Float32);

/// The same seed and name always give the same values.
HostTensor initial_value(const Parameter& parameter, uint64_t seed);

}  // namespace soybean
