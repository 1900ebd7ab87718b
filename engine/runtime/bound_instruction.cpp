#include "engine/runtime/bound_instruction.h"

#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {

ElementPointer StepContext::resolve(const DeviceProgram& program, Address address) const {
  if (address.buffer < 0) return nullptr;
  const Buffer& buffer = program.buffers[address.buffer];
  return ElementPointer(regions[static_cast<size_t>(buffer.region)] + buffer.offset, buffer.type) + address.element;
}

BoundInstruction::BoundInstruction(const DeviceProgram& program, const Instruction& instruction, Device& device,
                                   const StepContext& context, bool timed)
    : program_(program), instruction_(instruction), context_(context) {
  if (timed) {
    begin_ = device.make_timestamp();
    end_ = device.make_timestamp();
  }
  if (const auto* compute = std::get_if<Compute>(&instruction.action)) {
    try {
      kernel_ = device.make_kernel(*compute->op, compute->tile);
    } catch (const InputError& error) {
      throw InputError("{}: {}", printable(instruction.label), error.what());
    }
  } else if (const auto* exchange = std::get_if<SendRecv>(&instruction.action)) {
    sends_.resize(exchange->sends.size());
    receives_.resize(exchange->receives.size());
  }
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

void BoundInstruction::perform(const Compute& compute, Stream& stream) {
  KernelArgs args;
  for (size_t i = 0; i < compute.inputs.size(); ++i) args.inputs[i] = resolve(compute.inputs[i]).as<float>();
  for (size_t i = 0; i < compute.outputs.size(); ++i) args.outputs[i] = resolve(compute.outputs[i]).as<float>();
  args.workspace = context_.workspaces[static_cast<size_t>(instruction_.lane)];
  args.state = context_.state;
  args.first_sample = context_.first_sample;
  args.stream = &stream;
  kernel_->run(args);
}

void BoundInstruction::perform(const LocalCopy& copy, Stream& stream) {
  for (const LocalCopy::Step& step : copy.steps) {
    BoxOp op = step.op;
    op.target = resolve(step.target);
    op.first = resolve(step.first);
    op.second = resolve(step.second);
    stream.apply(op);
  }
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
