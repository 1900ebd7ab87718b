#include "train/runner.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "engine/program/keep.h"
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

/// Throws InputError unless the results of two micro-batches can be joined or averaged, and their gradients added.
void require_alike(const Network& a, const Network& b) {
  for (const auto& [name, result] : a.results) {
    const Shape& first = a.graph->tensor(a.graph->results()[result.place]).shape;
    Shape other = b.graph->tensor(b.graph->results()[b.results.at(name).place]).shape;
    if (result.has_samples && !other.empty()) other[0] = first[0];
    if (other == first) continue;
    throw InputError(
        "the result '{}' cannot be put together from micro-batches: only its first dimension may be the batch", name);
  }
  const auto is_same = [](const Parameter& x, const Parameter& y) { return x.name == y.name && x.shape == y.shape; };
  if (!std::ranges::equal(a.parameters, b.parameters, is_same))
    throw InputError("the model has other parameters, or has them in another order, from one micro-batch to the next");
}

/// Only a variant may have parameters of its own, since its front gives them their values.
void require_planned_parameters(const Network& network, const Network& planned) {
  std::map<std::string, Shape> shapes;
  for (const Parameter& parameter : planned.parameters) shapes[parameter.name] = parameter.shape;
  for (const Parameter& parameter : network.parameters) {
    if (const auto found = shapes.find(parameter.name); found == shapes.end() || found->second != parameter.shape)
      throw InputError("parameter '{}' is not in the graph that trains, or has another shape there", parameter.name);
  }
}

int64_t samples_in(const std::vector<Microbatch>& passes) {
  int64_t samples = 0;
  for (const Microbatch& pass : passes) samples += pass.samples;
  return samples;
}

Microbatch whole_of(StepKind kind) { return {.mode = kind.mode, .samples = kind.samples, .variant = kind.variant}; }

}  // namespace

Runner::Runner(const ModelGraphs& graphs, Plan plan, BackendFactory make_backend, RunnerOptions options)
    : graphs_(&graphs), plan_(std::move(plan)), make_backend_(std::move(make_backend)), options_(std::move(options)) {}

std::vector<Runner::Passes> Runner::programs_for(StepKind kind) const {
  const Passes passes = graphs_->passes(kind.mode, kind.samples, kind.variant);
  if (graphs_->network(passes.back()).only_updates()) return {{passes.back()}};
  if (kind.mode == Mode::Training) return group_into_programs(plan_, passes);
  const auto found = paces_.find(whole_of(kind));
  const Pace pace = found != paces_.end() ? found->second : Pace::Pipelined;
  if (pace == Pace::SingleSamples) return {static_cast<size_t>(kind.samples), {whole_of({kind.mode, 1, kind.variant})}};
  if (pace == Pace::OneAtATime) return group_into_programs(Plan(), passes);
  // Any number of samples is evaluated a batch at a time, so few programs serve all.
  std::vector<Passes> programs;
  for (auto first = passes.begin(); first != passes.end();) {
    const auto end = first + std::min<int64_t>(graphs_->microbatches(), passes.end() - first);
    std::ranges::move(group_into_programs(plan_, Passes(std::exchange(first, end), end)), std::back_inserter(programs));
  }
  return programs;
}

bool Runner::slow_down(StepKind kind) {
  const std::vector<Passes> programs = programs_for(kind);
  const auto is_loaded = [&](const Passes& passes) { return programs_.contains(passes); };
  if (kind.mode == Mode::Training || std::ranges::all_of(programs, is_loaded)) return false;
  const Passes& first = programs.front();
  if (first.size() == 1 && !graphs_->can_take_singly(first.front())) return false;
  paces_[whole_of(kind)] = first.size() > 1 ? Pace::OneAtATime : Pace::SingleSamples;
  return true;
}

const Network& Runner::network_of(StepKind kind) const { return graphs_->network(programs_for(kind).back().back()); }

