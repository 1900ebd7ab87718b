#include "engine/runtime/worker.h"

#include <bit>
#include <cstring>

#include "engine/core/error.h"

namespace soybean {
namespace {

int64_t largest_stored(const DeviceProgram& program) {
  int64_t bytes = 0;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.region == Region::Persistent) bytes = std::max(bytes, buffer.bytes());
  }
  return bytes;
}

void fill_memory(Stream& stream, std::byte* memory, int64_t bytes, float value) {
  BoxOp op = BoxOp::run(reinterpret_cast<float*>(memory), bytes / kElementBytes);
  op.fill = value;
  if (bytes > 0) stream.apply(op);
}

}  // namespace

void Worker::Needs::cover(const Needs& other) {
  regions.cover(other.regions);
  workspaces = {std::max(workspaces[0], other.workspaces[0]), std::max(workspaces[1], other.workspaces[1])};
  results = std::max(results, other.results);
  passes = std::max(passes, other.passes);
}

Worker::Worker(Backend& backend, int index, std::optional<Stopwatch> clock)
    : backend_(backend),
      index_(index),
      device_(backend.open(index)),
      slots_(backend.steps_in_flight()),
      boundary_(device_->make_event()),
      clock_(clock),
      origin_(clock ? device_->make_timestamp() : nullptr) {}

void Worker::bind(int number, const Program& program) {
  const DeviceProgram& own = program.devices[index_];
  LoadedProgram& loaded = programs_[number];
  loaded.program = &own;
  loaded.first_samples = program.first_samples;
  loaded.needs.regions.cover(own);
  // The state store has the persistent region.
  loaded.needs.regions.persistent = 0;
  loaded.needs.passes = std::ssize(loaded.first_samples);
  loaded.events.resize(own.instructions.size());
  for (const Instruction& instruction : own.instructions) {
    const BoundInstruction& task = loaded.tasks.emplace_back(own, instruction, *device_, context_, clock_.has_value());
    int64_t& workspace = loaded.needs.workspaces[static_cast<size_t>(instruction.lane)];
    workspace = std::max(workspace, round_up(task.workspace_bytes(), kAlignment));
    if (instruction.wait >= 0) loaded.events[instruction.wait] = device_->make_event();
  }
  for (const Placement& result : own.results) loaded.needs.results += result.box.volume() * kElementBytes;
}

void Worker::connect(const Connections& connections) {
  if (communicator_) return communicator_->extend(connections);
  communicator_ = backend_.connect(index_, *device_, connections);
  context_.communicator = communicator_.get();
}

Worker::Needs Worker::all_needs() const {
  Needs all = size_;
  for (const auto& numbered : programs_) all.cover(numbered.second.needs);
  return all;
}

std::array<int64_t, 3> Worker::block_bytes(const Needs& needs) const {
  return {InputSlots::memory_bytes(*device_, backend_.steps_in_flight(), needs.regions.input, needs.passes),
          needs.workspaces[0] + needs.workspaces[1], needs.regions.transient(0)};
}

int64_t Worker::wanted_bytes() const {
  const std::array<int64_t, 3> bytes = block_bytes(all_needs());
  int64_t wanted = 0;
  for (size_t i = 0; i < arena_.size(); ++i) wanted += bytes[i] - arena_[i].bytes;
  return wanted;
}

void Worker::unsettle() {
  discard_recordings();
  for (auto& numbered : programs_) numbered.second.is_located = false;
  inputs_.reset();
  size_ = {};
}

void Worker::free_arena() {
  unsettle();
  arena_ = {};
}

void Worker::fit_arena() {
  const Needs needs = all_needs();
  if (inputs_ && needs == size_) return;
  unsettle();
  const std::array<int64_t, 3> bytes = block_bytes(needs);
  for (size_t i = 0; i < arena_.size(); ++i) {
    if (arena_[i].memory && arena_[i].bytes == bytes[i]) continue;
    arena_[i] = {};
    arena_[i] = {device_->allocate(std::max(bytes[i], kAlignment)), bytes[i]};
  }
  const auto& [inputs, workspaces, values] = arena_;
  for (Slot& slot : slots_) {
    slot.results = device_->allocate_staging(needs.results);
    slot.outcome.results = reinterpret_cast<const float*>(slot.results.get());
    slot.done = device_->make_event();
  }
  inputs_.emplace(*device_, index_, backend_.steps_in_flight(), needs.regions.input, needs.passes, inputs.memory.get());
  size_ = needs;
  context_.regions = {nullptr, nullptr, values.memory.get() + size_.regions.accumulators, values.memory.get()};
  context_.workspaces = {workspaces.memory.get(), workspaces.memory.get() + size_.workspaces[0]};
}

