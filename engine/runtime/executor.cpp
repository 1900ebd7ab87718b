#include "engine/runtime/executor.h"

#include <algorithm>

#include "engine/core/error.h"
#include "engine/core/log.h"
#include "engine/core/text.h"
#include "engine/graph/host_bound.h"

namespace soybean {
namespace {

void add_connections(const Program& program, Connections& connections) {
  for (int device = 0; device < std::ssize(program.devices); ++device) {
    for (const Instruction& instruction : program.devices[device].instructions) {
      if (const auto* collective = std::get_if<Collective>(&instruction.action)) {
        connections.groups.insert(collective->group);
        if (collective->kind == CollectiveKind::AllToAll) connections.all_to_alls.insert(collective->group);
      } else if (const auto* exchange = std::get_if<SendRecv>(&instruction.action)) {
        for (const SendRecv::Message& message : exchange->sends) connections.messages.emplace(device, message.peer);
      }
    }
  }
}

bool needs_host(const Program& program) {
  const auto is_bound = [](const Compute& kernel) {
    return dynamic_cast<const HostBound*>(kernel.op.get()) != nullptr;
  };
  return std::ranges::any_of(program.devices, [&](const DeviceProgram& device) {
    return std::ranges::any_of(device.instructions,
                               [&](const Instruction& each) { return std::ranges::any_of(each.kernels(), is_bound); });
  });
}

}  // namespace

Executor::Executor(std::unique_ptr<Backend> backend, std::vector<Program> programs, bool timed)
    : backend_(std::move(backend)),
      crew_(*backend_),
      state_(crew_),
      slot_programs_(backend_->steps_in_flight()),
      timed_(timed),
      replays_(backend_->replays() && !timed) {
  try {
    load(std::move(programs));
  } catch (...) {
    close();
    throw;
  }
}

Executor::~Executor() { close(); }

void Executor::close() {
  crew_.close([&](Worker& worker) { state_.release(worker.index()); });
}

int Executor::load(std::vector<Program>&& programs) {
  SOYBEAN_ASSERT(unfinished() == 0);
  const int first = next_number_;
  if (programs.empty()) return first;
  for (Program& program : programs) {
    SOYBEAN_ASSERT(std::ssize(program.devices) == crew_.size());
    loaded_.try_emplace(next_number_++, std::move(program), state_);
  }
  try {
    prepare(first);
  } catch (const InputError&) {
    for (int number = first; number < next_number_; ++number) unload(number);
    // The arena may have been given up for a larger one.
    if (loaded_.empty()) throw;
    crew_.run([](Worker& worker) {
      worker.fit_arena();
      worker.locate();
    });
    record();
    throw;
  }
  state_.tidy();
  return first;
}

void Executor::require_memory(const std::vector<int64_t>& bytes, const Program& program) {
  std::string problem;
  try {
    backend_->require_memory(bytes);
  } catch (const InputError& error) {
    Buffer largest;
    for (const DeviceProgram& device : program.devices) {
      for (const Buffer& buffer : device.buffers) largest = buffer.bytes() > largest.bytes() ? buffer : largest;
    }
    problem = fmt::format("{}; the largest tile is {} of '{}'. Lower --batch, or use a smaller model or more memory.",
                          error.what(), format_bytes(largest.bytes()), largest.name);
  }
  // Meeting here also starts the ranks' clocks together.
  problem = std::ranges::max(job().all_gather(problem, "preparing a run"));
  if (!problem.empty()) throw NoRoomError("{}", problem);
}

void Executor::prepare(int first) {
  // Memory is checked twice: a library may choke on a hopeless tile, and only later are the kernels' workspace and the
  // transport's buffers known.
  std::vector<int64_t> bytes(crew_.size());
  for (int worker = 0; worker < crew_.size(); ++worker) {
    ArenaSize before;
    ArenaSize after;
    for (const auto& [number, loaded] : loaded_) {
      after.cover(loaded.program.devices[worker]);
      if (number < first) before = after;
    }
    const int slots = backend_->steps_in_flight();
    bytes[worker] = state_.wanted_bytes(worker) + after.transient(slots) - before.transient(slots);
  }
  require_memory(bytes, program(first));
  if (!crew_.is_open()) crew_.open(timed_ ? std::optional(Stopwatch()) : std::nullopt);
  Connections connections;
  for (int number = first; number < next_number_; ++number) add_connections(program(number), connections);
  crew_.run([&](Worker& worker) { worker.connect(connections); });
  crew_.attempt([&](Worker& worker) {
    for (int number = first; number < next_number_; ++number) worker.bind(number, program(number));
    bytes[worker.index()] = state_.wanted_bytes(worker.index()) + worker.wanted_bytes();
  });
  require_memory(bytes, program(first));
  crew_.attempt([&](Worker& worker) {
    worker.fit_arena();
    for (int number = first; number < next_number_; ++number) worker.warm_up(number);
  });
  state_.allocate();
  place(first);
  record();
}

void Executor::place(int first) {
  crew_.run([&](Worker& worker) {
    for (auto each = loaded_.lower_bound(first); each != loaded_.end(); ++each) {
      const size_t buffers = program(each->first).devices[worker.index()].buffers.size();
      worker.place(each->first, lease(each->first).addresses(worker.index(), buffers));
    }
    worker.locate();
  });
}

// NCCL needs every rank to record and to replay the same programs. A worker whose arena has moved has lost its
// recordings.
void Executor::record() {
  if (!replays_) return;
  const auto stop_replaying = [&] {
    crew_.run([](Worker& worker) { worker.discard_recordings(); });
    replays_ = false;
  };
  if (std::ranges::any_of(loaded_, [](const auto& numbered) { return needs_host(numbered.second.program); }))
    return stop_replaying();
  std::vector<std::string> problems(crew_.size());
  const auto worst = [&] { return std::ranges::max(job().all_gather(std::ranges::max(problems), "preparing a run")); };
  crew_.run([&](Worker& worker) { problems[worker.index()] = worker.has_recordings() ? "" : "none"; });
  const bool starts_anew = !worst().empty();
  crew_.run([&](Worker& worker) {
    if (starts_anew) worker.discard_recordings();
    problems[worker.index()] = worker.record();
  });
  const std::string problem = worst();
  if (problem.empty()) return;
  log_warning(fmt::format("Dropped the fast path 'replay of a CUDA graph': {}", problem));
  stop_replaying();
}

void Executor::unload(int program) {
  SOYBEAN_ASSERT(unfinished() == 0);
  if (crew_.is_open()) crew_.run([&](Worker& worker) { worker.drop(program); });
  state_.give_back(lease(program));
  loaded_.erase(program);
  state_.tidy();
}

void Executor::vacate() {
  SOYBEAN_ASSERT(loaded_.empty());
  if (!crew_.is_open()) return;
  crew_.run([](Worker& worker) { worker.free_arena(); });
  state_.vacate();
}

void Executor::start(int program, const StepState& state, const Feed& feed, int64_t first_sample) {
  SOYBEAN_ASSERT(unfinished() < steps_in_flight());
  state_.refresh(lease(program));
  if (state_.take_moves()) place(0);
  state_.note_run(lease(program));
  const auto slot = static_cast<int>(started_++ % std::ssize(slot_programs_));
  slot_programs_[slot] = program;
  crew_.run([&](Worker& worker) { worker.start(program, slot, state, first_sample, feed, poison_); });
}

const StepResult& Executor::finish(FunctionRef<bool()> asks_to_stop) {
  SOYBEAN_ASSERT(unfinished() > 0);
  const auto slot = static_cast<int>(finished_++ % std::ssize(slot_programs_));
  const int program = slot_programs_[slot];
  crew_.run([&](Worker& worker) {
    worker.finish(program, slot);
    reports_.add(worker.index(), worker.outcome(slot));
  });
  return reports_.combine(loaded_.at(program).program, timed_, job(), asks_to_stop());
}

HostTensor Executor::read_kept(int program, int tensor, int pass) {
  SOYBEAN_ASSERT(unfinished() == 0);
  HostTensor whole;
  for (int worker = 0; worker < crew_.size(); ++worker) {
    for (const Placement& placement : this->program(program).devices[worker].kept) {
      if (placement.tensor != tensor || placement.pass != pass) continue;
      if (whole.values.empty() && job().leads()) whole = HostTensor(placement.shape);
      const bool is_own = crew_.rank_of(worker) == job().rank();
      crew_.collect(worker, is_own ? crew_[worker].address_of(program, placement) : nullptr, placement.count(),
                    placement.name, [&](const float* tile) { whole.add_tile(placement.box, tile); });
    }
  }
  SOYBEAN_ASSERT(!whole.values.empty() || !job().leads());
  return whole;
}

}  // namespace soybean
