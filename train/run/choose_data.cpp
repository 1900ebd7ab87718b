#include "train/run/choose_data.h"

#include "engine/core/log.h"
#include "engine/core/text.h"
#include "models/classifier.h"
#include "models/yaml/model_file.h"
#include "train/run/agreement.h"

namespace soybean {

DataRequest choose_data_request(const DataChoice& choice, const Devices& devices, const Model& model) {
  DataRequest request{model.input, model.preprocessing, model.imported && model.imported->channels_last};
  if (choice.val || choice.val_fraction) request.parts = DataRequest::Parts::Training;
  if (model.loss.kind != Loss::Kind::CrossEntropy) {
    request.answers = model.loss.is_regression() ? DataRequest::Answers::Numbers : DataRequest::Answers::Chances;
    request.output = output_shape(model);
  }
  if (model.is_language()) {
    request.tokens = {model.architecture->language->vocabulary, model.architecture->language->positions, model.input[0],
                      model.file.find("context") != nullptr && model.file.find("context")->origin == "--context"};
  } else if (model.loss.per_position) {
    request.answers = DataRequest::Answers::Numbers;
    request.output = label_shape(model);
  }
  if (!model.takes_samples() && !model.is_language()) {
    request.fields = fields_of(model);
    request.fields.resize(model.architecture->inputs.size());
  }
  request.skip_bad_images = choice.skip_bad_images;
  request.threads = choice.loader_threads > 0 ? choice.loader_threads : devices.cores();
  request.job = devices.shared_job();
  return request;
}

DataParts choose_data(const DataChoice& choice, const DataRequest& request) {
  if (choice.val == kSynthetic)
    throw InputError("--val synthetic: validation data must have an end; give a file or folder");
  DataParts parts;
  if (choice.data != kSynthetic) parts = open_data(choice.data, request);
  if (choice.data != kSynthetic && !parts.train && request.parts != DataRequest::Parts::Scored) {
    throw InputError("{} holds only test files; give it as --val, and training data as --data", choice.data);
  }
  if (choice.val_fraction) {
    if (!parts.train)
      throw InputError("--val-fraction needs real data to hold a part of; give a file or folder as --data");
    hold_out(parts, *choice.val_fraction);
  }
  if (choice.val) {
    DataRequest scored = request;
    scored.parts = DataRequest::Parts::Scored;
    scored.known_classes = parts.classes;
    DataParts val = open_data(*choice.val, scored);
    parts.is_test = val.held_out && val.is_test;
    parts.held_out =
        match_classes(std::move(val.held_out ? val.held_out : val.train), val.classes, parts.classes, choice.data);
    if (parts.classes.empty()) parts.held_out_classes = val.classes;
    parts.add_notes_of(val);
  }
  agree_on_data(*request.job, parts.train.get());
  agree_on_data(*request.job, parts.held_out.get());
  return parts;
}

void report_data(const DataParts& data) {
  for (const std::string& warning : data.warnings) log_warning(warning);
  if (!data.skipped.empty())
    log_warning(fmt::format("skipped {}: {}", plural(std::ssize(data.skipped), "bad image"), join_some(data.skipped)));
}

std::unique_ptr<Dataset> synthetic_data_for(const Model& model, uint64_t seed) {
  return with_random_fields(
      make_synthetic_data(model.takes_samples() ? model.input : Shape{1}, class_count(model), seed), fields_of(model),
      seed);
}

Model fitted_to_rows(const Model& model, const DataParts& data) {
  if (data.row_length == 0) return model;
  YamlNode file = model.file;
  override_yaml(file, "context", std::to_string(data.row_length), "the data");
  Model fitted = read_model(std::move(file));
  fitted.is_padded = data.is_padded;
  return fitted;
}

}  // namespace soybean
