#include "engine/runtime/worker.h"

#include <bit>
#include <limits>

#include "engine/core/error.h"

namespace soybean {

Worker::Worker(Backend& backend, int index, std::span<const Program> programs, std::optional<Stopwatch> clock)
    : backend_(backend),
      index_(index),
      device_(backend.open(index)),
      size_(programs, index),
      slots_(backend.steps_in_flight()),
      boundary_(device_->make_event()),
      clock_(clock),
      origin_(clock ? device_->make_timestamp() : nullptr),
      programs_(programs.size()) {
  for (size_t i = 0; i < programs.size(); ++i) {
    const DeviceProgram& program = programs[i].devices[index];
    LoadedProgram& loaded = programs_[i];
    loaded.program = &program;
    loaded.first_samples = programs[i].first_samples;
    most_passes_ = std::max(most_passes_, std::ssize(loaded.first_samples));
    loaded.events.resize(program.instructions.size());
    for (const Instruction& instruction : program.instructions) {
      const BoundInstruction& task =
          loaded.tasks.emplace_back(program, instruction, *device_, context_, clock.has_value());
      int64_t& workspace = workspace_bytes_[static_cast<size_t>(instruction.lane)];
      workspace = std::max(workspace, round_up(task.workspace_bytes(), kAlignment));
      if (instruction.wait >= 0) loaded.events[instruction.wait] = device_->make_event();
    }
    int64_t results = 0;
    for (const Placement& result : program.results) results += result.box.volume();
    result_bytes_ = std::max(result_bytes_, results * kElementBytes);
  }
}

int64_t Worker::input_bytes() const {
  return InputSlots::memory_bytes(*device_, backend_.steps_in_flight(), size_.input, most_passes_);
}

int64_t Worker::memory_bytes() const {
  return size_.total(0) + input_bytes() + workspace_bytes_[0] + workspace_bytes_[1];
}

void Worker::allocate() {
  arena_ = device_->allocate(memory_bytes());
  inputs_.emplace(*device_, backend_.steps_in_flight(), size_.input, most_passes_, arena_.get() + size_.persistent);
  std::byte* accumulators = arena_.get() + size_.persistent + input_bytes();
  std::byte* scratch = accumulators + size_.accumulators;
  context_.regions = {arena_.get(), nullptr, scratch, accumulators};
  inputs_->select(0, context_);
  context_.workspaces = {scratch + size_.scratch, scratch + size_.scratch + workspace_bytes_[0]};
  for (Slot& slot : slots_) {
    slot.results = device_->allocate_staging(result_bytes_);
    slot.outcome.results = reinterpret_cast<const float*>(slot.results.get());

    slot.done = device_->make_event();
  }
  if (!device_->is_host()) warm_up();
}

// A GPU loads each kernel on first use, which can wait for the whole device. Once transfers are under way, that
// could mean waiting for a peer that is waiting for us.
void Worker::warm_up() {
  Stream& stream = device_->stream(Lane::Compute);
  for (const LoadedProgram& loaded : programs_) inputs_->warm_up(*loaded.program);
  const std::vector<PassState> first(most_passes_);
  stream.copy(const_cast<PassState*>(context_.on_device), first.data(),
              most_passes_ * static_cast<int64_t>(sizeof(PassState)));
  for (LoadedProgram& loaded : programs_) {
    context_.first_samples = loaded.first_samples;
    for (BoundInstruction& task : loaded.tasks) {
      if (!task.instruction().is_transfer()) stream.submit(task);
    }
  }
  poison_scratch();
  stream.apply(BoxOp::run(reinterpret_cast<float*>(arena_.get()), memory_bytes() / kElementBytes));
  device_->synchronize();
}

void Worker::connect(const Connections& connections) {
  communicator_ = backend_.connect(index_, *device_, connections);
  context_.communicator = communicator_.get();
}

std::string Worker::record() {
  try {
    for (LoadedProgram& loaded : programs_) {
      context_.first_samples = loaded.first_samples;
      for (int slot = 0; slot < std::ssize(slots_); ++slot) {
        inputs_->select(slot, context_);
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

void Worker::discard_recordings() {
  for (LoadedProgram& loaded : programs_) loaded.recordings.clear();
}

void Worker::order(Lane earlier, Lane later) {
  device_->stream(earlier).record(*boundary_);
  device_->stream(later).wait(*boundary_);
}

void Worker::poison_scratch() {
  BoxOp fill = BoxOp::run(reinterpret_cast<float*>(context_.regions[static_cast<size_t>(Region::Scratch)]),
                          (size_.scratch + workspace_bytes_[0] + workspace_bytes_[1]) / kElementBytes);
  // Either half of it is a NaN in bfloat16 too.
  fill.fill = std::bit_cast<float>(0x7fff7fffU);
  device_->stream(Lane::Compute).apply(fill);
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
  LoadedProgram& loaded = programs_[program];
  Slot& current = slots_[slot];
  Stream& compute = device_->stream(Lane::Compute);
  context_.state = state;
  context_.first_sample = first_sample;
  context_.first_samples = loaded.first_samples;
  inputs_->select(slot, context_);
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
  for (const BoundInstruction& task : programs_[program].tasks) {
    const Span span = task.span_since(*origin_);
    spans.push_back({origin_seconds_ + span.begin, origin_seconds_ + span.end});
  }
}

void Worker::access_tile(int program, const Placement& placement, bool write, FunctionRef<void(float*)> access) {
  const ElementPointer tile = address_of(program, placement);
  if (device_->is_host() && tile.type == ElementType::Float32) return access(tile.as<float>());
  with_floating_type(tile.type, [&]<typename T>(T) {
    const auto move = [&](void* target, const void* source) {
      device_->stream(Lane::Compute).copy(target, source, placement.count() * element_bytes(tile.type));
      device_->synchronize();
    };
    std::vector<float> values(placement.count());
    std::vector<T> converted(std::is_same_v<T, float> ? 0 : values.size());
    void* stored = converted.empty() ? static_cast<void*>(values.data()) : converted.data();
    if (!write) {
      move(stored, tile.bytes);
      std::ranges::transform(converted, values.begin(), [](T value) { return static_cast<float>(value); });
    }
    access(values.data());
    if (!write) return;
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
  // NCCL waits for them to go before it lets a communicator end.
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
