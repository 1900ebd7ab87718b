#include "models/onnx/file_graph.h"

#include <algorithm>

#include <fmt/ranges.h>

#include "engine/core/random.h"
#include "engine/core/text.h"
#include "models/loss.h"
#include "models/onnx/attributes.h"
#include "ops/ops.h"

namespace soybean {
namespace {

const OnnxRules& reading_rules() {
  static const OnnxRules rules = [] {
    OnnxRules all = elementwise_rules();
    all.merge(movement_rules());
    all.merge(image_rules());
    all.merge(row_rules());
    all.merge(gathered_lrn_rule());
    return all;
  }();
  return rules;
}

bool is_softmax_of_classes(const OnnxFile& file, const OnnxNode& node) {
  if (node.op != "Softmax" && node.op != "LogSoftmax") return false;
  const size_t rank = file.outputs.front().shape.size();
  const int64_t axis = node.integer("axis", file.opset < 13 ? 1 : -1);
  return rank < 2 ||
         (axis < 0 ? axis + static_cast<int64_t>(rank) : axis) == static_cast<int64_t>(1 + Loss::class_dim(rank - 1));
}

/// `faults` has the names of the nodes that each was found in.
InputError unsupported(const std::string& source, const std::map<std::string, std::vector<std::string>>& faults) {
  std::vector<std::string> lines;
  lines.reserve(faults.size());
  for (const auto& [fault, nodes] : faults)
    lines.push_back(fmt::format("{} ({} '{}')", fault, nodes.size() == 1 ? "node" : "nodes", fmt::join(nodes, "', '")));
  return InputError(
      "{} has what is not supported: {}. Change those layers and export it again; docs/onnx.md lists the operators.",
      source, fmt::join(lines, "; "));
}

}  // namespace

FileGraph::FileGraph(OnnxFile file, std::string source, std::optional<OnnxInput> images)
    : file_(gather_lrn_nodes(std::move(file))),
      source_(std::move(source)),
      images_(std::move(images)),
      nodes_(live_nodes(file_)),
      output_(file_.outputs.front().name),
      batch_(file_.inputs.front().shape.front() > 0 ? file_.inputs.front().shape.front() : 2),
      has_plain_operators_(images_ && has_plain_operators(file_, nodes_)),
      survey_(final_softmax(file_, nodes_)),
      constants_(file_) {}

void FileGraph::settle(bool is_plain) {
  survey_.reset();
  is_plain_ = is_plain;
  if (!is_plain) return leave_out_last_softmax();
  softmax_ = final_softmax(file_, nodes_);
  constants_ = FileConstants(file_, true);
  folded_.clear();
}

void FileGraph::leave_out_last_softmax() {
  while (softmax_ == nullptr && !nodes_.empty() && !nodes_.back()->inputs.empty() &&
         (nodes_.back()->op == "Identity" || is_softmax_of_classes(file_, *nodes_.back()))) {
    if (nodes_.back()->op != "Identity") softmax_ = nodes_.back();
    output_ = nodes_.back()->inputs.front();
    nodes_.pop_back();
  }
}

std::string FileGraph::words() const {
  Random hash(0);
  for (const OnnxNode* node : nodes_) {
    hash = hash.fork(fmt::format("{} {}", node->op, fmt::join(node->inputs, " ")));
    if (is_plain_) hash = hash.fork(fmt::to_string(fmt::join(unsupported_attributes(*node, ""), " ")));
  }
  return fmt::format("{} ({})", plural(std::ssize(nodes_), "ONNX node"), short_hash(hash.bits(0)));
}

/// The last node with a weight and the bias that is added to it; in a plain file, all later nodes too.
std::set<const OnnxNode*> FileGraph::head_nodes() const {
  const auto last = std::find_if(nodes_.rbegin(), nodes_.rend(), [&](const OnnxNode* node) {
    return is_operator_in(node->op, "Conv ConvTranspose Gemm MatMul") && !pooled_.contains(node);
  });
  if (last == nodes_.rend()) return {};
  if (is_plain_) return {nodes_.rbegin(), last + 1};
  const auto bias = std::find_if(last.base(), nodes_.end(), [&](const OnnxNode* node) {
    return node->op == "Add" && std::ranges::count(node->inputs, (*last)->outputs.front()) > 0;
  });
  return {*last, bias != nodes_.end() && (*last)->op == "MatMul" ? *bias : *last};
}

Tensor FileGraph::build(const Tensors& inputs, Builder& builder, std::optional<int64_t> classes) {
  const std::set<const OnnxNode*> head = head_nodes();
  if (classes && head.empty()) throw InputError("--classes: the model has no layer with an 'out' to change");
  Reading reading(builder, constants_,
                  {file_.opset, batch_, inputs.front().shape()[0], head, classes,
                   file_.inputs.front().shape.front() < 1, has_plain_operators_, is_plain_});
  builder.find_patterns();
  builder.layer("input");
  for (size_t i = 0; i < inputs.size(); ++i) reading.terms[file_.inputs[i].name] = input_term(inputs[i]);
  std::set<std::string> unknown;
  std::map<std::string, std::vector<std::string>> faults;
  for (size_t i = 0; i < nodes_.size(); ++i) {
    const OnnxNode& node = *nodes_[i];
    try {
      if (read_as_pool(reading, std::span(nodes_).subspan(i)) || visit(reading, node, unknown)) continue;
    } catch (const InputError& error) {
      const std::string op = node.domain.empty() ? node.op : node.domain + "." + node.op;
      faults[std::string_view(error.what()).empty() ? op : op + " with " + error.what()].push_back(
          node.name.empty() ? node.outputs.front() : node.name);
    }
    unknown.insert(node.outputs.begin(), node.outputs.end());
  }
  if (!faults.empty()) throw unsupported(source_, faults);
  const Tensor scores = scores_of(reading);
  if (survey_) settle(has_plain_operators_ && survey_->is_plain(reading.terms.at(output_)));
  return scores;
}

Term FileGraph::input_term(Tensor x) const {
  Shape shape = x.shape();
  if (images_) {
    // The samples are thus fed channels-last, as they are loaded, whatever order their first reader wants.
    if (is_plain_ || !images_->channels_last) x = ops::own_copy(x);
    if (images_->channels_last) x = ops::permute(x, {0, 2, 3, 1});
    shape = images_->own_shape;
    shape.insert(shape.begin(), 0);
  }
  shape[0] = batch_;
  return {shape, x, nullptr, true, {batch_ > 1 ? 0 : -1}, !is_floating(x.type())};
}

bool FileGraph::read_as_pool(Reading& reading, std::span<const OnnxNode* const> nodes) {
  if (survey_ && !pooled_.contains(nodes.front())) {
    if (const std::optional<SpelledPool> found = pool_finder_.find(reading, nodes)) {
      pools_.emplace(nodes.front(), *found);
      pooled_.insert(found->nodes.begin(), found->nodes.end());
    }
  }
  if (const auto found = pools_.find(nodes.front()); found != pools_.end()) {
    const SpelledPool& pool = found->second;
    reading.begin(*nodes.front());
    const Alignment aligned = reading.align({reading.terms.at(pool.input)}, {-1, -2, -3});
    reading.terms[pool.output] =
        reading.leave(aligned, adaptive_avg_pool(reading.enter(aligned, 0), {pool.size[0], pool.size[1]}));
  }
  return pooled_.contains(nodes.front());
}

bool FileGraph::visit(Reading& reading, const OnnxNode& node, const std::set<std::string>& unknown) {
  if (folded_.contains(&node)) return true;
  bool known = true;
  bool constant = true;
  for (const std::string& input : node.inputs) {
    if (input.empty() || constants_.find(input) != nullptr) continue;
    constant = false;
    known = known && !unknown.contains(input);
    if (!unknown.contains(input) && !reading.terms.contains(input) && !reading.draws.contains(input))
      throw InputError("the input '{}', which is no earlier node's first output", input);
  }
  const auto rule = reading_rules().find(node.op);
  const bool has_rule = rule != reading_rules().end();
  const bool folds = fold_rules().contains(node.op) &&
                     (constant ? constants_.should_fold(node) : node.op == "Shape" || (!known && !has_rule));
  if (!node.domain.empty() || (!folds && !has_rule)) throw InputError("");
  const std::vector<std::string> attributes =
      unsupported_attributes(node, folds ? fold_rules().at(node.op).attributes : rule->second.attributes);
  if (!attributes.empty()) throw InputError("{}", fmt::join(attributes, " and "));
  if (constants_.find(node.outputs.front()) != nullptr || reading.terms.contains(node.outputs.front()))
    throw InputError("an output whose name is taken");
  if (!known) return false;
  reading.begin(node);
  if (folds) {
    constant ? constants_.fold(node) : constants_.fold_shape(node, reading.input(0).shape, reading.input(0).batch.dim);
    folded_.insert(&node);
    return true;
  }
  std::vector<Term> outputs = &node == softmax_ ? std::vector{reading.input(0)} : rule->second.read(reading);
  if (survey_ && !outputs.empty()) survey_->see(reading, outputs.front());
  for (Term& output : outputs) output.layer = reading.layer();
  if (reading.is_tied()) outputs.front().follows_tie = true;
  for (size_t i = 0; i < outputs.size(); ++i) reading.terms[node.outputs[i]] = outputs[i];
  return true;
}

Tensor FileGraph::scores_of(Reading& reading) const {
  const auto found = reading.terms.find(output_);
  if (found == reading.terms.end() || !found->second.varies || found->second.shape.empty() ||
      found->second.shape[0] != batch_ || found->second.batch.dim > 0)
    throw InputError("{}: its output '{}' must be scores for each sample, with the batch first", source_,
                     file_.outputs.front().name);
  Shape shape = found->second.shape;
  const int64_t each = volume(shape) / batch_;
  if (shape.size() == 1 || *std::max_element(shape.begin() + 1, shape.end()) == each) shape = {0, each};
  shape[0] = reading.context.samples;
  const Tensor scores = reading.shaped(found->second, shape);
  return scores.graph().tensor(scores.id()).kind == TensorKind::Value ? scores : ops::own_copy(scores);
}

}  // namespace soybean
