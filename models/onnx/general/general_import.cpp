#include "models/onnx/general/general_import.h"

#include <algorithm>

#include "engine/core/random.h"
#include "engine/core/text.h"
#include "models/classifier.h"
#include "models/network.h"
#include "models/onnx/attributes.h"
#include "models/onnx/general/reading.h"
#include "models/onnx/inspect.h"
#include "models/onnx/warnings.h"
#include "ops/ops.h"

namespace soybean {

namespace {

const GeneralRules& general_rules() {
  static const GeneralRules rules = [] {
    GeneralRules all = elementwise_rules();
    all.merge(movement_rules());
    all.merge(image_rules());
    all.merge(row_rules());
    return all;
  }();
  return rules;
}

/// The last node with a weight, and the bias that is added to it.
std::set<const OnnxNode*> head_nodes(const std::vector<const OnnxNode*>& nodes) {
  const auto last = std::find_if(nodes.rbegin(), nodes.rend(), [](const OnnxNode* node) {
    return node->op.starts_with("Conv") || node->op == "Gemm" || node->op == "MatMul";
  });
  if (last == nodes.rend()) return {};
  const auto bias = std::find_if(last.base(), nodes.end(), [&](const OnnxNode* node) {
    return node->op == "Add" && std::ranges::count(node->inputs, (*last)->outputs.front()) > 0;
  });
  return {*last, bias != nodes.end() && (*last)->op == "MatMul" ? *bias : *last};
}

/// Adds a file's nodes to any number of graphs.
class GeneralFile {
 public:
  /// `images` is how the file sees our samples, if it takes those.
  GeneralFile(OnnxFile file, std::string source, std::optional<OnnxInput> images)
      : file_(std::move(file)),
        source_(std::move(source)),
        images_(std::move(images)),
        nodes_(live_nodes(file_)),
        constants_(file_),
        output_(file_.outputs.front().name) {
    // A free batch needs more than one sample, so that it can be followed.
    const int64_t fixed = file_.inputs.front().shape.front();
    batch_ = fixed > 0 ? fixed : 2;
    // A last softmax gives way to the loss.
    while (!nodes_.empty() && !nodes_.back()->inputs.empty() &&
           (nodes_.back()->op == "Identity" || is_over_classes(*nodes_.back()))) {
      if (nodes_.back()->op != "Identity") last_softmax = nodes_.back()->op;
      output_ = nodes_.back()->inputs.front();
      nodes_.pop_back();
      if (!last_softmax.empty()) break;
    }
  }

  std::string last_softmax;

  std::string words() const {
    Random hash(0);
    for (const OnnxNode* node : nodes_) hash = hash.fork(node->op + " " + join(node->inputs, " "));
    return fmt::format("{} ({})", plural(std::ssize(nodes_), "ONNX node"), short_hash(hash.bits(0)));
  }

  Tensor build(const Tensors& inputs, Builder& builder, std::optional<int64_t> classes) {
    const std::set<const OnnxNode*> head = head_nodes(nodes_);
    if (classes && head.empty()) throw InputError("--classes: the model has no layer with an 'out' to change");
    Reading reading(
        builder, constants_,
        {file_.opset, batch_, inputs.front().shape()[0], head, classes, file_.inputs.front().shape.front() < 1});
    builder.find_patterns();
    builder.layer("input");
    for (size_t i = 0; i < inputs.size(); ++i) reading.terms[file_.inputs[i].name] = input_term(inputs[i]);
    std::set<std::string> unknown;
    std::map<std::string, std::vector<std::string>> faults;
    for (const OnnxNode* node : nodes_) {
      try {
        if (!visit(reading, *node, unknown)) unknown.insert(node->outputs.begin(), node->outputs.end());
      } catch (const InputError& error) {
        const std::string op = node->domain.empty() ? node->op : node->domain + "." + node->op;
        faults[std::string_view(error.what()).empty() ? op : op + " with " + error.what()].push_back(
            node->name.empty() ? node->outputs.front() : node->name);
        unknown.insert(node->outputs.begin(), node->outputs.end());
      }
    }
    if (faults.empty()) return scores_of(reading);
    std::vector<std::string> lines;
    lines.reserve(faults.size());
    for (const auto& [fault, nodes] : faults)
      lines.push_back(fmt::format("{} ({} '{}')", fault, nodes.size() == 1 ? "node" : "nodes", join(nodes, "', '")));
    throw InputError(
        "{} has what is not supported: {}. Change those layers and export it again; docs/onnx.md lists the operators.",
        source_, join(lines, "; "));
  }

 private:
  bool is_over_classes(const OnnxNode& node) const {
    if (node.op != "Softmax" && node.op != "LogSoftmax") return false;
    const size_t rank = file_.outputs.front().shape.size();
    const int64_t axis = node.integer("axis", file_.opset < 13 ? 1 : -1);
    return rank < 2 ||
           (axis < 0 ? axis + static_cast<int64_t>(rank) : axis) == static_cast<int64_t>(1 + Loss::class_dim(rank - 1));
  }

