#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "engine/core/host_tensor.h"
#include "engine/graph/tensor.h"

namespace soybean {

/// What a model's function asks for while it adds its ops to a graph. Every reader of a model file uses it too. Its
/// calls throw InputError for bad arguments.
class Builder {
 public:
  struct InputOptions {
    ElementType type = ElementType::Float32;
    /// For ops that take any. Convolutions and pools run channels-last, so images are best given that order.
    StorageOrder order = StorageOrder::RowMajor;
    /// Of a sample's first dimensions.
    std::vector<IndexRole> roles = {};
  };

  struct Parameter {
    /// In full, as files have it.
    std::string name;
    Shape shape;
    /// It starts as N(mean, deviation²), unless it has a `value`.
    double deviation = 0;
    double mean = 0;
    /// False for one that no gradient trains, such as a running mean.
    bool learned = true;
    std::shared_ptr<const HostTensor> value = {};
    /// Whether `value` is part of the model, and not of its weights: it is neither saved nor loaded.
    bool is_constant = false;
    /// Whether its first extent changes with the number of classes.
    bool follows_classes = false;
    /// The shape that files give it, where that is another of the same elements.
    Shape stored_shape = {};
    /// The builder fills these in: its layer, and the names that are tied to it.
    std::string layer = {};
    std::vector<std::string> aliases = {};
    /// Other names that a file may have it under. It is not saved under them.
    std::vector<std::string> also_read = {};
    /// Whether a file may lack it, where the classes are new.
    bool may_be_missing = false;
    /// In place of `value`: its elements, where they are already held and a copy would be wasted.
    std::shared_ptr<const std::vector<float>> elements = {};
    /// For SoyBean's own fronts: its place among each step's UpdateSettings, and whether a pattern may give its
    /// elements another shape.
    int settings = -1;
    bool may_reshape = false;
    /// Whether it is updated, by a gradient of zero, even if no gradient reaches it.
    bool always_updated = false;
    /// For a running statistic, the momentum that it moves with, which an export records.
    double momentum = 0.1;
    /// For one that is never updated: the 16-bit type that holds all its values, or int32 for the words of NF4.
    ElementType stored = ElementType::Float32;
  };

  struct State;
  explicit Builder(State& state) : state_(state) {}

  /// False in the graphs that evaluate and predict. Those may have other ops, and may leave out parameters.
  bool training() const;
  /// True in the graph that predicts, which needs no loss, and so no labels.
  bool predicting() const;

  /// Adds an input of shape [samples, ...sample]. How many samples there are differs from graph to graph.
  Tensor input(const std::string& name, const Shape& sample) { return input(name, sample, InputOptions()); }
  Tensor input(const std::string& name, const Shape& sample, const InputOptions& options);

  /// Names the layer that the next ops and parameters belong to.
  void layer(const std::string& name);
  /// Fixes how this layer's first op is split, as `split` does in a model file. `origin` starts any message about it.
  void pin(const std::vector<std::string>& words, const std::string& origin = "");

  /// Adds `<layer>.<name>`, which starts as N(mean, deviation²). Any number of ops may read it.
  Tensor parameter(const std::string& name, const Shape& shape, double deviation, double mean = 0);
  /// The same for a tensor that no gradient trains, such as a batch norm's running mean.
  Tensor statistic(const std::string& name, const Shape& shape, double value);
  Tensor declare(Parameter parameter);

  /// A tensor whose elements all have one fixed value.
  Tensor constant(const Shape& shape, double value);
  /// The parameter of that full name, or a default tensor.
  Tensor find(const std::string& name) const;
  /// Makes `<layer>.<name>` another name for the parameter `other`, and returns that. It is saved under both.
  Tensor tie(const std::string& name, const std::string& other);
  /// Has weights files hold, under this full name, how many micro-batches have been trained on. PyTorch keeps such a
  /// `num_batches_tracked` for each batch norm.
  void counter(const std::string& name);
  bool is_frozen(Tensor parameter) const;

  /// What training minimises: a scalar that is a mean over the samples.
  void loss(Tensor value);

  /// The same for the mean of `losses` over those of the `labels`, an int32 input of their shape, that are not ignored.
  /// Those are counted over the whole step, whatever its micro-batches. With none, the loss is 0.
  void loss(Tensor losses, Tensor labels);

  /// Once the function returns, has attention, norms, GELU and SiLU take the place of the general ops that spell them.
  void find_patterns();

  /// Lets a file of weights have tensors that the model lacks, such as buffers, if they match these shell patterns.
  void leave_unread(const std::vector<std::string>& patterns);
  /// Gives a value to the host after each step, as float32. Micro-batches are joined where its first dimension is the
  /// batch, and otherwise averaged, each counting by its samples.
  void result(const std::string& name, Tensor value);

  // The rest is for SoyBean's own fronts. It is not public, and may change.

  /// A step in two halves. The first adds each gradient to the state `<parameter>.grad`, and gives the norm of all
  /// those. The second updates parameters by them.
  struct Halves {
    /// The parameters that are updated, by SGD with no moment or with one, or by Adam with two.
    std::set<std::string> updated;
    int moments = 0;
    /// Whether only the updates run. The graph has the first half all the same, since that decides where they do.
    bool only_updates = false;
  };
  /// In place of the recipe's optimizer and clipping. Every trained parameter must have `settings`.
  void split_step(Halves halves);

  /// Which form of the model is wanted, where it has several, as for several lengths of sequence. They share their
  /// parameters and their plan, which is made for form 0.
  int variant() const;
  /// Those of this graph's inputs.
  int64_t samples() const;
  /// An input without samples, which every micro-batch reads whole. With a `value`, it is always fed that.
  Tensor whole_input(const std::string& name, const Shape& shape, ElementType type,
                     std::shared_ptr<const HostTensor> value = {});
  /// As `result`, where the caller knows better than the roles whether the first dimension is the batch.
  void result(const std::string& name, Tensor value, bool has_samples);
  /// In place of the function's calls, takes over those that it made for another builder, and leaves that one empty.
  /// Returns false, and does nothing, unless that has the same samples and precision.
  bool adopt(State& draft);
  /// Says that the function is right only for a step in one piece.
  void keep_batch_whole();

 private:
  State& state_;
};

/// A serial model, from named inputs to named results. It is called once for each graph that is needed.
using ModelDefinition = std::function<void(Builder& builder)>;

}  // namespace soybean
