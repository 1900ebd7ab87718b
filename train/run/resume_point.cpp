#include "train/run/resume_point.h"

#include <nlohmann/json.hpp>

#include "engine/core/fields.h"
#include "engine/core/text.h"
#include "models/settings_words.h"
#include "models/yaml/data_keys.h"
#include "models/yaml/training_keys.h"

namespace soybean {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ResumePoint, step, seed, shuffle, evaluated, has_weights, has_checkpoint, classes,
                                   val_loss, val_accuracy, notes)

ResumePoint find_resume_point(const RunChoice& choice, const RunFolder& folder, Job& job) {
  ResumePoint point{.step = folder.logged().step,
                    .seed = choice.seed,
                    .shuffle = !choice.no_shuffle,
                    .has_weights = folder.logged().step > 0};
  if (const std::optional<Checkpoint>& checkpoint = folder.checkpoint()) {
    point = {.step = checkpoint->step(),
             .seed = choice.seed_given ? choice.seed : checkpoint->run().seed,
             .shuffle = point.shuffle && checkpoint->run().shuffle,
             .evaluated = folder.logged().evaluation.has_value(),
             .has_weights = std::filesystem::exists(folder.weights_path()),
             .has_checkpoint = true,
             .classes = checkpoint->run().classes,
             .notes = checkpoint->run().notes};
    if (const std::optional<Evaluation>& scores = folder.logged().evaluation) {
      point.val_loss = scores->loss;
      point.val_accuracy = scores->accuracy.value_or(0);
    }
  } else if (point.has_weights) {
    for (const std::string& name : SafetensorsFile(folder.weights_path()).names("classes"))
      point.classes.push_back(composed(name));
  }
  return nlohmann::json::parse(
      job.all_gather(nlohmann::json(point).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace),
                     "finding the checkpoint")
          .front());
}

std::vector<std::string> changed_settings(const RunFolder& folder, const Model& model, const Metadata& flags) {
  std::vector<std::string> lines;
  const auto compare = [&](const SettingWords& before, const SettingWords& now) {
    for (const auto& [key, value] : now) {
      if (before.contains(key) && before.at(key) != value)
        lines.push_back(fmt::format("{} was {}, and is now {}", key, before.at(key), value));
    }
  };
  if (const std::optional<Checkpoint>& checkpoint = folder.checkpoint()) compare(checkpoint->run().notes, flags);
  try {
    const std::optional<YamlNode> config = folder.earlier_config();
    if (!config) return lines;
    Model before = model;
    const Fields top(&*config, "the model");
    read_training(top.find("train"), before);
    before.preprocessing = read_preprocessing(top.find("data"), model.input);
    compare(training_in_words(before), training_in_words(model));
  } catch (const InputError& error) {
    lines.push_back(fmt::format("its earlier settings cannot be compared: {}", error.what()));
  }
  return lines;
}

}  // namespace soybean
