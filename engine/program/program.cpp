#include "engine/program/program.h"

#include <set>
#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {

bool LocalCopy::only_copies_runs() const {
  std::set<int> targets;
  for (const Move& step : steps) targets.insert(step.target.buffer);
  return std::ranges::all_of(steps, [&](const Move& step) {
    return step.op.row_count() == 1 && step.first.buffer >= 0 && step.second.buffer < 0 &&
           !targets.contains(step.first.buffer);
  });
}

int64_t Instruction::bytes_sent() const {
  if (const auto* collective = std::get_if<Collective>(&action)) {
    return collective_bytes(collective->kind, std::ssize(collective->group), collective->count, type);
  }
  int64_t count = 0;
  if (const auto* exchange = std::get_if<SendRecv>(&action)) {
    for (const SendRecv::Message& message : exchange->sends) count += message.count;
  }
  return count * element_bytes(type);
}

int64_t DeviceProgram::region_bytes(Region region) const {
  int64_t bytes = 0;
  for (const Buffer& buffer : buffers) {
    if (buffer.region == region) bytes = std::max(bytes, buffer.offset + buffer.bytes());
  }
  return bytes;
}

int64_t DeviceProgram::bytes_sent() const {
  int64_t bytes = 0;
  for (const Instruction& instruction : instructions) bytes += instruction.bytes_sent();
  return bytes;
}

int64_t DeviceProgram::transfers() const { return std::ranges::count_if(instructions, &Instruction::is_transfer); }

int64_t Program::bytes_per_step() const {
  int64_t bytes = 0;
  for (const DeviceProgram& device : devices) bytes += device.bytes_sent();
  return bytes;
}

ArenaSize::ArenaSize(std::span<const Program> programs, int device) {
  for (const Program& program : programs) cover(program.devices[device]);
}

void ArenaSize::cover(const DeviceProgram& program) {
  persistent = std::max(persistent, program.region_bytes(Region::Persistent));
  input = std::max(input, program.region_bytes(Region::Input));
  scratch = std::max(scratch, program.region_bytes(Region::Scratch));
  accumulators = std::max(accumulators, program.region_bytes(Region::Accumulators));
}

void ArenaSize::cover(const ArenaSize& other) {
  persistent = std::max(persistent, other.persistent);
  input = std::max(input, other.input);
  scratch = std::max(scratch, other.scratch);
  accumulators = std::max(accumulators, other.accumulators);
}

std::string to_string(const DeviceProgram& program) {
  std::string text;
  for (size_t i = 0; i < program.instructions.size(); ++i) {
    const Instruction& instruction = program.instructions[i];
    text += fmt::format("{:4} {:8} {}", i, instruction.lane == Lane::Compute ? "compute" : "transfer",
                        printable(instruction.label));
    if (const auto* compute = std::get_if<Compute>(&instruction.action)) {
      text += " -> " + to_string(compute->tile.outputs.front());
    }
    if (instruction.bytes_sent() > 0) text += ", sends " + format_bytes(instruction.bytes_sent());
    if (instruction.pass > 0) text += fmt::format(", micro-batch {}", instruction.pass + 1);
    if (instruction.wait >= 0) text += fmt::format(", after {}", instruction.wait);
    text += '\n';
  }
  return text;
}

}  // namespace soybean
