#include "train/run/agreement.h"

#include <fmt/ranges.h>

#include "engine/core/random.h"
#include "engine/core/text.h"
#include "models/model_words.h"

namespace soybean {

void agree_on_model(Job& job, const Model& model) {
  job.require_same("the batch", std::to_string(model.recipe.batch));
  // An ONNX file or a folder may lie elsewhere on each machine.
  YamlNode file = model.file;
  for (const char* key : {"onnx", "hugging_face"}) {
    if (YamlNode* source = file.find(key)) source->text = fmt::to_string(fmt::join(model_in_words(model), ";"));
  }
  job.require_same("the model", fmt::format("{} ({})", model.name, short_hash(Random::hash(format_yaml(file)))));
}

void agree_on_data(Job& job, const Dataset* data) {
  if (job.size() == 1) return;
  job.require_same("the data", data == nullptr ? "none" : data_in_words(*data));
}

}  // namespace soybean
