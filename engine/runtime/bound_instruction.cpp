#include "engine/runtime/bound_instruction.h"

#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {

ElementPointer StepContext::resolve(const DeviceProgram& program, Address address) const {
  if (address.buffer < 0) return nullptr;
  const Buffer& buffer = program.buffers[address.buffer];
  std::byte* first = buffer.region == Region::Persistent ? stored[address.buffer]
                                                         : regions[static_cast<size_t>(buffer.region)] + buffer.offset;
  return ElementPointer(first, buffer.type) + address.element;
}

BoundInstruction::BoundInstruction(const DeviceProgram& program, const Instruction& instruction, Device& device,
                                   const StepContext& context, bool timed)
    : program_(program), instruction_(instruction), context_(context) {
  if (timed) {
    begin_ = device.make_timestamp();
    end_ = device.make_timestamp();
  }
  if (const auto* batch = std::get_if<ComputeBatch>(&instruction.action); batch != nullptr && !device.is_host()) {
    batch_kernel_ = dynamic_cast<const BatchOp&>(*batch->parts.front().op).cuda_batch_kernel(batch->parts, device);
  } else if (!instruction.kernels().empty()) {
    try {
      for (const Compute& compute : instruction.kernels())
        kernels_.push_back(device.make_kernel(*compute.op, compute.tile));
    } catch (const InputError& error) {
      throw InputError("{}: {}", printable(instruction.label), error.what());
    }
  } else if (const auto* copy = std::get_if<LocalCopy>(&instruction.action)) {
    if (copy->only_copies_runs()) runs_.resize(copy->steps.size());
  } else if (const auto* exchange = std::get_if<SendRecv>(&instruction.action)) {
    sends_.resize(exchange->sends.size());
    receives_.resize(exchange->receives.size());
  }
}

void BoundInstruction::locate(Stream& stream) {
  if (!batch_kernel_) return;
  std::vector<KernelArgs> parts;
  for (const Compute& part : instruction_.kernels()) parts.push_back(arguments(part, stream));
  batch_kernel_->locate(parts);
}

void BoundInstruction::run(Stream& stream) {
  if (begin_) begin_->set(stream);
  try {
    std::visit([&](const auto& action) { perform(action, stream); }, instruction_.action);
  } catch (const Stalled& stalled) {
    throw stalled.during(fmt::format("'{}' of step {}", instruction_.label, context_.state.step));
  }
  if (end_) end_->set(stream);
}

KernelArgs BoundInstruction::arguments(const Compute& compute, Stream& stream) const {
  KernelArgs args;
  for (size_t i = 0; i < compute.inputs.size(); ++i) args.inputs[i] = resolve(compute.inputs[i]).as<float>();
  for (size_t i = 0; i < compute.outputs.size(); ++i) args.outputs[i] = resolve(compute.outputs[i]).as<float>();
  args.workspace = context_.workspaces[static_cast<size_t>(instruction_.lane)];
  args.state = context_.state;
  args.first_sample = context_.first_sample + context_.first_samples[instruction_.pass];
  args.stream = &stream;
  args.updates = context_.updates;
  args.on_device = context_.on_device != nullptr ? context_.on_device + instruction_.pass : nullptr;
  return args;
}

void BoundInstruction::perform(const Compute& compute, Stream& stream) {
  kernels_.front()->run(arguments(compute, stream));
}

void BoundInstruction::perform(const ComputeBatch& batch, Stream& stream) {
  for (size_t i = 0; i < kernels_.size(); ++i) kernels_[i]->run(arguments(batch.parts[i], stream));
  if (batch_kernel_) batch_kernel_->run(context_.on_device + instruction_.pass, stream);
}

void BoundInstruction::perform(const LocalCopy& copy, Stream& stream) {
  const auto resolved = [&](const LocalCopy::Move& step) {
    BoxOp op = step.op;
    op.target = resolve(step.target);
    op.first = resolve(step.first);
    op.second = resolve(step.second);
    return op;
  };
  if (runs_.empty()) {
    for (const LocalCopy::Move& step : copy.steps) stream.apply(resolved(step));
    return;
  }
  std::ranges::transform(copy.steps, runs_.begin(), resolved);
  stream.copy_runs(runs_);
}

void BoundInstruction::perform(const Collective& collective, Stream& stream) {
  context_.communicator->collective(collective.kind, collective.group, resolve(collective.source),
                                    resolve(collective.target), collective.count, stream);
}

void BoundInstruction::perform(const SendRecv& exchange, Stream& stream) {
  const auto resolved = [&](const SendRecv::Message& message) {
    return Message{message.peer, resolve(message.data), message.count};
  };
  std::transform(exchange.sends.begin(), exchange.sends.end(), sends_.begin(), resolved);
  std::transform(exchange.receives.begin(), exchange.receives.end(), receives_.begin(), resolved);
  context_.communicator->exchange(sends_, receives_, stream);
}

}  // namespace soybean