  Term input_term(Tensor x) const {
    Shape shape = x.shape();
    if (images_) {
      // Samples can be fed only in their own order.
      x = images_->channels_last ? ops::permute(x, {0, 2, 3, 1}) : ops::own_copy(x);
      shape = images_->view.full_shape();
    }
    shape[0] = batch_;
    return {shape, x, nullptr, true, {batch_ > 1 ? 0 : -1}, !is_floating(x.type())};
  }

  /// Returns false for a node after one that failed, of which only the operator and the attributes can be checked.
  bool visit(Reading& reading, const OnnxNode& node, const std::set<std::string>& unknown) {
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
    const auto rule = general_rules().find(node.op);
    const bool has_rule = rule != general_rules().end();
    const bool folds = fold_rules().contains(node.op) &&
                       (constant ? constants_.should_fold(node) : node.op == "Shape" || (!known && !has_rule));
    if (!node.domain.empty() || (!folds && !has_rule)) throw InputError("");
    const std::vector<std::string> attributes =
        unsupported_attributes(node, folds ? fold_rules().at(node.op).attributes : rule->second.attributes);
    if (!attributes.empty()) throw InputError("{}", join(attributes, " and "));
    if (constants_.find(node.outputs.front()) != nullptr || reading.terms.contains(node.outputs.front()))
      throw InputError("an output whose name is taken");
    if (!known) return false;
    reading.begin(node);
    if (folds) {
      constant ? constants_.fold(node)
               : constants_.fold_shape(node, reading.input(0).shape, reading.input(0).batch.dim);
      folded_.insert(&node);
      return true;
    }
    const std::vector<Term> outputs = rule->second.read(reading);
    for (size_t i = 0; i < outputs.size(); ++i) reading.terms[node.outputs[i]] = outputs[i];
    return true;
  }

  Tensor scores_of(Reading& reading) const {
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

  OnnxFile file_;
  std::string source_;
  std::optional<OnnxInput> images_;
  std::vector<const OnnxNode*> nodes_;
  FileConstants constants_;
  std::set<const OnnxNode*> folded_;
  std::string output_;
  int64_t batch_ = 1;
};

/// `given` has the sizes that they leave free.
std::vector<Architecture::Input> named_inputs(const OnnxFile& file, const std::string& source, const Shape& given) {
  std::vector<Architecture::Input> inputs;
  for (const OnnxValue& input : file.inputs) {
    if (input.shape.empty() || input.shape[0] != file.inputs.front().shape[0])
      throw InputError("{}: its input '{}' has shape {}, but every input must start with the batch", source, input.name,
                       to_string(input.shape));
    Shape sample(input.shape.begin() + 1, input.shape.end());
    for (size_t dim = 0; dim < sample.size(); ++dim) {
      if (sample[dim] < 0 && dim >= given.size())
        throw InputError(
            "{}: its input '{}' has shape {}, and needs a fixed size. Give one as in --set 'input=[128]', or as "
            "'input' in a model file.",
            source, input.name, to_string(input.shape));
      if (sample[dim] < 0) sample[dim] = given[dim];
    }
    // The loss has inputs of these names.
    if (input.name == kLabelsInput || input.name == kTargetsInput || input.name == kSamplesInput || input.name == "y")
      throw InputError(
          "{}: its input '{}' has a name that the data uses for something else; export it with other input_names",
          source, input.name);
    inputs.push_back({input.name, sample, input.is_real ? ElementType::Float32 : ElementType::Int32});
  }
  return inputs;
}

}  // namespace

ImportedModel import_general(const OnnxFile& file, const std::string& source, const Shape& input) {
  const OnnxValue& first = file.inputs.front();
  const bool takes_samples =
      file.inputs.size() == 1 && first.is_real && first.shape.size() >= 2 && first.shape.size() <= 4;
  const std::optional<OnnxInput> images = takes_samples ? std::optional(find_input(file, source, input)) : std::nullopt;
  const std::vector<Architecture::Input> inputs =
      images ? std::vector<Architecture::Input>() : named_inputs(file, source, input);
  ImportedModel model =
      images ? ImportedModel{images->shape, images->view.shape, images->channels_last} : ImportedModel{input, input};
  const auto general = std::make_shared<GeneralFile>(file, source, images);
  model.last_softmax = general->last_softmax;
  model.general = [=](std::optional<int64_t> classes) {
    return Architecture{[=](const Tensors& given, Builder& builder) { return general->build(given, builder, classes); },
                        {general->words()},
                        inputs};
  };
  Model trial;
  trial.input = model.input;
  trial.architecture = model.general({});
  Builder::State state{{Mode::Prediction}};
  Builder builder(state);
  add_architecture(builder, trial);
  std::set<std::string> saved;
  for (const Parameter& parameter : state.network.parameters) saved.insert(parameter.name);
  model.warnings = find_warnings(file, model, saved);
  if (file.outputs.size() > 1)
    model.warnings.push_back(fmt::format("only the first of the model's {} outputs, '{}', is trained",
                                         file.outputs.size(), printable(file.outputs.front().name)));
  return model;
}

}  // namespace soybean
