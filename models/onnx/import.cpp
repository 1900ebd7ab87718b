#include "models/onnx/import.h"

#include <fstream>

#include "data/safetensors.h"
#include "engine/core/text.h"
#include "models/classifier.h"
#include "models/onnx/file_graph.h"
#include "models/onnx/warnings.h"

namespace soybean {
namespace {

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

/// The parameters of a graph that predicts.
std::vector<Parameter> parameters_of(const ImportedModel& imported) {
  Model model;
  model.input = imported.input;
  model.architecture = imported.architecture({});
  Builder::State state{{Mode::Prediction}};
  Builder builder(state);
  add_architecture(builder, model);
  return std::move(state.network.parameters);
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
  const OnnxValue& first = file.inputs.front();
  const bool takes_samples =
      file.inputs.size() == 1 && first.is_real && first.shape.size() >= 2 && first.shape.size() <= 4;
  const std::optional<OnnxInput> images = takes_samples ? std::optional(find_input(file, source, input)) : std::nullopt;
  const std::vector<Architecture::Input> inputs =
      images ? std::vector<Architecture::Input>() : named_inputs(file, source, input);
  ImportedModel model =
      images ? ImportedModel{images->shape, images->own_shape, images->channels_last} : ImportedModel{input, input};
  const auto graph = std::make_shared<FileGraph>(file, source, images);
  model.architecture = [=](std::optional<int64_t> classes) {
    return Architecture{[=](const Tensors& given, Builder& builder) { return graph->build(given, builder, classes); },
                        {graph->words()},
                        inputs};
  };
  // The first graph is the survey.
  parameters_of(model);
  model.warnings = find_warnings(file, parameters_of(model), graph->is_plain());
  model.last_softmax = graph->last_softmax();
  model.data_files.assign(file.data_files.begin(), file.data_files.end());
  if (file.metadata.contains(kOnnxDataKey)) model.data = file.metadata.at(kOnnxDataKey);
  if (file.metadata.contains(kOnnxLossKey)) model.loss = file.metadata.at(kOnnxLossKey);
  if (file.metadata.contains("classes"))
    model.classes = parse_names(file.metadata.at("classes")).value_or(std::vector<std::string>());
  return model;
}

}  // namespace soybean