void Runner::prepare(const std::vector<StepKind>& kinds) {
  SOYBEAN_ASSERT(plan_.microbatches == 0 || plan_.microbatches == graphs_->microbatches());
  std::vector<Passes> wanted;
  for (const StepKind kind : kinds) {
    const std::vector<Passes> programs = programs_for(kind);
    const size_t known = wanted.size();
    for (const Passes& passes : programs) {
      if (!programs_.contains(passes) && std::ranges::count(wanted, passes) == 0) wanted.push_back(passes);
    }
    if (wanted.size() == known) continue;
    require_alike(graphs_->network(programs.front().front()), network_of(kind));
    if (kind.variant == 0) require_planned_parameters(network_of(kind), graphs_->planned());
  }
  if (wanted.empty()) return;
  try {
    load(wanted);
  } catch (const InputError&) {
    // The plan has left room only for training, and an evaluation may have longer rows or larger results.
    if (std::ranges::count_if(kinds, [&](StepKind kind) { return slow_down(kind); }) == 0) throw;
    prepare(kinds);
  }
}

void Runner::load(const std::vector<Passes>& wanted) {
  std::vector<Program> programs;
  for (const Passes& passes : wanted) {
    std::vector<PassToLower> each;
    for (const Microbatch& pass : passes) {
      const Network& network = graphs_->network(pass);
      each.push_back({network.graph.get(), pass.samples, {}, network.only_updates()});
    }
    programs.push_back(lower(*graphs_->planned().graph, plan_, each));
  }
  if (!executor_) executor_ = std::make_unique<Executor>(make_backend_(), std::vector<Program>(), options_.timed);
  require_room(programs);
  int number = options_.own_memory ? load_with_spare_memory(std::move(programs)) : executor_->load(std::move(programs));
  for (const Passes& passes : wanted) programs_[passes] = number++;
}

int64_t Runner::bytes_with(const std::vector<Program>& more, int worker) const {
  ArenaSize size(more, worker);
  for (const auto& [passes, number] : programs_) size.cover(executor_->program(number).devices[worker]);
  return size.total(executor_->backend().steps_in_flight());
}

int Runner::load_with_spare_memory(std::vector<Program> more) {
  std::vector<Program> faster = more;
  for (int worker = 0; worker < executor_->backend().workers(); ++worker) {
    const int64_t room = options_.own_memory(worker);
    const int64_t spare = (room - ArenaSize(more, worker).total(executor_->backend().steps_in_flight())) / 2;
    for (Program& program : faster) keep_in_spare_memory(program.devices[worker], spare);
    if (bytes_with(faster, worker) <= room) continue;
    for (size_t i = 0; i < more.size(); ++i) faster[i].devices[worker] = more[i].devices[worker];
  }
  try {
    return executor_->load(std::move(faster));
  } catch (const InputError&) {
    // Others have taken memory since it was counted.
    return executor_->load(std::move(more));
  }
}

// The plan was held to the limit for a full batch. Uneven tiles of a shorter one may need other buffers.
void Runner::require_room(const std::vector<Program>& more) const {
  for (int worker = 0; options_.memory_limit && worker < executor_->backend().workers(); ++worker) {
    const int64_t bytes = bytes_with(more, worker);
    if (bytes <= options_.memory_limit(worker)) continue;
    throw InputError(
        "with its short and held-out batches this run needs {} per device, and the limit is {}. Change --batch.",
        format_bytes(bytes), format_bytes(options_.memory_limit(worker)));
  }
}

void Runner::drop_programs(FunctionRef<bool(const Passes&)> is_dropped) {
  std::erase_if(paces_, [&](const auto& entry) { return is_dropped({entry.first}); });
  for (auto next = programs_.begin(); next != programs_.end();) {
    const auto program = next++;
    if (!is_dropped(program->first)) continue;
    executor_->unload(program->second);
    programs_.erase(program);
  }
}

void Runner::forget(int variant) {
  drop_programs([&](const Passes& passes) { return passes.front().variant == variant; });
}

void Runner::vacate() {
  drop_programs([](const Passes& /*passes*/) { return true; });
  if (executor_) executor_->vacate();
}

