#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/graph/index_space.h"
#include "engine/graph/op.h"

namespace soybean {

enum class TensorKind {
  Input,      ///< Fed each step; every device loads the box it needs.
  Parameter,  ///< Kept from step to step, and read by one group.
  State,      ///< An optimizer's, kept from step to step by the device that updates each slice.
  Value,      ///< Computed during a step.
};

struct TensorInfo {
  /// Unique, and the same in every graph of a model, except for values.
  std::string name;
  TensorKind kind = TensorKind::Value;
  Shape shape;
  /// The node that computes a value, and which of its outputs it is.
  int producer = -1;
  int output = -1;
  /// False for a parameter that no gradient trains, such as a running mean.
  bool learned = true;
};

struct Node {
  std::shared_ptr<const Op> op;
  Signature signature;
  int group = 0;
  std::vector<int> inputs;
  std::vector<int> outputs;
  Binding binding;

  /// The combinations of indices in a tile that has `ranges[i]` of each index i of the group, and their FLOPs.
  double points(std::span<const Range> ranges) const;
  double flops(std::span<const Range> ranges) const { return points(ranges) * signature.flops_per_point(); }
};

/// Rewrites a parameter and its optimizer state in place, element by element. The kernel's inputs are the
/// parameter, its gradient and the states; its outputs are the parameter and the states.
struct Update {
  std::shared_ptr<const Op> op;
  int parameter = 0;
  int gradient = 0;
  std::vector<int> states;
  /// It may run once this many nodes have.
  int after = 0;
};

/// A forward op with its gradient ops and updates: they share their indices, and a plan splits them alike.
struct Group {
  std::string layer;
  std::string op;
  IndexSpace indices;
  std::vector<int> nodes;
  std::vector<int> updates;
};

/// One serial step of training or evaluation, as dataflow. Nodes are in an order in which they can run.
class Graph {
 public:
  /// While one lives, new nodes join `group` instead of starting their own.
  class Joining {
   public:
    Joining(Graph& graph, int group) : graph_(graph), outer_(std::exchange(graph.joined_, group)) {}
    Joining(const Joining&) = delete;
    Joining& operator=(const Joining&) = delete;
    ~Joining() { graph_.joined_ = outer_; }

   private:
    Graph& graph_;
    int outer_;
  };

  Tensor input(std::string name, Shape shape);
  Tensor parameter(std::string name, Shape shape, bool learned = true);

  /// Names the layer that the next groups belong to.
  void begin_layer(std::string name) { layer_ = std::move(name); }
  /// Starts a group for an op made of several nodes; add them under a Joining.
  int add_group(std::string op);

  /// Adds a node and returns its outputs. Throws InputError, naming the op, where the shapes do not fit.
  Tensors apply(const std::shared_ptr<const Op>& op, const Tensors& inputs);
  /// Adds an update whose states, named `<parameter>.<state>`, start at zero. `gradient` may be any value that the
  /// parameter's group computes with the parameter's indices.
  void update(std::shared_ptr<const Op> op, Tensor parameter, Tensor gradient, const std::vector<std::string>& states);
  /// Puts `op`, which has the same operands and indices, in place of a node's.
  void replace_op(int node, std::shared_ptr<const Op> op);

  /// Makes a value a result: the host receives it after each step, outside the count of bytes.
  void add_result(Tensor value) { results_.push_back(value.id()); }

  const TensorInfo& tensor(int id) const { return tensors_[id]; }
  const std::vector<TensorInfo>& tensors() const { return tensors_; }
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Update>& updates() const { return updates_; }
  const std::vector<Group>& groups() const { return groups_; }
  const std::vector<int>& results() const { return results_; }

  std::vector<int> tensors_of(TensorKind kind) const;
  /// The elements of all learned parameters.
  int64_t parameter_count() const;
  /// How the node that computes a value writes it.
  const Access& written_access(int value) const;
  Reduction reduction(int value) const;
  /// A node's part on a device with `ranges[i]` of each index i, and an update's on one with `slice`.
  Tile tile(const Node& node, std::span<const Range> ranges) const;
  Tile tile(const Update& update, const Box& slice) const;

 private:
  Tensor add_tensor(TensorInfo info);

  std::vector<TensorInfo> tensors_;
  std::vector<Node> nodes_;
  std::vector<Update> updates_;
  std::vector<Group> groups_;
  std::vector<int> results_;
  std::string layer_;
  int joined_ = -1;
  int64_t elements_ = 0;
};

/// Adds a node for `OpType(attributes...)` to the inputs' graph and returns its first output.
template <typename OpType, typename... Attributes>
Tensor apply_op(const Tensors& inputs, Attributes&&... attributes) {
  return inputs.front()
      .graph()
      .apply(std::make_shared<OpType>(std::forward<Attributes>(attributes)...), inputs)
      .front();
}

}  // namespace soybean
