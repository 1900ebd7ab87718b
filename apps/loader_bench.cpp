#include "apps/commands.h"
#include "apps/json_output.h"
#include "data/loader.h"
#include "engine/core/parallel.h"
#include "engine/core/stopwatch.h"
#include "engine/core/text.h"
#include "train/run/choose_data.h"
#include "train/run/choose_model.h"
#include "train/run/loop.h"

namespace soybean {

// The clock covers all that training would wait for: starting the threads, decoding, and copying each batch out.
void run_loader_bench(const Options& options) {
  const Devices devices(options, options.job, false);
  const Model model = choose_model(options);
  const DataRequest request = choose_data_request(options, devices, model);
  DataParts parts = open_data(*options.loader, request);
  report_data(parts);
  const std::unique_ptr<Dataset> mixed =
      make_mixed_data(std::move(parts.train ? parts.train : parts.held_out), model.preprocessing.mixing, model.input);
  const Dataset& data = *mixed;
  const auto batch_of = [&](int64_t samples) {
    Shape shape = model.input;
    shape.insert(shape.begin(), samples);
    return Box(shape);
  };
  std::vector<float> tile(batch_of(std::min(model.recipe.batch, data.size())).volume());

  set_thread_count(request.threads);
  LoaderMemory memory;
  int64_t images = 0;
  Stopwatch stopwatch;
  // Each pass is timed from its start, with nothing loaded ahead. A short first one only touches the memory.
  for (int64_t epoch = 0, left = options.steps.value_or(5); left > 0; ++epoch) {
    const Random random = Random(options.seed).fork(epoch);
    const std::vector<int64_t> order = random.permutation(data.size());
    const BatchSequence sequence{
        data,
        order,
        model.recipe.batch,
        {0, std::min(epoch == 0 ? std::ssize(memory) : left, steps_per_epoch(data, model.recipe.batch))},
        random};
    Loader loader(sequence, batch_of, request.threads, memory);
    for (int64_t i = 0; i < sequence.batches.end; ++i) {
      loader.next().read_samples(batch_of(sequence.samples_in(i)), tile.data());
      if (epoch == 0) continue;
      images += sequence.samples_in(i);
      --left;
    }
    if (epoch == 0) stopwatch.lap();
  }
  const double rate = static_cast<double>(images) / stopwatch.seconds();
  if (options.json)
    return print_json({{"images_per_second", rate}, {"images", images}, {"loader_threads", request.threads}});
  fmt::print("Loaded {} at {:.0f} images/s on {}.\n", plural(images, "image"), rate, plural(request.threads, "thread"));
}

}  // namespace soybean
