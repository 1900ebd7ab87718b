#include <algorithm>
#include <cmath>
#include <numeric>

#include "apps/commands.h"
#include "apps/json_output.h"
#include "data/formats/image_list.h"
#include "engine/core/text.h"
#include "train/run/agreement.h"
#include "train/run/choose_data.h"
#include "train/run/evaluation.h"
#include "train/run/trained_model.h"

namespace soybean {
namespace {

constexpr size_t kGuesses = 5;

std::shared_ptr<ImageList> list_images(const std::vector<std::string>& paths) {
  auto images = std::make_shared<ImageList>();
  for (const std::string& path : paths) {
    const int64_t before = images->size();
    std::error_code ignored;
    std::filesystem::is_directory(path, ignored) ? images->add_folder(path, 0) : images->add(path, 0);
    if (images->size() == before) throw InputError("the folder {} has no images", path);
  }
  return images;
}

/// The likeliest classes, under a softmax or, for bce, each under its own sigmoid.
Json guesses(std::span<const float> given, const TrainedModel& trained) {
  std::vector<float> scores(given.begin(), given.end());
  const bool is_softmax = trained.model.loss.kind == Loss::Kind::CrossEntropy;
  // One output for two classes says whether it is the second.
  if (!is_softmax && scores.size() == 1 && trained.classes.size() == 2) scores = {-scores[0], scores[0]};
  std::vector<size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  const auto last = order.begin() + static_cast<int>(std::min(kGuesses, order.size()));
  std::partial_sort(order.begin(), last, order.end(),
                    [&](size_t a, size_t b) { return std::pair(-scores[a], a) < std::pair(-scores[b], b); });
  const double best = scores[order.front()];
  double sum = 0;
  for (const float score : scores) sum += std::exp(score - best);

  Json top = Json::array();
  for (auto index = order.begin(); index != last; ++index) {
    const double score = scores[*index];
    top.push_back({{"index", *index},
                   {"class", *index < trained.classes.size() ? trained.classes[*index] : std::to_string(*index)},
                   {"probability", is_softmax ? std::exp(score - best) / sum : 1 / (1 + std::exp(-score))}});
  }
  return top;
}

/// `path` is the sample's image, if it has one and `file` is not that.
void print_prediction(const std::string& file, const std::string& path, std::span<const float> scores,
                      const Shape& batch, const TrainedModel& trained, bool json) {
  const std::string& shown = path.empty() ? file : path;
  if (!std::all_of(scores.begin(), scores.end(), [](float score) { return std::isfinite(score); })) {
    throw RunError("the scores of {} are NaN or infinite. Check it and the weights for huge values.", shown);
  }
  Json line = {{"file", file}};
  if (!path.empty()) line["path"] = path;
  std::vector<std::string> words;
  if (trained.model.loss.is_regression()) {
    line["values"] = std::vector(scores.begin(), scores.end());
    for (const float value : scores) words.push_back(fmt::format("{:.6g}", value));
  } else if (trained.model.loss.per_position) {
    const std::vector<int64_t> labels = best_classes(scores, batch);
    line["labels"] = labels;
    for (const int64_t label : labels) words.push_back(std::to_string(label));
  } else {
    line["top"] = guesses(scores, trained);
    for (const Json& guess : line["top"])
      words.push_back(
          fmt::format("{} {:.1f}%", guess["class"].get<std::string>(), 100 * guess["probability"].get<double>()));
  }
  json ? print_json(line) : fmt::print("{}: {}\n", printable(shown), printable(fmt::to_string(fmt::join(words, ", "))));
}

}  // namespace

void run_predict(const Options& options) {
  if (options.images.empty() && (options.data.empty() || options.data == kSynthetic)) {
    throw InputError("give the images to predict for, as in 'soybean predict MODEL --weights FILE cat.jpg'");
  }
  const Devices devices(options, options.job);
  agree_on_flags(options);
  const TrainedModel trained(options, *options.job);
  if (trained.model.is_language())
    throw InputError(
        "predict is for classes and numbers. To generate text, load the run's folder with transformers' "
        "from_pretrained.");
  if (!trained.model.takes_samples() && !options.images.empty())
    throw InputError("the model takes arrays by name, and no images; give a file of those as --data");
  DataRequest request = trained.data_request(options, devices);
  request.answers = DataRequest::Answers::None;
  const std::shared_ptr<ImageList> images = list_images(options.images);
  DataParts parts;
  if (images->size() == 0) {
    parts = choose_data(options, request);
  } else {
    parts.skipped = images->check(request);
    parts.warnings = images->warnings();
    if (images->size() == 0) throw InputError("all the images are bad, such as {}", parts.skipped.front());
    parts.held_out = make_image_data(options.images.front(), images, request);
    agree_on_data(*options.job, parts.held_out.get());
  }
  const Dataset& data = parts.held_out ? *parts.held_out : *parts.train;

  Session session = trained.load(devices, options, data, Mode::Prediction);
  report_data(parts);
  score(session.runner(), Mode::Prediction, data, {request.threads},
        [&](int64_t first, const Runner::Finished& result) {
          const HostTensor& scores = result.results.at(kScoresResult);
          const size_t outputs = scores.values.size() / scores.shape[0];
          for (int64_t i = 0; i < scores.shape[0] && options.job->leads(); ++i) {
            const std::string path = data.path(first + i);
            print_prediction(images->size() > 0 ? path : fmt::format("{}#{}", options.data, first + i),
                             images->size() > 0 ? "" : path, std::span(scores.values).subspan(i * outputs, outputs),
                             scores.shape, trained, options.json);
          }
        });
}

}  // namespace soybean
