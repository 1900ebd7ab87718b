#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/core/random.h"
#include "models/onnx/attributes.h"
#include "models/onnx/fold.h"
#include "models/onnx/shapes.h"
#include "models/onnx/spelled_out.h"
#include "ops/pool/adaptive_pool_body.h"

namespace soybean {
namespace {

/// Multiplications that take about as long as one element of any other result.
constexpr int64_t kProductsPerElement = 8;

OnnxTensor probe_gather_nd(const FoldArgs& args) {
  const OnnxTensor& x = args.input(0);
  const Shape indices = args.integers("", 1);
  Shape shape = args.input(1).shape;
  const int64_t depth = shape.empty() ? 0 : shape.back();
  if (depth < 1 || depth > std::ssize(x.shape) || x.is_integer) throw InputError("such indices");
  const int64_t length = volume({x.shape.begin() + depth, x.shape.end()});
  shape.pop_back();
  shape.insert(shape.end(), x.shape.begin() + depth, x.shape.end());
  args.require_room(shape);
  OnnxTensor result{shape};
  for (auto index = indices.begin(); index != indices.end();) {
    int64_t row = 0;
    for (int64_t dim = 0; dim < depth; ++dim) row = row * x.shape[dim] + plain_axis(*index++, x.shape[dim]);
    result.reals.insert(result.reals.end(), x.reals.begin() + row * length, x.reals.begin() + (row + 1) * length);
  }
  return result;
}

OnnxTensor probe_reduce_mean(const FoldArgs& args) {
  const Shape& shape = args.input(0).shape;
  std::set<int64_t> axes;
  for (const int64_t axis : args.integers("axes", 1)) axes.insert(plain_axis(axis, std::ssize(shape)));
  if (axes.empty() || args.input(0).is_integer || args.node.integer("keepdims", 1) != 0) throw InputError("such axes");
  OnnxTensor result;
  Shape order;
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    if (axes.contains(dim)) continue;
    order.push_back(dim);
    result.shape.push_back(shape[dim]);
  }
  order.insert(order.end(), axes.begin(), axes.end());
  const std::vector<float> runs = transposed(args.input(0), order).reals;
  const int64_t length = std::ssize(runs) / std::max<int64_t>(volume(result.shape), 1);
  if (length == 0) throw InputError("nothing to average");
  for (auto run = runs.begin(); run != runs.end(); run += length)
    result.reals.push_back(static_cast<float>(std::accumulate(run, run + length, 0.0) / static_cast<double>(length)));
  return result;
}

/// One of the two is a matrix.
OnnxTensor probe_mat_mul(const FoldArgs& args) {
  const OnnxTensor& a = args.input(0);
  const OnnxTensor& b = args.input(1);
  if (std::min(a.shape.size(), b.shape.size()) != 2 || a.shape.back() != b.shape.end()[-2])
    throw InputError("such shapes");
  const int64_t rows = a.shape.end()[-2];
  const int64_t inner = a.shape.back();
  const int64_t columns = b.shape.back();
  Shape shape = (a.shape.size() > 2 ? a : b).shape;
  shape.end()[-2] = rows;
  shape.back() = columns;
  args.require_room({volume(shape), divide_up(inner, kProductsPerElement)});
  OnnxTensor result{shape};
  for (int64_t i = 0, count = volume(shape); i < count; ++i) {
    const int64_t left = i / columns * inner % a.size();
    const int64_t right = i / columns / rows * inner * columns % b.size() + i % columns;
    double sum = 0;
    for (int64_t k = 0; k < inner; ++k) sum += a.at(left + k) * b.at(right + k * columns);
    result.reals.push_back(static_cast<float>(sum));
  }
  return result;
}

/// Those that are linear in the image, and have no shape of it among their inputs.
const std::map<std::string, FoldRule>& probe_rules() {
  static const std::map<std::string, FoldRule> rules = [] {
    std::map<std::string, FoldRule> all = {{"GatherND", {"batch_dims=0", probe_gather_nd}},
                                           {"ReduceMean", {"axes keepdims noop_with_empty_axes", probe_reduce_mean}},
                                           {"MatMul", {"", probe_mat_mul}}};
    for (const char* op : {"Transpose", "Gather", "Where", "Add", "Div"}) all[op] = fold_rules().at(op);
    return all;
  }();
  return rules;
}

bool is_adaptive_pool_of(const OnnxTensor& y, const OnnxTensor& x) {
  if (y.shape.size() != 4 || y.shape[0] != x.shape[0] || y.shape[1] != x.shape[1] || y.size() == 0) return false;
  const AdaptivePoolTaps taps{{{x.shape[2], y.shape[2], 0, x.shape[2]}, {x.shape[3], y.shape[3], 0, x.shape[3]}, 1}};
  for (int64_t i = 0; i < y.size(); ++i) {
    double mean = 0;
    taps(i, [&](int64_t at, float weight) { mean += weight * x.at(at); });
    if (!(std::abs(y.at(i) - mean) < 1e-5)) return false;
  }
  return true;
}

/// PyTorch starts by moving rows and columns to the front, and our own export with a product by a fixed matrix.
std::string input_of_pool(const Reading& r, const OnnxNode& first) {
  if (first.op != "MatMul" && (first.op != "Transpose" || first.integers("perm") != Shape{2, 3, 0, 1})) return "";
  std::string image;
  for (const std::string& input : first.inputs) {
    if (const Folded* constant = r.constants.find(input); constant != nullptr && constant->is_initializer) return "";
    const auto x = r.terms.find(input);
    if (x != r.terms.end() && x->second.varies && x->second.shape.size() == 4 && x->second.batch.dim <= 0 &&
        x->second.shape[0] == r.context.file_batch)
      image = input;
  }
  return image;
}

/// Roughly, in elements. Each node costs something, so that a long run of small ones ends too.
int64_t work_of(const FoldArgs& args, const OnnxTensor& result) {
  if (args.node.op == "MatMul") return 100 + result.size() * divide_up(args.input(0).shape.back(), kProductsPerElement);
  return 100 + (args.node.op == "ReduceMean" ? args.input(0) : result).size();
}

/// Runs `nodes` on random images of `shape` in place of `input`, until one gives their pool.
std::optional<SpelledPool> probe_pool(const Reading& r, std::span<const OnnxNode* const> nodes,
                                      const std::string& input, const Shape& shape, int64_t& room) {
  if (volume(shape) > room) return std::nullopt;
  room -= volume(shape);
  const auto probe = std::make_shared<OnnxTensor>(OnnxTensor{shape, false, std::vector<float>(volume(shape))});
  Random(0).fill_normal(probe->reals);

  SpelledPool pool{input, {}, {}, {}};
  std::map<std::string, OnnxConstant> probed = {{input, probe}};
  std::map<std::string, OnnxConstant> constants;
  for (const OnnxNode* node : nodes) {
    FoldArgs args{*node, {}, room};
    bool is_probed = false;
    for (const std::string& name : node->inputs) {
      const Folded* earlier = r.constants.find(name);
      is_probed = is_probed || probed.contains(name);
      args.inputs.push_back(probed.contains(name)                        ? probed[name]
                            : earlier != nullptr && !earlier->from_batch ? earlier->tensor
                                                                         : constants[name]);
    }
    const std::map<std::string, FoldRule>& rules = is_probed ? probe_rules() : fold_rules();
    const auto rule = rules.find(node->op);
    if (rule == rules.end() || !node->domain.empty() || !unsupported_attributes(*node, rule->second.attributes).empty())
      break;
    const auto result = std::make_shared<OnnxTensor>(rule->second.fold(args));
    room -= work_of(args, *result);
    if (room < 0) break;
    (is_probed ? probed : constants)[node->outputs.front()] = result;
    if (!is_probed) continue;
    pool.nodes.insert(node);
    if (!is_adaptive_pool_of(*result, *probe)) continue;
    pool.size = {result->shape[2], result->shape[3]};
    pool.output = node->outputs.front();
    return pool;
  }
  return std::nullopt;
}

}  // namespace

