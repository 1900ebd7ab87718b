#include "ops/kernels/joined.h"

#include <algorithm>
#include <ranges>

#include "ops/kernels/loops.h"

namespace soybean {
namespace {

/// Its place in the list, or -1.
int place_of(Address address, const std::vector<Address>& list) {
  const auto found = std::ranges::find(list, address);
  return found == list.end() ? -1 : static_cast<int>(found - list.begin());
}

}  // namespace

JoinedOp::JoinedOp(std::vector<Compute> parts) : parts_(std::move(parts)) {
  whole_.tile.type = parts_.front().tile.type;
  for (const Compute& part : std::views::reverse(parts_)) {
    for (size_t i = 0; i < part.outputs.size(); ++i) {
      if (place_of(part.outputs[i], whole_.outputs) >= 0) continue;
      whole_.outputs.push_back(part.outputs[i]);
      whole_.tile.outputs.push_back(part.tile.outputs[i]);
    }
  }
  whole_.in_place.assign(whole_.outputs.size(), -1);
  for (auto part = parts_.begin(); part != parts_.end(); ++part) {
    whole_.flops += part->flops;
    for (size_t i = 0; i < part->inputs.size(); ++i) {
      if (place_of(part->inputs[i], whole_.outputs) >= 0 || place_of(part->inputs[i], whole_.inputs) >= 0) continue;
      whole_.inputs.push_back(part->inputs[i]);
      whole_.tile.inputs.push_back(part->tile.inputs[i]);
      whole_.tile.input_shapes.push_back(part->tile.input_shapes[i]);
    }
    for (size_t i = 0; i < part->in_place.size(); ++i) {
      if (part->in_place[i] < 0) continue;
      const Address over = part->inputs[part->in_place[i]];
      const auto reads = [&](const Compute& later) {
        return std::ranges::count(later.inputs, over.buffer, &Address::buffer) > 0;
      };
      if (std::none_of(part + 1, parts_.end(), reads))
        whole_.in_place[place_of(part->outputs[i], whole_.outputs)] = place_of(over, whole_.inputs);
    }
  }
}

std::optional<Compute> JoinedOp::kernel() const {
  if (std::max(whole_.inputs.size(), whole_.outputs.size()) > kMaxOperands) return std::nullopt;
  Compute kernel = whole_;
  kernel.op = shared_from_this();
  return kernel;
}

JoinedOp::Wiring::Wiring(const Compute& part, const Compute& whole) {
  for (const Address input : part.inputs) {
    const int output = place_of(input, whole.outputs);
    inputs_.push_back(output >= 0 ? kMaxOperands + output : place_of(input, whole.inputs));
  }
  for (const Address output : part.outputs) outputs_.push_back(place_of(output, whole.outputs));
}

Operands JoinedOp::Wiring::operator()(const Operands& whole) const {
  Operands own;
  for (size_t i = 0; i < inputs_.size(); ++i)
    own.inputs[i] = inputs_[i] < kMaxOperands ? whole.inputs[inputs_[i]] : whole.outputs[inputs_[i] - kMaxOperands];
  for (size_t i = 0; i < outputs_.size(); ++i) own.outputs[i] = whole.outputs[outputs_[i]];
  return own;
}

std::string JoinedOp::name() const {
  std::string all;
  for (const Compute& part : parts_) all += (all.empty() ? "" : " + ") + part.op->name();
  return all;
}

Work JoinedOp::work(const Tile& /*tile*/, double /*flops*/, DeviceKind kind) const {
  Work all;
  for (const Compute& part : parts_) {
    const Work own = part.op->work(part.tile, part.flops, kind);
    const Work& larger = own.flops > all.flops ? own : all;
    all = {all.flops + own.flops, all.bytes + own.bytes, std::max(all.workspace, own.workspace), larger.kind,
           larger.outputs};
  }
  return all;
}

std::unique_ptr<Kernel> JoinedOp::cpu_kernel(const Tile& /*tile*/) const {
  return in_turn([](const Compute& part) { return part.op->cpu_kernel(part.tile); });
}

std::unique_ptr<Kernel> JoinedOp::cuda_kernel(const Tile& /*tile*/, CudaContext& context) const {
  return in_turn([&](const Compute& part) { return part.op->cuda_kernel(part.tile, context); });
}

std::unique_ptr<Kernel> JoinedOp::in_turn(const std::function<std::unique_ptr<Kernel>(const Compute&)>& make) const {
  std::vector<std::pair<std::shared_ptr<Kernel>, Wiring>> steps;
  int64_t bytes = 0;
  for (const Compute& part : parts_)
    bytes = std::max(bytes, steps.emplace_back(make(part), Wiring(part, whole_)).first->workspace_bytes());
  const auto run = [steps](const KernelArgs& args) {
    for (const auto& [kernel, wiring] : steps) kernel->run(Loops::with(wiring(args), args));
  };
  return make_kernel(run, bytes);
}

}  // namespace soybean
