#include "apps/runner.h"

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "tiling/lower/lower.h"

namespace soybean {

Runner::Runner(const Model& model, const Network& network, const Plan& plan, std::unique_ptr<Backend> backend,
               const Dataset& data, const Dataset* held_out, RunnerOptions options) {
  add_programs(model, network, plan, data, Mode::Training);
  if (held_out != nullptr) add_programs(model, network, plan, *held_out, Mode::Evaluation);
  start(std::move(backend), options);
}

Runner::Runner(const Model& model, const Network& network, const Plan& plan, std::unique_ptr<Backend> backend,
               const Dataset& data, Mode mode, RunnerOptions options) {
  add_programs(model, network, plan, data, mode);
  start(std::move(backend), options);
}

void Runner::add_programs(const Model& model, const Network& network, const Plan& plan, const Dataset& data,
                          Mode mode) {
  for (const int64_t batch : batch_sizes(data, model.batch)) {
    const Network sized = build_network(model, batch, mode);
    (mode == Mode::Training ? training : evaluation)[batch] = static_cast<int>(programs_.size());
    programs_.push_back(lower(*sized.graph, carry_over(plan, *network.graph, *sized.graph)));
  }
}

void Runner::start(std::unique_ptr<Backend> backend, RunnerOptions options) {
  for (int worker = 0; options.memory_limit && worker < backend->workers(); ++worker) {
    // The plan was held to the limit for a full batch. Uneven tiles of a shorter one may need other buffers.
    const int64_t bytes = ArenaSize(programs_, worker).total(backend->steps_in_flight());
    if (bytes <= *options.memory_limit) continue;
    throw InputError(
        "with its short and held-out batches this run needs {} per device, and the limit is {}. Change --batch.",
        format_bytes(bytes), format_bytes(*options.memory_limit));
  }
  executor = std::make_unique<Executor>(std::move(backend), std::move(programs_), options.timed);
}

int64_t steps_of_epochs(const Model& model, const Dataset& data) {
  return model.epochs * steps_per_epoch(data, model.batch);
}

TrainSettings train_settings(const Model& model, const Dataset& data, int64_t steps, uint64_t seed) {
  // Stopping early leaves the schedule as it is, so that the first steps are those of the whole run.
  const int64_t horizon = data.size() == Dataset::kEndless ? steps : std::max(steps, steps_of_epochs(model, data));
  return {model.batch, steps, horizon, model.lr, model.schedule, seed};
}

}  // namespace soybean
