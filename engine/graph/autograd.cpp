#include "engine/graph/autograd.h"

#include <optional>

#include "engine/core/error.h"
#include "engine/core/stream.h"
#include "engine/graph/chain.h"

namespace soybean {
namespace {

/// For each tensor, whether it changes with a leaf.
std::vector<bool> depends_on(const Graph& graph, const Tensors& leaves) {
  std::vector<bool> depends(graph.tensors().size());
  for (const Tensor& leaf : leaves) depends[leaf.id()] = true;
  for (const Node& node : graph.nodes()) {
    if (node.parameter >= 0) continue;
    const bool any = std::any_of(node.inputs.begin(), node.inputs.end(), [&](int id) { return depends[id]; });
    for (const int id : node.outputs) depends[id] = any && is_floating(graph.tensor(id).element);
  }
  return depends;
}

Tensors handles(Graph& graph, const std::vector<int>& ids) {
  Tensors tensors;
  for (const int id : ids) tensors.emplace_back(graph, id);
  return tensors;
}

/// The sum of two gradients, or one of them under another name.
class GradientJoin final : public Op, public StepOp {
 public:
  GradientJoin(const std::string& indices, bool sums, bool on_partials = false)
      : signature_(fmt::format(fmt::runtime(sums ? "a{0}, b{0} -> d{0}" : "a{0} -> d{0}"), indices)), sums_(sums) {
    sums ? signature_.in_place("d", "a") : signature_.alias("d", "a");
    signature_.any_float().any_order();
    if (on_partials) signature_.on_partials();
  }

  std::optional<ChainStep> step(size_t /*input*/) const override { return ChainStep{ChainStep::Kind::Add}; }
  std::string name() const override { return sums_ ? "sum" : "pass"; }
  Signature signature() const override { return signature_; }
  Work work(const Tile& tile, double flops, DeviceKind kind) const override {
    return sums_ ? Op::work(tile, flops, kind) : Work();
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    return make_kernel([type = tile.type, count = tile.outputs[0].volume()](const KernelArgs& args) {
      args.stream->apply(BoxOp::run(args.output(0, type), count, args.input(0, type), args.input(1, type)));
    });
  }
  // The CPU's kernel leaves the work to its stream, so it serves a GPU too.
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    return cpu_kernel(tile);
  }

 private:
  Signature signature_;
  bool sums_;
};

/// The indices under which the group that computes a value can work on tensors like it, each element on one device;
/// nothing if some split of the group leaves partial sums of the value.
std::optional<std::string> own_indices(const Graph& graph, int value) {
  const TensorInfo& info = graph.tensor(value);
  if (info.producer < 0) return std::nullopt;
  const Node& node = graph.nodes()[info.producer];
  const Access& access = graph.written_access(value);
  for (const int index : graph.groups()[node.group].indices.splittable()) {
    if (access.dim_of(index) < 0 || access.has_window()) return std::nullopt;
  }
  return node.signature.outputs()[info.output].indices();
}

// Where it can, the sum joins the group that computed the tensor. Gradients then go back along the edges that the
// tensor came by, and the planner sees the model's own shape.
Tensor sum_gradients(Graph& graph, int tensor, Tensor a, Tensor b) {
  const TensorInfo info = graph.tensor(tensor);
  if (info.kind == TensorKind::Parameter) {
    return graph.apply_to({graph, tensor}, std::make_shared<GradientJoin>("[...]", true, true), {a, b}).front();
  }

  const std::optional<std::string> indices = own_indices(graph, tensor);
  if (info.producer >= 0) graph.begin_layer(graph.groups()[graph.nodes()[info.producer].group].layer);
  const Graph::Joining joining(graph, indices ? graph.nodes()[info.producer].group : graph.add_group("sum"));
  return apply_op<GradientJoin>({a, b}, indices.value_or("[...]"), true);
}

/// For each node, the leaves that no earlier node reads.
std::vector<Tensors> by_first_reader(const Graph& graph, const Tensors& leaves) {
  std::vector<Tensors> groups(graph.nodes().size());
  Tensors unread(graph.tensors().size());
  for (const Tensor& leaf : leaves) unread[leaf.id()] = leaf;
  for (size_t id = 0; id < groups.size(); ++id) {
    for (const int input : graph.nodes()[id].inputs) {
      if (unread[input]) groups[id].push_back(std::exchange(unread[input], {}));
    }
  }
  return groups;
}

/// Adds what a node gives to the gradients of its inputs.
void differentiate(Graph& graph, int id, const std::vector<bool>& depends, Tensors& gradients) {
  // The node is copied, since adding nodes moves the graph's.
  const Node node = graph.nodes()[id];
  std::vector<bool> wanted;
  for (const int input : node.inputs) wanted.push_back(depends[input]);
  const Graph::Joining joining(graph, node.group);
  Tensors dys;
  for (const int output : node.outputs) dys.push_back(gradients[output]);
  Tensors found = node.op->gradient({handles(graph, node.inputs), handles(graph, node.outputs), dys, wanted});
  SOYBEAN_ASSERT(found.size() == node.inputs.size());

  Tensors passed(dys.size());
  for (size_t i = 0; i < found.size(); ++i) {
    const int input = node.inputs[i];
    if (!found[i] || !wanted[i]) continue;
    SOYBEAN_ASSERT(found[i].shape() == graph.tensor(input).shape && is_floating(found[i].type()));
    // A gradient that passes through unchanged gets a node here, so that it too goes back the way that its tensor came.
    const size_t same = std::ranges::find(dys, found[i].id(), &Tensor::id) - dys.begin();
    if (const auto indices = same < dys.size() ? own_indices(graph, node.outputs[same]) : std::nullopt) {
      if (!passed[same]) passed[same] = apply_op<GradientJoin>({dys[same]}, *indices, false);
      found[i] = passed[same];
    }
    gradients[input] = gradients[input] ? sum_gradients(graph, input, gradients[input], found[i]) : found[i];
  }
}

}  // namespace

void backward(Tensor output, const Tensors& leaves, FunctionRef<void(Tensor, Tensor)> on_gradient, Tensor seed) {
  Graph& graph = output.graph();
  graph.begin_backward();
  const std::vector<bool> depends = depends_on(graph, leaves);
  const std::vector<Tensors> finished_at = by_first_reader(graph, leaves);
  Tensors gradients(graph.tensors().size());
  gradients[output.id()] = seed ? seed : graph.constant(output.shape(), 1);
  for (int id = graph.tensor(output.id()).producer; id >= 0; --id) {
    const auto has_gradient = [&](int y) { return depends[y] && gradients[y]; };
    if (graph.nodes()[id].parameter < 0 && std::ranges::any_of(graph.nodes()[id].outputs, has_gradient))
      differentiate(graph, id, depends, gradients);
    for (const Tensor& leaf : finished_at[id]) {
      if (gradients[leaf.id()]) on_gradient(leaf, gradients[leaf.id()]);
    }
  }
}

}  // namespace soybean
