#include <algorithm>
#include <cmath>
#include <numeric>

#include "apps/commands.h"
#include "apps/json_output.h"
#include "data/formats/image_list.h"
#include "engine/core/text.h"
#include "train/classifier/agreement.h"
#include "train/classifier/choose_data.h"
#include "train/classifier/trained_model.h"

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

void print_guesses(const std::string& file, std::span<const float> scores, const std::vector<std::string>& classes,
                   bool json) {
  if (!std::all_of(scores.begin(), scores.end(), [](float score) { return std::isfinite(score); })) {
    throw RunError("the scores of {} are NaN or infinite. Check it and the weights for huge values.", file);
  }
  std::vector<size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  const auto last = order.begin() + static_cast<int>(std::min(kGuesses, order.size()));
  std::partial_sort(order.begin(), last, order.end(),
                    [&](size_t a, size_t b) { return std::pair(-scores[a], a) < std::pair(-scores[b], b); });
  const double best = scores[order.front()];
  double sum = 0;
  for (const float score : scores) sum += std::exp(score - best);

  Json line = {{"file", file}, {"top", Json::array()}};
  std::vector<std::string> words;
  for (auto index = order.begin(); index != last; ++index) {
    const std::string name = *index < classes.size() ? classes[*index] : std::to_string(*index);
    const double probability = std::exp(scores[*index] - best) / sum;
    line["top"].push_back({{"index", *index}, {"class", name}, {"probability", probability}});
    words.push_back(fmt::format("{} {:.1f}%", name, 100 * probability));
  }
  json ? print_json(line) : fmt::print("{}: {}\n", printable(file), printable(join(words, ", ")));
}

}  // namespace

void run_predict(const Options& options) {
  if (options.images.empty() && (options.data.empty() || options.data == kSynthetic)) {
    throw InputError("give the images to predict for, as in 'soybean predict MODEL --weights FILE cat.jpg'");
  }
  const Devices devices(options, options.job);
  agree_on_flags(options);
  const TrainedModel trained(options, *options.job);
  DataRequest request = choose_data_request(options, devices, trained.model);
  request.held_out_only = true;
  const std::shared_ptr<ImageList> images = list_images(options.images);
  DataParts parts;
  if (images->size() == 0) {
    parts = choose_data(options, request);
  } else {
    parts.skipped = images->check(request);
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
          for (int64_t i = 0; i < scores.shape[0] && options.job->leads(); ++i) {
            print_guesses(images->size() > 0 ? images->path(first + i) : fmt::format("{}#{}", options.data, first + i),
                          std::span(scores.values).subspan(i * scores.shape[1], scores.shape[1]), trained.classes,
                          options.json);
          }
        });
}

}  // namespace soybean
