#include "engine/runtime/input_slots.h"

#include <algorithm>
#include <cstring>

#include "engine/core/error.h"

namespace soybean {

namespace {

constexpr int64_t kUpdateBytes = kMostUpdateSettings * sizeof(UpdateSettings);

int64_t pass_state_bytes(const Device& device, int64_t passes) {
  return device.is_host() ? 0 : round_up(kUpdateBytes + passes * static_cast<int64_t>(sizeof(PassState)), kAlignment);
}

}  // namespace

int64_t InputSlots::memory_bytes(const Device& device, int slots, int64_t bytes, int64_t passes) {
  return slots * (bytes + pass_state_bytes(device, passes)) +
         (device.is_host() ? 0 : round_up(bytes / kElementBytes, kAlignment));
}

InputSlots::InputSlots(Device& device, int worker, int slots, int64_t bytes, int64_t passes, std::byte* memory)
    : device_(device),
      worker_(worker),
      bytes_(bytes),
      state_bytes_(pass_state_bytes(device, passes)),
      memory_(memory),
      slots_(slots) {
  if (device.is_host()) return;
  for (Slot& slot : slots_) {
    slot.staging = device.allocate_staging(bytes + state_bytes_);
    slot.fed = device.make_event();
  }
}

void InputSlots::select(int slot, StepContext& context) const {
  context.regions[static_cast<size_t>(Region::Input)] = region(slot);
  if (!device_.is_host()) context.on_device = reinterpret_cast<const PassState*>(region(slot) + bytes_ + kUpdateBytes);
}

void InputSlots::load(int slot, const DeviceProgram& program, StepContext& context, const Feed& feed) {
  Slot& own = slots_[slot];
  const std::pair wanted(&program, context.first_sample);
  if (!feed.repeats() || own.holds != wanted) {
    for (const Placement& input : program.inputs) {
      load_input(slot, input, program.buffers[input.data.buffer],
                 context.first_sample + context.first_samples[input.pass], feed);
    }
  }
  own.holds = feed.repeats() ? std::optional(wanted) : std::nullopt;
  const std::span<const UpdateSettings> updates = feed.updates();
  SOYBEAN_ASSERT(updates.size() <= kMostUpdateSettings);
  if (device_.is_host()) {
    own.updates.assign(updates.begin(), updates.end());
    context.updates = updates.empty() ? nullptr : own.updates.data();
    return;
  }
  Stream& stream = device_.stream(Lane::Input);
  std::ranges::copy(std::as_bytes(updates), own.staging.get() + bytes_);
  stream.copy(region(slot) + bytes_, own.staging.get() + bytes_, static_cast<int64_t>(updates.size_bytes()));
  context.updates = updates.empty() ? nullptr : reinterpret_cast<const UpdateSettings*>(region(slot) + bytes_);
  std::byte* states = own.staging.get() + bytes_ + kUpdateBytes;
  for (size_t i = 0; i < context.first_samples.size(); ++i) {
    const PassState pass{context.state, context.first_sample + context.first_samples[i], context.updates};
    std::memcpy(states + i * sizeof pass, &pass, sizeof pass);
  }
  stream.copy(region(slot) + bytes_ + kUpdateBytes, states,
              std::ssize(context.first_samples) * static_cast<int64_t>(sizeof(PassState)));
  stream.record(*own.fed);
  device_.stream(Lane::Compute).wait(*own.fed);
}

void InputSlots::load_input(int slot, const Placement& input, const Buffer& buffer, int64_t first_sample,
                            const Feed& feed) {
  std::byte* target = region(slot) + buffer.offset;
  const PixelScale* scale = input.constant || device_.is_host() ? nullptr : feed.pixel_scale(input.name);
  const ElementPointer tile(device_.is_host() ? target : slots_[slot].staging.get() + buffer.offset,
                            scale != nullptr ? ElementType::UInt8 : buffer.type);
  if (input.constant) {
    std::fill_n(tile.as<float>(), buffer.count, *input.constant);
  } else {
    const Box box = input.box_from(first_sample);
    if (const void* ready = feed.on_device(worker_, input.name, box))
      return device_.stream(Lane::Input).copy(target, ready, buffer.count * element_bytes(buffer.type));
    feed.fill(input.name, box, tile);
  }
  if (device_.is_host()) return;
  device_.stream(Lane::Input)
      .copy(scale != nullptr ? levels() : target, tile.bytes, buffer.count * element_bytes(tile.type));
  if (scale != nullptr)
    static_cast<Accelerator&>(device_).expand_pixels(levels(), input.box, *scale, reinterpret_cast<float*>(target));
}

void InputSlots::warm_up(const DeviceProgram& program) {
  for (const Placement& input : program.inputs) {
    const Buffer& buffer = program.buffers[input.data.buffer];
    if (buffer.type == ElementType::Float32 && input.box.rank() == 4 && input.shape[1] <= PixelScale::kMostChannels)
      static_cast<Accelerator&>(device_).expand_pixels(levels(), input.box, {},
                                                       reinterpret_cast<float*>(region(0) + buffer.offset));
  }
  device_.synchronize();
}

}  // namespace soybean
