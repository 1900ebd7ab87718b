#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/graph/index_space.h"
#include "engine/graph/op.h"

namespace soybean {

enum class TensorKind {
  Input,        ///< Fed each step; every device loads the box it needs.
  Constant,     ///< As an input, with one fixed value for all elements.
  Parameter,    ///< Kept from step to step, by a group of its own.
  State,        ///< An optimizer's, kept from step to step by the device that updates each shard.
  Accumulator,  ///< A gradient's sum over the micro-batches so far.
  Value,        ///< Computed during a step.
};

struct TensorInfo : TensorType {
  /// The name is unique, and the same in every graph of a model, except for values and constants.
  std::string name;
  TensorKind kind = TensorKind::Value;
  /// The node that computes a value, and which of its outputs it is.
  int producer = -1;
  int output = -1;
  /// False for a parameter that no gradient trains, such as a running mean.
  bool learned = true;
  /// The value of every element of a constant.
  float value = 0;
  /// For an input that an op uses as indices along an index, that index's extent; otherwise 0.
  int64_t limit = 0;
  /// One more value that such an input may have, which selects nothing.
  std::optional<int32_t> ignored = {};
};

struct Node {
  std::shared_ptr<const Op> op;
  Signature signature;
  /// The node's group. For a node of a parameter's group, this is the group that the parameter's group follows.
  int group = 0;
  std::vector<int> inputs;
  std::vector<int> outputs;
  Binding binding;
  /// The parameter to whose group it belongs, or -1.
  int parameter = -1;
  /// Whether it comes after the forward pass, and whether it is a forward op that runs again there.
  bool backward = false;
  bool repeats = false;

  /// The combinations of indices in a tile that has `ranges[i]` of each index i of the group, and their FLOPs.
  double points(std::span<const Range> ranges) const;
  double flops(std::span<const Range> ranges) const { return points(ranges) * signature.flops_per_point(); }
};

/// A forward op with its gradient ops: they share their indices, and a plan splits them alike.
struct Group {
  std::string layer;
  std::string op;
  IndexSpace indices;
  std::vector<int> nodes;
  /// The parameters whose groups follow this one.
  std::vector<int> parameters;
};

/// All that is done to one parameter: the sum of its gradients, their accumulation and norm, and its update.
///
/// The parameter is tiled as its first reader reads it. Devices that have copies of a tile each own a part of it, their
/// shard. The group's nodes work element by element, and write an operand of the parameter's shape as `[...]`. One
/// that is marked `on_partials` runs where those lie; any other runs on shards, and so sees each element once.
///
/// Where the first reader takes bfloat16, the tiles and the gradient are that too. The update then works on a float32
/// *master* of each shard, and its kernel has one more output: the shard's part of the tile.
struct ParameterGroup {
  /// The group that it follows, and how that one reads the parameter; -1 if nothing does.
  int follows = -1;
  Access access;
  std::vector<int> nodes;
};

/// One serial pass of training or evaluation, as dataflow. Nodes are in an order in which they can run.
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

  Graph() = default;
  /// `precision` is the element type of products, and so of the values that follow from them.
  explicit Graph(ElementType precision) : precision_(precision) {}

  Tensor input(std::string name, TensorType type);
  /// A batch of float32, in `unmarked_order`.
  Tensor input(std::string name, Shape shape);
  Tensor constant(Shape shape, float value);
  /// One that is never updated may be `stored` in 16 bits, or be of int32.
  Tensor parameter(std::string name, Shape shape, bool learned = true, ElementType stored = ElementType::Float32);
  /// A State or an Accumulator named `<parameter>.<name>`, which starts at zero.
  Tensor state(Tensor parameter, const std::string& name, TensorKind kind = TensorKind::State);
  /// If `indices` is an input, its values must be from 0 to `limit` - 1, or else `ignored`.
  void limit_input(Tensor indices, int64_t limit, std::optional<int32_t> ignored = {});

  /// Names the layer that the next groups belong to.
  void begin_layer(std::string name) { layer_ = std::move(name); }
  /// Marks the nodes from here on as backward ones.
  void begin_backward() { in_backward_ = true; }
  /// Starts a group for an op made of several nodes; add them under a Joining.
  int add_group(std::string op);
  /// Adds a node and returns its outputs. Throws InputError, naming the op, where the inputs do not fit.
  Tensors apply(const std::shared_ptr<const Op>& op, const Tensors& inputs);
  /// As `apply`, for a node of a parameter's group.
  Tensors apply_to(Tensor parameter, const std::shared_ptr<const Op>& op, const Tensors& inputs);
  /// Puts `op`, which has the same operands and indices, in place of a node's.
  void replace_op(int node, std::shared_ptr<const Op> op);
  /// Makes a value a result: the host receives it as float32 after each step, outside the count of bytes.
  void add_result(Tensor value) { results_.push_back(value.id()); }

  /// A copy in which the backward pass reads no forward value of `groups`, and computes each again just before it is
  /// first needed. Groups and tensors keep their numbers. Nodes of parameters, such as a running mean's, run once.
  Graph recomputing(const std::set<int>& groups) const;
  /// Moves a node that adds two values into the group that computes the first, to add their partial sums as they lie. A
  /// plan must lay both out alike, and they and the sum must have one type and order.
  void sum_where_written(int node);

  ElementType precision() const { return precision_; }
  const TensorInfo& tensor(int id) const { return tensors_[id]; }
  const std::vector<TensorInfo>& tensors() const { return tensors_; }
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Group>& groups() const { return groups_; }
  /// The parameters' groups, by the parameter's number among the tensors.
  const std::map<int, ParameterGroup>& parameter_groups() const { return parameter_groups_; }
  const std::vector<int>& results() const { return results_; }
  std::vector<int> tensors_of(TensorKind kind) const;
  /// The elements of all learned parameters.
  int64_t parameter_count() const;

  /// The node that computes a value, and how it writes it.
  const Node& producer(int value) const { return nodes_[tensors_[value].producer]; }
  const Access& written_access(int value) const;
  Reduction reduction(int value) const;
  /// Whether every device computes all of a value, and not partial sums of it.
  bool is_replicated(int value) const;
  /// Whether input `i` of a parameter's node is a value of the parameter's shape that comes from outside its group.
  bool enters_parameter_group(const Node& node, size_t i) const;

  /// A node's part on a device with `ranges[i]` of each index i, and that of a parameter's node on one with `elements`.
  Tile tile(const Node& node, std::span<const Range> ranges) const;
  Tile tile(const Node& node, const Box& elements) const;

 private:
  Tensor add_tensor(std::string name, TensorKind kind, TensorType type);
  /// Binds `node` in `indices`, and adds it with its outputs, whose names start with `prefix`.
  Tensors add_node(Node node, const Tensors& inputs, IndexSpace& indices, const std::string& prefix);
  /// Has a parameter's group follow `group`, unless it follows one already or `access` has a window.
  void follow(int parameter, int group, const Access& access);

  /// The element type of those operands of a new node that have no type of their own.
  ElementType common_type(const Node& node) const;

  ElementType precision_ = ElementType::Float32;
  std::vector<TensorInfo> tensors_;
  std::vector<Node> nodes_;
  std::vector<Group> groups_;
  std::map<int, ParameterGroup> parameter_groups_;
  std::vector<int> results_;
  std::string layer_;
  int joined_ = -1;
  bool in_backward_ = false;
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
