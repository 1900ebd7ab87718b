#include "models/onnx/import.h"

#include <algorithm>
#include <fstream>

#include "data/safetensors.h"
#include "engine/core/text.h"
#include "models/onnx/fold.h"
#include "models/onnx/general/general_import.h"
#include "models/onnx/inspect.h"
#include "models/onnx/operators.h"
#include "models/onnx/shapes.h"
#include "models/onnx/spelled_out.h"
#include "models/onnx/warnings.h"

namespace soybean {
namespace {

const OperatorRules& operator_rules() {
  static const OperatorRules rules = [] {
    OperatorRules all = layer_operators();
    all.merge(arithmetic_operators());
    all.merge(reduce_operators());
    all.merge(shape_operators());
    all.merge(gathered_lrn_operator());
    return all;
  }();
  return rules;
}

/// False only where it is certain that the batch size went into none of the values.
bool shows_batch(const OnnxTensor& tensor) {
  return !tensor.is_integer ||
         std::ranges::any_of(tensor.integers, [](int64_t value) { return value != 0 && value % kSomeBatch == 0; });
}

/// It throws InputError at the first node that layers cannot hold.
class Importer {
 public:
  Importer(const OnnxFile& file, const std::string& source, const OnnxInput& input)
      : source_(source), translation_(source, file, {input.shape, input.view.shape, input.channels_last}) {
    translation_.activations[file.inputs.front().name] = input.view;
    for (const auto& [name, tensor] : file.initializers) room_ += tensor ? 3 * tensor->size() : 0;
  }

  ImportedModel run() {
    const OnnxFile& file = translation_.file();
    const std::vector<const OnnxNode*> nodes = live_nodes(file);
    for (size_t i = 0; i < nodes.size(); ++i) {
      if (!pooled_.contains(nodes[i]) && !take_pool(std::span(nodes).subspan(i))) visit(*nodes[i]);
    }
    const auto output = translation_.activations.find(file.outputs.front().name);
    if (output == translation_.activations.end() || !output->second.expanded.empty() ||
        std::ranges::max(output->second.shape) != volume(output->second.shape)) {
      throw InputError("{}: its output '{}' must be one score for each class of each sample", source_,
                       file.outputs.front().name);
    }
    const OnnxNode end{"", {}, {}, {}, "scores"};
    translation_.begin(end);
    OnnxActivation scores = translation_.as_vector(output->second);
    scores.is_final = false;
    // A model's output is its last layer's.
    if (scores.layer < 0 || scores.layer + 1 != std::ssize(translation_.model().layers))
      translation_.add(plain_layer("flatten", flatten), {scores});
    return std::move(translation_.model());
  }

 private:
  bool take_pool(std::span<const OnnxNode* const> nodes) {
    Translation& t = translation_;
    const std::optional<SpelledPool> pool = pools_.find(t, nodes);
    if (!pool) return false;
    t.begin(*nodes.front());
    t.activations.emplace(pool->output, t.add(adaptive_pool_layer({pool->size[0], pool->size[1]}),
                                              {t.as_image(t.activations.at(pool->input))}));
    pooled_.insert(pool->nodes.begin(), pool->nodes.end());
    return true;
  }

  void visit(const OnnxNode& node) {
    Translation& t = translation_;
    t.begin(node);
    const bool constant = std::ranges::all_of(
        node.inputs, [&](const std::string& input) { return input.empty() || t.constants.contains(input); });
    const auto fold = fold_rules().find(node.op);
    const auto rule = operator_rules().find(node.op);
    const bool folds = fold != fold_rules().end() && (constant || node.op == "Shape");
    if (!node.domain.empty() || (!folds && rule == operator_rules().end())) throw InputError("");
    const std::vector<std::string> attributes =
        unsupported_attributes(node, folds ? fold->second.attributes : rule->second.attributes);
    if (!attributes.empty()) throw InputError("{}", join(attributes, " and "));

    const std::string& output = node.outputs.front();
    if (t.constants.contains(output) || t.activations.contains(output))
      throw InputError("an output whose name is taken");
    if (!folds) {
      t.activations.emplace(output, rule->second.translate(t));
    } else if (constant) {
      t.constants.emplace(output, fold_node(node, fold->second));
    } else {
      const auto shape = std::make_shared<OnnxTensor>(shape_as_tensor(node, t.activation(0).full_shape()));
      t.constants.emplace(output, NamedConstant{shape, "", false, shows_batch(*shape)});
    }
  }