void Worker::select(const LoadedProgram& loaded, int slot) {
  context_.first_samples = loaded.first_samples;
  context_.stored = loaded.stored;
  inputs_->select(slot, context_);
}

// A GPU loads each kernel on first use, which can wait for the whole device. Once transfers are under way, that
// could mean waiting for a peer that is waiting for us. One spare buffer stands in for all parameters and state.
void Worker::warm_up(int number) {
  if (device_->is_host()) return;
  LoadedProgram& loaded = programs_.at(number);
  const Memory spare = device_->allocate(std::max(largest_stored(*loaded.program), kAlignment));
  loaded.stored.assign(loaded.program->buffers.size(), spare.get());
  select(loaded, 0);
  Stream& stream = device_->stream(Lane::Compute);
  // Another program's inputs would be read as indices.
  const auto clear = [&] {
    for (const Block& block : arena_) fill_memory(stream, block.memory.get(), block.bytes, 0);
    device_->synchronize();
  };
  clear();
  inputs_->warm_up(*loaded.program);
  const std::vector<PassState> first(size_.passes);
  stream.copy(const_cast<PassState*>(context_.on_device), first.data(),
              size_.passes * static_cast<int64_t>(sizeof(PassState)));
  for (BoundInstruction& task : loaded.tasks) {
    task.locate(stream);
    if (!task.instruction().is_transfer()) stream.submit(task);
  }
  poison_scratch();
  clear();
}

void Worker::locate() {
  if (device_->is_host()) return;
  for (auto& numbered : programs_) {
    LoadedProgram& loaded = numbered.second;
    if (std::exchange(loaded.is_located, true)) continue;
    select(loaded, 0);
    for (BoundInstruction& task : loaded.tasks) task.locate(device_->stream(Lane::Compute));
  }
  device_->synchronize();
}

std::string Worker::record() {
  try {
    for (auto& numbered : programs_) {
      LoadedProgram& loaded = numbered.second;
      for (auto slot = static_cast<int>(loaded.recordings.size()); slot < std::ssize(slots_); ++slot) {
        select(loaded, slot);
        communicator_->supervise([&] {
          loaded.recordings.push_back(
              static_cast<Accelerator&>(*device_).record([&] { loaded.recorded_bytes = queue(loaded); }));
        });
      }
    }
  } catch (const RunError& error) {
    return error.what();
  }
  device_->synchronize();
  return "";
}

bool Worker::has_recordings() const {
  return std::ranges::any_of(programs_, [](const auto& numbered) { return !numbered.second.recordings.empty(); });
}

void Worker::discard_recordings() {
  for (auto& numbered : programs_) numbered.second.recordings.clear();
}

void Worker::order(Lane earlier, Lane later) {
  device_->stream(earlier).record(*boundary_);
  device_->stream(later).wait(*boundary_);
}

void Worker::poison_scratch() {
  // Either half of this float is a NaN in bfloat16 too.
  const auto poison = std::bit_cast<float>(0x7fff7fffU);
  Stream& stream = device_->stream(Lane::Compute);
  fill_memory(stream, context_.regions[static_cast<size_t>(Region::Scratch)], size_.regions.scratch, poison);
  fill_memory(stream, context_.workspaces[0], size_.workspaces[0] + size_.workspaces[1], poison);
}

int64_t Worker::queue(LoadedProgram& loaded) {
  const int64_t bytes_before = communicator_->bytes_moved();
  // The memory plan orders one step only, so the lanes part and meet at its ends.
  order(Lane::Compute, Lane::Transfer);
  for (size_t at = 0; at < loaded.tasks.size(); ++at) {
    const Instruction& instruction = loaded.tasks[at].instruction();
    Stream& stream = device_->stream(instruction.lane);
    if (instruction.wait >= 0) stream.wait(*loaded.events[instruction.wait]);
    stream.submit(loaded.tasks[at]);
    if (loaded.events[at]) stream.record(*loaded.events[at]);
  }
  order(Lane::Transfer, Lane::Compute);
  return communicator_->bytes_moved() - bytes_before;
}

