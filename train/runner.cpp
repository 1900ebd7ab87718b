#include "train/runner.h"

#include <algorithm>
#include <utility>

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "tiling/lower/lower.h"
#include "train/counting_feed.h"

namespace soybean {
namespace {

/// Joins one micro-batch's result to those before it, or adds its `share` to their mean.
void gather_result(const HostTensor& part, bool is_batched, double share, HostTensor& whole) {
  if (whole.values.empty()) {
    whole = is_batched ? part : HostTensor(part.shape);
  } else if (is_batched) {
    whole.shape[0] += part.shape[0];
    whole.values.insert(whole.values.end(), part.values.begin(), part.values.end());
  }
  if (is_batched) return;
  for (size_t i = 0; i < whole.values.size(); ++i) whole.values[i] += static_cast<float>(share * part.values.at(i));
}

/// Throws InputError unless the results of two micro-batches can be joined or averaged.
void require_alike_results(const Network& a, const Network& b) {
  for (const auto& [name, place] : a.results) {
    const TensorInfo& first = a.graph->tensor(a.graph->results()[place]);
    Shape other = b.graph->tensor(b.graph->results()[b.results.at(name)]).shape;
    if (first.is_batched() && !other.empty()) other[0] = first.shape[0];
    if (other == first.shape) continue;
    throw InputError(
        "the result '{}' cannot be put together from micro-batches: only its first dimension may be the batch", name);
  }
}

int64_t samples_in(const std::vector<Microbatch>& passes) {
  int64_t samples = 0;
  for (const Microbatch& pass : passes) samples += pass.samples;
  return samples;
}

}  // namespace

Runner::Runner(const ModelGraphs& graphs, Plan plan, BackendFactory make_backend, RunnerOptions options)
    : graphs_(graphs), plan_(std::move(plan)), make_backend_(std::move(make_backend)), options_(std::move(options)) {}

std::vector<Runner::Passes> Runner::programs_for(StepKind kind) const {
  const Passes passes = graphs_.passes(kind.mode, kind.samples, kind.variant);
  if (kind.mode == Mode::Training && is_pipelined(plan_, std::ssize(passes))) return {passes};
  std::vector<Passes> programs;
  for (const Microbatch& pass : passes) programs.push_back({pass});
  return programs;
}

int Runner::program_of(const Passes& passes) const {
  const auto found = std::ranges::find(programs_, passes);
  SOYBEAN_ASSERT(found != programs_.end());
  return static_cast<int>(found - programs_.begin());
}

void Runner::prepare(const std::vector<StepKind>& kinds) {
  SOYBEAN_ASSERT(plan_.microbatches == 0 || plan_.microbatches == graphs_.microbatches());
  std::vector<Passes> wanted = programs_;
  for (const StepKind kind : kinds) {
    const std::vector<Passes> programs = programs_for(kind);
    require_alike_results(graphs_.network(programs.front().front()), graphs_.network(programs.back().back()));
    for (const Passes& passes : programs) {
      if (std::ranges::find(wanted, passes) == wanted.end()) wanted.push_back(passes);
    }
  }
  if (executor_ && wanted == programs_) return;
  make_executor(wanted);
  programs_ = std::move(wanted);
}

void Runner::make_executor(const std::vector<Passes>& wanted) {
  std::vector<Program> programs;
  for (const Passes& passes : wanted) {
    std::vector<PassToLower> each;
    int64_t first = 0;
    for (const Microbatch& pass : passes)
      each.push_back({graphs_.network(pass).graph.get(), std::exchange(first, first + pass.samples)});
    programs.push_back(lower(*graphs_.planned().graph, plan_, each));
  }

  park();
  std::unique_ptr<Backend> backend = make_backend_();
  for (int worker = 0; options_.memory_limit && worker < backend->workers(); ++worker) {
    // The plan was held to the limit for a full batch. Uneven tiles of a shorter one may need other buffers.
    const int64_t bytes = ArenaSize(programs, worker).total(backend->steps_in_flight());
    if (bytes <= options_.memory_limit(worker)) continue;
    throw InputError(
        "with its short and held-out batches this run needs {} per device, and the limit is {}. Change --batch.",
        format_bytes(bytes), format_bytes(options_.memory_limit(worker)));
  }
  executor_ = std::make_unique<Executor>(std::move(backend), std::move(programs), options_.timed);
  if (parked_) executor_->restore(*std::exchange(parked_, std::nullopt));
}

void Runner::forget(int variant) {
  SOYBEAN_ASSERT(variant != 0);
  if (std::erase_if(programs_, [&](const Passes& passes) { return passes.front().variant == variant; }) > 0) park();
}

void Runner::park() {
  if (!executor_) return;
  parked_ = executor_->snapshot();
  executor_.reset();
}

Executor& Runner::executor() {
  if (programs_.empty()) prepare({{graphs_.planned_mode(), graphs_.recipe().batch}});
  if (!executor_) prepare({});
  return *executor_;
}

Range Runner::samples_read(StepKind kind, const std::string& input) {
  std::optional<Range> all;
  int64_t first = 0;
  const Range workers = executor().local_workers();
  for (const Passes& passes : programs_for(kind)) {
    const Program& program = executor_->program(program_of(passes));
    for (int64_t worker = workers.begin; worker < workers.end; ++worker) {
      for (const Placement& tile : program.devices[worker].inputs) {
        if (tile.name != input) continue;
        const int64_t start = first + program.first_samples[tile.pass];
        const Range own = {start + tile.box[0].begin, start + tile.box[0].end};
        all = all ? Range{std::min(all->begin, own.begin), std::max(all->end, own.end)} : own;
      }
    }
    first += samples_in(passes);
  }
  return all.value_or(Range());
}

bool Runner::can_start(StepKind kind) {
  return under_way_.empty() || executor().unfinished() + std::ssize(programs_for(kind)) <= executor().steps_in_flight();
}

void Runner::start(StepKind kind, const StepState& state, const Feed& feed) {
  SOYBEAN_ASSERT(can_start(kind));
  UnderWay& step = under_way_.emplace_back(UnderWay{state.step, kind.samples, programs_for(kind)});
  const CountingFeed counting(feed, graphs_.network(step.programs.front().front()), kind.samples);
  step.output.counted_labels = counting.counted();
  // Micro-batches that a plan adds leave no trace in what is saved.
  if (kind.mode == Mode::Training)
    counts = {state.step, counts.microbatches + std::min(graphs_.recipe().microbatches, kind.samples)};
  int64_t first = 0;
  for (const Passes& passes : step.programs) {
    // A step that needs more slots than there are is the only one under way, so this finishes one of its own programs.
    if (executor().unfinished() == executor().steps_in_flight()) finish_program([] { return false; });
    executor().start(program_of(passes), state, counting, first);
    first += samples_in(passes);
  }
}

void Runner::finish_program(FunctionRef<bool()> asks_to_stop) {
  UnderWay& step = under_way_.front();
  const Passes& passes = step.programs[step.finished++];
  const StepResult& result = executor_->finish(asks_to_stop);
  if (on_pass && passes.front().mode == Mode::Training) on_pass(step.step, result);

  Finished& output = step.output;
  std::span<const HostTensor> results = result.results;
  for (const Microbatch& pass : passes) {
    const Network& network = graphs_.network(pass);
    const Graph& graph = *network.graph;
    const double share = static_cast<double>(pass.samples) / static_cast<double>(step.samples);
    if (network.loss) output.loss += share * results[*network.loss].values[0];
    if (network.grad_norm) output.grad_norm = results[*network.grad_norm].values[0];
    for (const auto& [name, place] : network.results)
      gather_result(results[place], graph.tensor(graph.results()[place]).is_batched(), share, output.results[name]);
    results = results.subspan(graph.results().size());
  }
  output.bytes_sent += result.bytes_sent;
  output.feed_seconds += result.feed_seconds;
  output.stop = result.stop;
}

Runner::Finished Runner::finish(FunctionRef<bool()> asks_to_stop) {
  UnderWay& step = under_way_.at(0);
  while (step.finished + 1 < step.programs.size()) finish_program([] { return false; });
  finish_program(asks_to_stop);
  Finished output = std::move(step.output);
  under_way_.pop_front();
  return output;
}

}  // namespace soybean
