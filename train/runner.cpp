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

}  // namespace

Runner::Runner(const ModelGraphs& graphs, Plan plan, BackendFactory make_backend, RunnerOptions options)
    : graphs_(graphs), plan_(std::move(plan)), make_backend_(std::move(make_backend)), options_(options) {}

int Runner::program_of(const Microbatch& pass) const {
  const auto found = std::ranges::find(programs_, pass);
  SOYBEAN_ASSERT(found != programs_.end());
  return static_cast<int>(found - programs_.begin());
}

void Runner::prepare(const std::vector<StepKind>& kinds) {
  std::vector<Microbatch> wanted = programs_;
  for (const StepKind kind : kinds) {
    const std::vector<Microbatch> passes = graphs_.passes(kind.mode, kind.samples);
    require_alike_results(graphs_.network(passes.front()), graphs_.network(passes.back()));
    for (const Microbatch& pass : passes) {
      if (std::ranges::find(wanted, pass) == wanted.end()) wanted.push_back(pass);
    }
  }
  if (executor_ && wanted == programs_) return;
  make_executor(wanted);
  programs_ = std::move(wanted);
}

void Runner::make_executor(const std::vector<Microbatch>& passes) {
  const Graph& planned = *graphs_.planned().graph;
  const ParameterLayouts parameters = parameter_layouts(planned, plan_);
  std::vector<Program> programs;
  for (const Microbatch& pass : passes) {
    const Graph& graph = *graphs_.network(pass).graph;
    programs.push_back(lower(graph, carry_over(plan_, planned, graph), parameters, {}));
  }

  park();
  std::unique_ptr<Backend> backend = make_backend_();
  for (int worker = 0; options_.memory_limit && worker < backend->workers(); ++worker) {
    // The plan was held to the limit for a full batch. Uneven tiles of a shorter one may need other buffers.
    const int64_t bytes = ArenaSize(programs, worker).total(backend->steps_in_flight());
    if (bytes <= *options_.memory_limit) continue;
    throw InputError(
        "with its short and held-out batches this run needs {} per device, and the limit is {}. Change --batch.",
        format_bytes(bytes), format_bytes(*options_.memory_limit));
  }
  executor_ = std::make_unique<Executor>(std::move(backend), std::move(programs), options_.timed);
  if (parked_) executor_->restore(*std::exchange(parked_, std::nullopt));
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
  for (const Microbatch& pass : graphs_.passes(kind.mode, kind.samples)) {
    for (int64_t worker = workers.begin; worker < workers.end; ++worker) {
      for (const Placement& tile : executor_->program(program_of(pass)).devices[worker].inputs) {
        if (tile.name != input) continue;
        const Range own = {first + tile.box[0].begin, first + tile.box[0].end};
        all = all ? Range{std::min(all->begin, own.begin), std::max(all->end, own.end)} : own;
      }
    }
    first += pass.samples;
  }
  return all.value_or(Range());
}

bool Runner::can_start(StepKind kind) {
  return under_way_.empty() ||
         executor().unfinished() + std::ssize(graphs_.passes(kind.mode, kind.samples)) <= executor().steps_in_flight();
}

void Runner::start(StepKind kind, const StepState& state, const Feed& feed) {
  SOYBEAN_ASSERT(can_start(kind));
  UnderWay& step = under_way_.emplace_back(UnderWay{state.step, kind.samples, graphs_.passes(kind.mode, kind.samples)});
  const CountingFeed counting(feed, graphs_.network(step.passes.front()), kind.samples);
  step.output.counted_labels = counting.counted();
  if (kind.mode == Mode::Training) counts = {state.step, counts.microbatches + std::ssize(step.passes)};
  int64_t first = 0;
  for (const Microbatch& pass : step.passes) {
    // A step that needs more slots than there are is the only one under way, so this finishes one of its own passes.
    if (executor().unfinished() == executor().steps_in_flight()) finish_pass([] { return false; });
    executor().start(program_of(pass), state, counting, first);
    first += pass.samples;
  }
}

void Runner::finish_pass(FunctionRef<bool()> asks_to_stop) {
  UnderWay& step = under_way_.front();
  const Microbatch& pass = step.passes[step.finished++];
  const Network& network = graphs_.network(pass);
  const StepResult& result = executor_->finish(asks_to_stop);
  if (on_pass && pass.mode == Mode::Training) on_pass(step.step, result);

  Finished& output = step.output;
  const double share = static_cast<double>(pass.samples) / static_cast<double>(step.samples);
  if (network.loss) output.loss += share * result.results[*network.loss].values[0];
  if (network.grad_norm) output.grad_norm = result.results[*network.grad_norm].values[0];
  for (const auto& [name, place] : network.results) {
    gather_result(result.results[place], network.graph->tensor(network.graph->results()[place]).is_batched(), share,
                  output.results[name]);
  }
  output.bytes_sent += result.bytes_sent;
  output.feed_seconds += result.feed_seconds;
  output.stop = result.stop;
}

Runner::Finished Runner::finish(FunctionRef<bool()> asks_to_stop) {
  UnderWay& step = under_way_.at(0);
  while (step.finished + 1 < step.passes.size()) finish_pass([] { return false; });
  finish_pass(asks_to_stop);
  Finished output = std::move(step.output);
  under_way_.pop_front();
  return output;
}

}  // namespace soybean