void Worker::start(int program, int slot, const StepState& state, int64_t first_sample, const Feed& feed, bool poison) {
  LoadedProgram& loaded = programs_.at(program);
  Slot& current = slots_[slot];
  Stream& compute = device_->stream(Lane::Compute);
  context_.state = state;
  context_.first_sample = first_sample;
  select(loaded, slot);
  const Stopwatch feeding;
  inputs_->load(slot, *loaded.program, context_, feed);
  current.outcome.feed_seconds = feeding.seconds();

  communicator_->supervise([&] {
    if (poison) poison_scratch();
    if (clock_) {
      origin_seconds_ = clock_->seconds();
      origin_->set(compute);
    }
    if (!loaded.recordings.empty()) loaded.recordings[slot]->replay();
    current.outcome.bytes_moved = loaded.recordings.empty() ? queue(loaded) : loaded.recorded_bytes;

    std::byte* host = current.results.get();
    for (const Placement& result : loaded.program->results) {
      if (result.box.empty()) continue;
      compute.copy(host, context_.resolve(*loaded.program, result.data).bytes, result.box.volume() * kElementBytes);
      host += result.box.volume() * kElementBytes;
    }
    compute.record(*current.done);
  });
}

void Worker::finish(int program, int slot) {
  communicator_->await(*slots_[slot].done);
  if (!clock_) return;
  std::vector<Span>& spans = slots_[slot].outcome.spans;
  spans.clear();
  for (const BoundInstruction& task : programs_.at(program).tasks) {
    const Span span = task.span_since(*origin_);
    spans.push_back({origin_seconds_ + span.begin, origin_seconds_ + span.end});
  }
}

ElementPointer Worker::address_of(int program, const Placement& placement) const {
  StepContext context = context_;
  context.stored = programs_.at(program).stored;
  return context.resolve(*programs_.at(program).program, placement.data);
}

void Worker::access_tile(ElementPointer tile, int64_t count, bool writes, FunctionRef<void(float*)> access) {
  // The words of NF4 pass as the floats that have their bits.
  if (tile.type == ElementType::Int32) tile.type = ElementType::Float32;
  if (device_->is_host() && tile.type == ElementType::Float32) return access(tile.as<float>());
  with_weight_type(tile.type, [&]<typename T>(T) {
    const auto move = [&](void* target, const void* source) {
      if (device_->is_host()) return void(std::memcpy(target, source, count * sizeof(T)));
      device_->stream(Lane::Compute).copy(target, source, count * element_bytes(tile.type));
      device_->synchronize();
    };
    std::vector<float> values(count);
    std::vector<T> converted(std::is_same_v<T, float> ? 0 : values.size());
    void* stored = converted.empty() ? static_cast<void*>(values.data()) : converted.data();
    if (!writes) {
      move(stored, tile.bytes);
      std::ranges::transform(converted, values.begin(), [](T value) { return static_cast<float>(value); });
    }
    access(values.data());
    if (!writes) return;
    for (size_t i = 0; i < converted.size(); ++i) converted[i] = T(values[i]);
    move(tile.bytes, stored);
  });
}

void Worker::halt() noexcept {
  // Errors here are not reported: either a step has reported the cause, or the caller has given up on the run.
  const auto succeeds = [](auto action) {
    try {
      action();
      return true;
    } catch (const std::exception&) {
      return false;
    }
  };
  // NCCL waits for the recordings to go before it lets a communicator end.
  discard_recordings();
  if (communicator_) {
    communicator_->halt();
    // A step that was never finished may be waiting for a peer in NCCL, and only this wait has a deadline.
    const bool drained = succeeds([&] {
      for (const Slot& slot : slots_) {
        if (slot.done) communicator_->await(*slot.done);
      }
    });
    if (!drained) backend_.abort();
    communicator_->halt();
  }
  succeeds([&] { device_->synchronize(); });
}

}  // namespace soybean
