#include "engine/runtime/executor.h"

#include <cstring>
#include <map>
#include <set>

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "engine/runtime/worker.h"

namespace soybean {
namespace {

std::vector<std::vector<int>> collective_groups(const std::vector<Program>& programs) {
  std::set<std::vector<int>> groups;
  for (const Program& program : programs) {
    for (const DeviceProgram& device : program.devices) {
      for (const Instruction& instruction : device.instructions) {
        if (const auto* collective = std::get_if<Collective>(&instruction.action)) groups.insert(collective->group);
      }
    }
  }
  return {groups.begin(), groups.end()};
}

void require_memory(Backend& backend, const std::vector<int64_t>& bytes, const Program& program) {
  try {
    backend.require_memory(bytes);
  } catch (const InputError& error) {
    const std::vector<Buffer>& buffers = program.devices.front().buffers;
    const Buffer& largest = *std::max_element(buffers.begin(), buffers.end(),
                                              [](const Buffer& a, const Buffer& b) { return a.bytes() < b.bytes(); });
    throw InputError("{}; the largest tile is {} of '{}'. Lower --batch, or use a smaller model or more memory.",
                     error.what(), format_bytes(largest.bytes()), largest.name);
  }
}

/// Copies what a device holds of a whole tensor.
void copy_held(const HostTensor& tensor, const Placement& placement, float* held) {
  if (!placement.part) return tensor.read_tile(placement.box, held);
  std::copy_n(tensor.tile(placement.box).begin() + placement.part->begin, placement.count(), held);
}

/// Programs share parameters by address, so each must put them where the fullest does.
bool shares_parameters(const DeviceProgram& first, const DeviceProgram& other) {
  if (other.persistent.size() > first.persistent.size()) return false;
  return std::equal(other.persistent.begin(), other.persistent.end(), first.persistent.begin(),
                    [](const Placement& a, const Placement& b) { return a.name == b.name && a.box == b.box; });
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
      SOYBEAN_ASSERT(shares_parameters(programs_[fullest_].devices[worker], program.devices[worker]));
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
  // Checked twice: a library may choke on a hopeless tile, and only the kernels know their workspace.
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
  require_memory(*backend_, bytes, programs_.front());
  threads_.run([&](int worker) { workers_[worker]->allocate(); });
  const std::vector<std::vector<int>> groups = collective_groups(programs_);
  threads_.run([&](int worker) { workers_[worker]->connect(groups); });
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

const Placement& Executor::find_persistent(int worker, const std::string& name) const {
  for (const Placement& placement : programs_[fullest_].devices[worker].persistent) {
    if (placement.name == name) return placement;
  }
  throw InputError("the model has no tensor '{}'", name);
}

Shape Executor::shape_of(const std::string& name) const { return find_persistent(0, name).shape; }

void Executor::read_tile(int worker, int program, const Placement& placement, FunctionRef<void(float*)> read) {
  SOYBEAN_ASSERT(unfinished() == 0);
  if (placement.count() == 0 || !workers_[worker]) return;
  threads_.run([&](int member) {
    if (member == worker) workers_[worker]->access_tile(program, placement, false, read);
  });
}

void Executor::collect_tile(int worker, int program, const Placement& placement, FunctionRef<void(float*)> read) {
  const auto rank = static_cast<int>(worker / local_workers().size());
  const auto pass = [&](MessageRequest::Way way, int peer, float* tile) {
    job().pass({way, peer, 0, tile, placement.count() * kElementBytes}, fmt::format("collecting '{}'", placement.name));
  };
  if (rank == 0) return read_tile(worker, program, placement, read);
  if (!job().leads())
    return read_tile(worker, program, placement, [&](float* tile) { pass(MessageRequest::Way::Out, 0, tile); });
  std::vector<float> tile(placement.count());
  pass(MessageRequest::Way::In, rank, tile.data());
  if (!tile.empty()) read(tile.data());
}

void Executor::write(const std::string& name, const HostTensor& tensor) {
  SOYBEAN_ASSERT(unfinished() == 0 && tensor.shape == shape_of(name));
  threads_.run([&](int worker) {
    const Placement& placement = find_persistent(worker, name);
    if (placement.count() == 0) return;
    workers_[worker]->access_tile(fullest_, placement, true, [&](float* held) { copy_held(tensor, placement, held); });
  });
}

void Executor::write_from_leader(const std::string& name, const HostTensor& tensor) {
  const std::string activity = fmt::format("handing out '{}'", name);
  if (job().leads()) write(name, tensor);
  for (auto worker = static_cast<int>(local_workers().size()); worker < std::ssize(workers_); ++worker) {
    const Placement& placement = find_persistent(worker, name);
    if (placement.count() == 0 || (!job().leads() && !workers_[worker])) continue;
    std::vector<float> held(placement.count());
    if (job().leads()) {
      copy_held(tensor, placement, held.data());
      job().pass({MessageRequest::Way::Out, static_cast<int>(worker / local_workers().size()), 0, held.data(),
                  placement.count() * kElementBytes},
                 activity);
      continue;
    }
    job().pass({MessageRequest::Way::In, 0, 0, held.data(), placement.count() * kElementBytes}, activity);
    threads_.run([&](int member) {
      if (member == worker)
        workers_[worker]->access_tile(fullest_, placement, true,
                                      [&](float* tile) { std::copy(held.begin(), held.end(), tile); });
    });
  }
}

HostTensor Executor::read(const std::string& name) {
  HostTensor whole = job().leads() ? HostTensor(shape_of(name)) : HostTensor();
  std::set<Box> seen;
  for (int worker = 0; worker < std::ssize(workers_); ++worker) {
    const Placement& placement = find_persistent(worker, name);
    if (!placement.part && !seen.insert(placement.box).second) continue;
    collect_tile(worker, fullest_, placement, [&](const float* held) {
      if (!placement.part) return whole.write_tile(placement.box, held);
      std::vector<float> tile = whole.tile(placement.box);
      std::copy_n(held, placement.count(), tile.begin() + placement.part->begin);
      whole.write_tile(placement.box, tile.data());
    });
  }
  return whole;
}

bool Executor::copies_agree(const std::string& name) {
  std::vector<uint64_t> hashes(workers_.size());
  for (int worker = 0; worker < std::ssize(workers_); ++worker) {
    const Placement& placement = find_persistent(worker, name);
    read_tile(worker, fullest_, placement, [&](const float* tile) {
      hashes[worker] =
          std::hash<std::string_view>()({reinterpret_cast<const char*>(tile), placement.count() * sizeof(float)});
    });
  }
  job().all_gather(std::as_writable_bytes(std::span(hashes)), "comparing copies");
  std::map<Box, uint64_t> firsts;
  for (int worker = 0; worker < std::ssize(workers_); ++worker) {
    if (firsts.try_emplace(find_persistent(worker, name).box, hashes[worker]).first->second != hashes[worker])
      return false;
  }
  return true;
}

Executor::Snapshot Executor::snapshot() {
  SOYBEAN_ASSERT(unfinished() == 0);
  Snapshot tiles(workers_.size());
  threads_.run([&](int worker) {
    for (const Placement& placement : programs_[fullest_].devices[worker].persistent) {
      if (placement.count() == 0) continue;
      workers_[worker]->access_tile(fullest_, placement, false, [&](const float* tile) {
        tiles[worker][placement.name].assign(tile, tile + placement.count());
      });
    }
  });
  return tiles;
}

void Executor::restore(const Snapshot& snapshot) {
  threads_.run([&](int worker) {
    for (const Placement& placement : programs_[fullest_].devices[worker].persistent) {
      const auto stored = snapshot[worker].find(placement.name);
      if (stored == snapshot[worker].end()) continue;
      SOYBEAN_ASSERT(std::ssize(stored->second) == placement.count());
      workers_[worker]->access_tile(fullest_, placement, true,
                                    [&](float* tile) { std::ranges::copy(stored->second, tile); });
    }
  });
}

HostTensor Executor::read_kept(int program, int tensor) {
  HostTensor whole;
  for (int worker = 0; worker < std::ssize(workers_); ++worker) {
    for (const Placement& placement : programs_[program].devices[worker].kept) {
      if (placement.tensor != tensor) continue;
      if (whole.values.empty() && job().leads()) whole = HostTensor(placement.shape);
      collect_tile(worker, program, placement, [&](const float* tile) { whole.add_tile(placement.box, tile); });
    }
  }
  SOYBEAN_ASSERT(!whole.values.empty() || !job().leads());
  return whole;
}

}  // namespace soybean
