#include "engine/runtime/executor.h"

#include <cstring>
#include <map>
#include <set>

#include "engine/core/error.h"
#include "engine/core/log.h"
#include "engine/core/text.h"
#include "engine/runtime/worker.h"

namespace soybean {
namespace {

Connections connections_of(const std::vector<Program>& programs) {
  Connections connections;
  for (const Program& program : programs) {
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
  return connections;
}

void require_memory(Backend& backend, const std::vector<int64_t>& bytes, const Program& program) {
  try {
    backend.require_memory(bytes);
  } catch (const InputError& error) {
    Buffer largest;
    for (const DeviceProgram& device : program.devices) {
      for (const Buffer& buffer : device.buffers) largest = buffer.bytes() > largest.bytes() ? buffer : largest;
    }
    throw InputError("{}; the largest tile is {} of '{}'. Lower --batch, or use a smaller model or more memory.",
                     error.what(), format_bytes(largest.bytes()), largest.name);
  }
}

/// Programs share parameters by address, so each must put them where the fullest does.
bool shares_parameters(const DeviceProgram& first, const DeviceProgram& other) {
  if (other.persistent.size() > first.persistent.size()) return false;
  return std::equal(
      other.persistent.begin(), other.persistent.end(), first.persistent.begin(),
      [](const Placement& a, const Placement& b) { return a.name == b.name && a.box == b.box && a.part == b.part; });
}

}  // namespace

Executor::Executor(std::unique_ptr<Backend> backend, std::vector<Program> programs, bool timed)
    : backend_(std::move(backend)),
      programs_(std::move(programs)),
      workers_(backend_->workers()),

      slot_programs_(backend_->steps_in_flight()),
      timed_(timed),
      threads_(local_workers(), [this] { backend_->abort(); }) {
  const auto held = [](const Program& program) { return program.devices[0].persistent.size(); };
  fullest_ = static_cast<int>(std::ranges::max_element(programs_, {}, held) - programs_.begin());
  for (const Program& program : programs_) {
    SOYBEAN_ASSERT(program.devices.size() == workers_.size());
    for (size_t worker = 0; worker < workers_.size(); ++worker) {
      if (!shares_parameters(programs_[fullest_].devices[worker], program.devices[worker]))
        throw InputError("the model trains other parameters, or in another order, from one kind of step to the next");
    }
    reports_.emplace_back(program, timed);
  }
  try {
    prepare();
  } catch (...) {
    close();
    throw;
  }
}

Executor::~Executor() { close(); }

void Executor::prepare() {
  // Checked twice: a library may choke on a hopeless tile, and only later are the kernels' workspace and
  // the transport's buffers known.
  std::vector<int64_t> bytes(workers_.size());
  for (int worker = 0; worker < std::ssize(bytes); ++worker) {
    bytes[worker] = ArenaSize(programs_, worker).total(backend_->steps_in_flight());
  }
  require_memory(*backend_, bytes, programs_.front());
  // Meeting here starts the ranks' clocks together.
  if (timed_) job().all_gather("", "preparing a run");
  const std::optional<Stopwatch> clock = timed_ ? std::optional(Stopwatch()) : std::nullopt;
  threads_.run([&](int worker) {
    workers_[worker] = std::make_unique<Worker>(*backend_, worker, programs_, clock);
    bytes[worker] = workers_[worker]->memory_bytes();
  });
  const Connections connections = connections_of(programs_);
  threads_.run([&](int worker) { workers_[worker]->connect(connections); });
  require_memory(*backend_, bytes, programs_.front());
  threads_.run([&](int worker) { workers_[worker]->allocate(); });
  if (backend_->replays() && !timed_) record();
}

// NCCL needs every rank to replay, or none.
void Executor::record() {
  std::vector<std::string> problems(workers_.size());
  job().all_gather("", "preparing a run");
  threads_.run([&](int worker) { problems[worker] = workers_[worker]->record(); });
  const std::string problem = std::ranges::max(job().all_gather(std::ranges::max(problems), "preparing a run"));
  if (problem.empty()) return;
  log_warning(fmt::format("Dropped the fast path 'replay of a CUDA graph': {}", problem));
  threads_.run([&](int worker) { workers_[worker]->discard_recordings(); });
}

void Executor::close() {
  // No worker frees its memory until none can still be reading it.
  threads_.run([&](int worker) {
    if (workers_[worker]) workers_[worker]->halt();
  });
  threads_.run([&](int worker) { workers_[worker].reset(); });
}

void Executor::start(int program, const StepState& state, const Feed& feed, int64_t first_sample) {
  SOYBEAN_ASSERT(unfinished() < steps_in_flight());
  const auto slot = static_cast<int>(started_++ % std::ssize(slot_programs_));
  slot_programs_[slot] = program;
  threads_.run([&](int worker) { workers_[worker]->start(program, slot, state, first_sample, feed, poison_); });
}

const StepResult& Executor::finish(FunctionRef<bool()> asks_to_stop) {
  SOYBEAN_ASSERT(unfinished() > 0);
  const auto slot = static_cast<int>(finished_++ % std::ssize(slot_programs_));
  const int program = slot_programs_[slot];
  threads_.run([&](int worker) {
    workers_[worker]->finish(program, slot);
    reports_[program].add(worker, workers_[worker]->outcome(slot));
  });
  return reports_[program].combine(job(), asks_to_stop());
}

}  // namespace soybean
