#include "engine/runtime/worker.h"

#include <limits>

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

int64_t Worker::memory_bytes() const {
  return size_.total(backend_.steps_in_flight()) + workspace_bytes_[0] + workspace_bytes_[1];
}

void Worker::allocate() {
  arena_ = device_->allocate(memory_bytes());
  std::byte* accumulators = arena_.get() + size_.persistent + std::ssize(slots_) * size_.input;
  std::byte* scratch = accumulators + size_.accumulators;
  context_.regions = {arena_.get(), arena_.get() + size_.persistent, scratch, accumulators};
  context_.workspaces = {scratch + size_.scratch, scratch + size_.scratch + workspace_bytes_[0]};
  for (Slot& slot : slots_) {
    if (!device_->is_host()) slot.input_staging = device_->allocate_staging(size_.input);
    slot.results = device_->allocate_staging(result_bytes_);
    slot.outcome.results = reinterpret_cast<const float*>(slot.results.get());
    slot.fed = device_->make_event();
    slot.done = device_->make_event();
  }
  if (!device_->is_host()) warm_up();
}

// A GPU loads each kernel on first use, which can wait for the whole device. Once transfers are under way, that
// could mean waiting for a peer that is waiting for us.
void Worker::warm_up() {
  Stream& stream = device_->stream(Lane::Compute);
  for (LoadedProgram& loaded : programs_) {
    for (BoundInstruction& task : loaded.tasks) {
      if (!task.instruction().is_transfer()) stream.submit(task);
    }
  }
  auto* start = reinterpret_cast<float*>(arena_.get());
  for (const ElementType type : {ElementType::Float32, ElementType::BFloat16, ElementType::Int32, ElementType::UInt8}) {
    const ElementPointer one(arena_.get(), type);
    stream.apply(BoxOp::run(one, 1, one, one));
  }
  stream.apply(BoxOp::run(start, size_.persistent / kElementBytes));
  device_->synchronize();
}

void Worker::connect(const std::vector<std::vector<int>>& groups) {
  communicator_ = backend_.connect(index_, *device_, groups);
  context_.communicator = communicator_.get();
}

void Worker::load_inputs(const DeviceProgram& program, Slot& slot, const Feed& feed) {
  const Stopwatch stopwatch;
  std::byte* region = context_.regions[static_cast<size_t>(Region::Input)];
  std::byte* host = device_->is_host() ? region : slot.input_staging.get();
  for (const Placement& input : program.inputs) {
    const Buffer& buffer = program.buffers[input.data.buffer];
    const ElementPointer tile(host + buffer.offset, buffer.type);
    if (input.constant) {
      std::fill_n(tile.as<float>(), buffer.count, *input.constant);
      continue;
    }
    Box box = input.box;
    box[0] = {box[0].begin + context_.first_sample, box[0].end + context_.first_sample};
    feed.fill(input.name, box, tile);
  }
  slot.outcome.feed_seconds = stopwatch.seconds();
  if (host == region || program.inputs.empty()) return;
  Stream& stream = device_->stream(Lane::Input);
  stream.copy(region, host, program.region_bytes(Region::Input));
  stream.record(*slot.fed);
  device_->stream(Lane::Compute).wait(*slot.fed);
}

void Worker::order(Lane earlier, Lane later) {
  device_->stream(earlier).record(*boundary_);
  device_->stream(later).wait(*boundary_);
}

void Worker::start(int program, int slot, const StepState& state, int64_t first_sample, const Feed& feed, bool poison) {
  LoadedProgram& loaded = programs_[program];
  Slot& current = slots_[slot];
  Stream& compute = device_->stream(Lane::Compute);
  context_.state = state;
  context_.first_sample = first_sample;
  context_.regions[static_cast<size_t>(Region::Input)] = arena_.get() + size_.persistent + slot * size_.input;
  const int64_t bytes_before = communicator_->bytes_moved();

  load_inputs(*loaded.program, current, feed);
  if (poison) {
    BoxOp fill = BoxOp::run(reinterpret_cast<float*>(context_.regions[static_cast<size_t>(Region::Scratch)]),
                            (size_.scratch + workspace_bytes_[0] + workspace_bytes_[1]) / kElementBytes);
    fill.fill = std::numeric_limits<float>::quiet_NaN();
    compute.apply(fill);
  }
  if (clock_) {
    origin_seconds_ = clock_->seconds();
    origin_->set(compute);
  }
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

  std::byte* host = current.results.get();
  for (const Placement& result : loaded.program->results) {
    compute.copy(host, context_.resolve(*loaded.program, result.data).bytes, result.box.volume() * kElementBytes);
    host += result.box.volume() * kElementBytes;
  }
  compute.record(*current.done);
  current.outcome.bytes_moved = communicator_->bytes_moved() - bytes_before;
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
  float* tile = context_.resolve(*programs_[program].program, placement.data).as<float>();
  if (device_->is_host()) return access(tile);
  std::vector<float> host(placement.count());
  if (write) access(host.data());
  device_->stream(Lane::Compute)
      .copy(write ? tile : host.data(), write ? host.data() : tile, std::ssize(host) * kElementBytes);
  device_->synchronize();
  if (!write) access(host.data());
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
  if (communicator_) {
    communicator_->halt();
    // A step that was never finished may be waiting for a peer in NCCL, and only this wait has a deadline.
    const bool drained = succeeds([&] {
      for (const Slot& slot : slots_) communicator_->await(*slot.done);
    });
    if (!drained) backend_.abort();
    communicator_->halt();
  }
  succeeds([&] { device_->synchronize(); });
}

}  // namespace soybean