std::optional<SpelledPool> PoolFinder::find(const Reading& r, std::span<const OnnxNode* const> nodes) {
  if (room_ <= 0) return std::nullopt;
  // Several pools of one image share their first node.
  std::vector<const OnnxNode*> with_start;
  if (nodes.front()->has_input(0) && starts_.contains(nodes.front()->inputs.front())) {
    with_start.push_back(starts_.at(nodes.front()->inputs.front()));
    with_start.insert(with_start.end(), nodes.begin(), nodes.end());
    room_ -= std::ssize(nodes);
    nodes = with_start;
  }
  try {
    const std::string input = input_of_pool(r, *nodes.front());
    if (input.empty()) return std::nullopt;
    const Shape& image = r.terms.at(input).shape;
    // Nodes that pick or mix samples or channels could pass for a pool with one count of them, but not with both.
    std::optional<SpelledPool> pool = probe_pool(r, nodes, input, {2, 3, image[2], image[3]}, room_);
    if (!pool || probe_pool(r, nodes, input, {3, 2, image[2], image[3]}, room_) != pool) return std::nullopt;
    if (nodes.front()->op == "Transpose") starts_.emplace(nodes.front()->outputs.front(), nodes.front());
    return pool;
  } catch (const InputError&) {
    // The nodes are something else, and will be judged one by one.
    return std::nullopt;
  }
}

}  // namespace soybean