void Runner::follow(const ModelGraphs& graphs, Plan plan) {
  std::map<std::string, ParameterLayout> before;
  for (ParameterLayout& layout : parameter_layouts(*graphs_->planned().graph, plan_)) before[layout.name] = layout;
  const auto moves = [&](const ParameterLayout& layout) {
    return before.contains(layout.name) && before.at(layout.name) != layout;
  };
  // A device may have no room for both tilings at once.
  if (plan.device_ids != plan_.device_ids ||
      std::ranges::any_of(parameter_layouts(*graphs.planned().graph, plan), moves))
    vacate();
  drop_programs([](const Passes& /*passes*/) { return true; });
  graphs_ = &graphs;
  plan_ = std::move(plan);
}

Executor& Runner::executor() {
  if (programs_.empty()) prepare({{graphs_->planned_mode(), graphs_->recipe().batch}});
  return *executor_;
}

StateStore& Runner::state() const {
  SOYBEAN_ASSERT(executor_ != nullptr);
  return executor_->state();
}

std::vector<std::string> Runner::lacking(StepKind kind) const {
  return state().lacking(executor_->lease(programs_.at(programs_for(kind).back())));
}

void Runner::for_each_input(StepKind kind, FunctionRef<void(int, const std::string&, const Box&)> visit) const {
  int64_t first = 0;
  const Range workers = executor_->local_workers();
  for (const Passes& passes : programs_for(kind)) {
    const Program& program = executor_->program(programs_.at(passes));
    for (auto worker = static_cast<int>(workers.begin); worker < workers.end; ++worker) {
      for (const Placement& tile : program.devices[worker].inputs) {
        if (!tile.constant) visit(worker, tile.name, tile.box_from(first + program.first_samples[tile.pass]));
      }
    }
    first += samples_in(passes);
  }
}

Range Runner::samples_read(StepKind kind, const std::string& input) const {
  std::optional<Range> all;
  for_each_input(kind, [&](int /*worker*/, const std::string& name, const Box& box) {
    if (name == input) all = all ? Range{std::min(all->begin, box[0].begin), std::max(all->end, box[0].end)} : box[0];
  });
  return all.value_or(Range());
}

bool Runner::can_start(StepKind kind) {
  return under_way_.empty() || executor().unfinished() + std::ssize(programs_for(kind)) <= executor().steps_in_flight();
}

void Runner::start(StepKind kind, const StepState& state, const Feed& feed) {
  SOYBEAN_ASSERT(can_start(kind));
  UnderWay& step = under_way_.emplace_back(UnderWay{state.step, kind.samples, programs_for(kind)});
  const CountingFeed counting(feed, graphs_->network(step.programs.front().front()), kind.samples);
  step.output.counted_labels = counting.counted();
  // Micro-batches that a plan adds leave no trace in what is saved.
  if (kind.mode == Mode::Training)
    counts = {state.step, counts.microbatches + std::min(graphs_->recipe().microbatches, kind.samples)};
  int64_t first = 0;
  for (const Passes& passes : step.programs) {
    // A step that needs more slots than there are is the only one under way, so this finishes one of its own programs.
    if (executor().unfinished() == executor().steps_in_flight()) finish_program([] { return false; });
    executor().start(programs_.at(passes), state, counting, first);
    first += samples_in(passes);
  }
}

void Runner::finish_program(FunctionRef<bool()> asks_to_stop) {
  UnderWay& step = under_way_.front();
  const Passes& passes = step.programs[step.finished++];
  const StepResult& result = executor_->finish(asks_to_stop);
  // The second half of a step is started as the next.
  if (on_pass && passes.front().mode == Mode::Training)
    on_pass(step.step - (graphs_->network(passes.front()).only_updates() ? 1 : 0), result);

  Finished& output = step.output;
  std::span<const HostTensor> results = result.results;
  for (const Microbatch& pass : passes) {
    const Network& network = graphs_->network(pass);
    if (network.only_updates()) continue;
    const double share = static_cast<double>(pass.samples) / static_cast<double>(step.samples);
    if (network.loss) output.loss += share * results[*network.loss].values[0];
    if (network.grad_norm) output.grad_norm = results[*network.grad_norm].values[0];
    for (const auto& [name, given] : network.results)
      gather_result(results[given.place], given.has_samples, share, output.results[name]);
    results = results.subspan(network.graph->results().size());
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