  NamedConstant fold_node(const OnnxNode& node, const FoldRule& rule) {
    FoldArgs args{node, {}, room_};
    NamedConstant result;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      args.inputs.push_back(node.has_input(i) ? translation_.constant(i, true).tensor : nullptr);
      result.has_batch = result.has_batch || (node.has_input(i) && translation_.constant(i, true).has_batch);
    }
    result.tensor = std::make_shared<OnnxTensor>(rule.fold(args));
    if (node.op != "Constant") room_ -= result.tensor->size();
    if (room_ < 0) throw InputError("more constants to work out than the limit allows");
    // An exporter that stores equal tensors once gives each of the others back its name with an Identity.
    const bool same_values = node.op == "Transpose" || node.op == "Reshape" || node.op == "Squeeze" ||
                             node.op == "Unsqueeze" || node.op == "Cast";
    result.name = same_values ? translation_.constant(0, true).name : node.outputs.front();
    result.is_initializer = (same_values || node.op == "Identity") && translation_.constant(0, true).is_initializer;
    if (node.op == "Gather" || node.op == "Slice") result.has_batch = result.has_batch && shows_batch(*result.tensor);
    return result;
  }

  const std::string& source_;
  Translation translation_;
  int64_t room_ = kFoldedElements;

  PoolFinder pools_;
  /// Nodes that an adaptive pool has taken the place of.
  std::set<const OnnxNode*> pooled_;
};

/// Nothing for a file that needs general ops, or that cannot be read at all; the other reader tells which.
std::optional<ImportedModel> import_layers(const OnnxFile& file, const std::string& source, const Shape& input) {
  if (file.inputs.size() != 1 || file.outputs.size() != 1) return std::nullopt;
  try {
    const OnnxFile gathered = gather_lrn_nodes(file);
    ImportedModel model = Importer(gathered, source, find_input(file, source, input)).run();
    std::set<std::string> saved;
    for (const Layer& layer : model.layers) {
      for (const auto& [role, name] : layer.names) {
        if (!layer.constants.contains(role)) saved.insert(name);
      }
    }
    model.warnings = find_warnings(file, model, saved);
    return model;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace

bool looks_like_onnx(const std::filesystem::path& path) {
  // Every writer puts the IR version first. Its tag is a backspace, which no text starts with.
  std::error_code ignored;
  return lower_case(path.extension().string()) == ".onnx" ||
         (is_regular_file(path, ignored) && std::ifstream(path, std::ios::binary).get() == 8);
}

ImportedModel import_onnx(const OnnxFile& file, const std::string& source, const Shape& input) {
  if (file.opset < kFirstOpset) {
    throw InputError("{} has opset {}, and the oldest that can be read is {}. Export it again with a later opset.",
                     source, file.opset, kFirstOpset);
  }
  if (file.inputs.empty() || file.outputs.empty())
    throw InputError("{} has {} and {}, and a model needs one of each", source,
                     plural(std::ssize(file.inputs), "input"), plural(std::ssize(file.outputs), "output"));
  std::optional<ImportedModel> layers = import_layers(file, source, input);
  ImportedModel model = layers ? std::move(*layers) : import_general(file, source, input);
  model.data_files.assign(file.data_files.begin(), file.data_files.end());
  if (file.metadata.contains(kOnnxDataKey)) model.data = file.metadata.at(kOnnxDataKey);
  if (file.metadata.contains(kOnnxLossKey)) model.loss = file.metadata.at(kOnnxLossKey);
  if (file.metadata.contains("classes"))
    model.classes = parse_names(file.metadata.at("classes")).value_or(std::vector<std::string>());
  return model;
}

}  // namespace soybean
