#include "engine/program/fuse.h"

#include <algorithm>
#include <limits>

namespace soybean {
namespace {

class Fusion {
 public:
  explicit Fusion(DeviceProgram& program)
      : program_(program), users_(program.buffers.size()), absorbed_(program.instructions.size()) {
    for (int at = 0; at < std::ssize(program.instructions); ++at) note_uses(at);
    // The host reads these after the last instruction.
    for (const auto* placements : {&program.results, &program.kept}) {
      for (const Placement& placement : *placements) {
        if (placement.data.buffer >= 0) users_[placement.data.buffer].push_back({kHost, false});
      }
    }
  }

  void run() {
    const auto count = static_cast<int>(absorbed_.size());
    for (int at = count - 1; at >= 0; --at) drop_if_unread(at);
    for (int at = 0; at < count; ++at) {
      while (!absorbed_[at] && absorb_reader(at)) {
      }
    }
    for (int at = 0; at < count; ++at) {
      for (int changed = at; changed >= 0;) changed = meet_writers(changed);
    }
    std::vector<Instruction> remaining;
    for (int at = 0; at < count; ++at) {
      if (!absorbed_[at]) remaining.push_back(std::move(program_.instructions[at]));
    }
    program_.instructions = std::move(remaining);
  }

 private:
  static constexpr int kHost = std::numeric_limits<int>::max();

  struct Use {
    int at;
    bool written;
  };

  Compute* kernel_at(int at) const {
    if (at == kHost || absorbed_[at] || program_.instructions[at].lane != Lane::Compute) return nullptr;
    return std::get_if<Compute>(&program_.instructions[at].action);
  }

  void drop_if_unread(int at) {
    const Compute* kernel = kernel_at(at);
    const auto is_unread = [&](Address output) {
      return output.buffer >= 0 && program_.buffers[output.buffer].region == Region::Scratch &&
             users_[output.buffer].size() == 1;
    };
    if (kernel == nullptr || !std::ranges::all_of(kernel->outputs, is_unread)) return;
    for (const Address output : kernel->outputs) program_.buffers[output.buffer].count = 0;
    forget_uses(at);
    absorbed_[at] = true;
  }

  void note_uses(int at) {
    program_.instructions[at].for_each_operand([&](Address address, bool written) {
      users_[address.buffer].push_back({at, written});
    });
  }

  void forget_uses(int at) {
    program_.instructions[at].for_each_operand([&](Address address, bool /*written*/) {
      std::erase_if(users_[address.buffer], [&](const Use& use) { return use.at == at; });
    });
  }

  /// Whether no instruction between the two needs the first to stay where it is.
  bool can_move(int from, int to) const {
    bool free = true;
    program_.instructions[from].for_each_operand([&](Address address, bool written) {
      for (const Use& use : users_[address.buffer])
        free = free && (use.at <= std::min(from, to) || use.at >= std::max(from, to) || (!written && !use.written));
    });
    return free;
  }

  bool absorb_reader(int at) {
    Compute* first = kernel_at(at);
    if (first == nullptr) return false;
    const Address between = first->outputs[0];
    const std::vector<Use>& uses = users_[between.buffer];
    if (program_.buffers[between.buffer].region != Region::Scratch || uses.size() != 2) return false;
    const int later = uses[1].at;
    const Compute* second = kernel_at(later);
    if (second == nullptr || first->inputs.size() + second->inputs.size() > kMaxOperands + 1 || !can_move(later, at))
      return false;
    const auto input =
        static_cast<size_t>(std::find(second->inputs.begin(), second->inputs.end(), between) - second->inputs.begin());
    if (input == second->inputs.size() || second->tile.inputs[input] != first->tile.outputs[0]) return false;
    if (second->tile.type != first->tile.type || (first->outputs.size() > 1 && second->outputs.size() > 1))
      return false;
    const std::shared_ptr<const Op> both = first->op->fused_with(second->op, input);
    if (!both) return false;

    program_.instructions[later].for_each_operand([&](Address address, bool /*written*/) {
      for (Use& use : users_[address.buffer]) use.at = use.at == later ? at : use.at;
    });
    const auto own_inputs = static_cast<int>(first->inputs.size());
    for (size_t i = 0; i < second->inputs.size(); ++i) {
      if (i == input) continue;
      first->inputs.push_back(second->inputs[i]);
      first->tile.inputs.push_back(second->tile.inputs[i]);
      first->tile.input_shapes.push_back(second->tile.input_shapes[i]);
    }
    // The two together work in place only if each does, and not over an input that the second has yet to read.
    const auto is_read_later = [&](int own) {
      return own >= 0 && std::ranges::count(first->inputs, first->inputs[own]) > 1;
    };
    if (second->in_place != std::vector{static_cast<int>(input)} || std::ranges::any_of(first->in_place, is_read_later))
      first->in_place.clear();
    // Only the fused op can say that it works over an input of the second.
    if (first->in_place.empty() && !second->in_place.empty() && second->in_place.front() >= 0) {
      const int over = both->signature().outputs().front().in_place;
      if (over >= own_inputs && !is_read_later(over)) first->in_place = {over};
    }
    first->outputs.erase(first->outputs.begin());
    first->outputs.insert(first->outputs.begin(), second->outputs.begin(), second->outputs.end());
    first->tile.outputs.erase(first->tile.outputs.begin());
    first->tile.outputs.insert(first->tile.outputs.begin(), second->tile.outputs.begin(), second->tile.outputs.end());
    first->flops += second->flops;
    first->op = both;
    program_.instructions[at].label += " + " + second->op->name();
    program_.buffers[between.buffer].count = 0;
    absorbed_[later] = true;
    return true;
  }

  /// The one instruction that writes a scratch buffer, or kHost.
  int writer_of(Address address) const {
    if (address.buffer < 0 || program_.buffers[address.buffer].region != Region::Scratch) return kHost;
    const std::vector<Use>& uses = users_[address.buffer];
    return std::ranges::count_if(uses, &Use::written) == 1 ? std::ranges::find_if(uses, &Use::written)->at : kHost;
  }

  /// Makes one change that a kernel and the writer of one of its inputs offer. Returns where the changed kernel is, or
  /// -1.
  int meet_writers(int at) {
    const Compute* later = kernel_at(at);
    if (later == nullptr) return -1;
    for (const Address input : later->inputs) {
      const int writer = writer_of(input);
      const Compute* earlier = kernel_at(writer);
      if (earlier == nullptr || earlier->tile.type != later->tile.type) continue;
      for (const Compute* kernel : {later, earlier}) {
        const auto* op = dynamic_cast<const JoiningOp*>(kernel->op.get());
        if (op == nullptr) continue;
        if (join(*op, writer, at)) return absorbed_[at] ? writer : at;
        if (bypass(*op, writer, at)) return at;
      }
    }
    return -1;
  }

  bool join(const JoiningOp& op, int earlier, int later) {
    const std::vector<Address> outputs = kernel_at(earlier)->outputs;
    const auto is_passed_on = [&](Address output) {
      return writer_of(output) == earlier && std::ranges::all_of(users_[output.buffer], [&](const Use& use) {
               return use.at == earlier || use.at == later;
             });
    };
    std::optional<Compute> both =
        op.join(*kernel_at(earlier), *kernel_at(later), std::ranges::all_of(outputs, is_passed_on));
    if (!both) return false;
    const auto [stays, moves] = can_move(later, earlier) ? std::pair(earlier, later) : std::pair(later, earlier);
    if (!can_move(moves, stays)) return false;
    program_.instructions[stays].label = program_.instructions[earlier].label + " + " + kernel_at(later)->op->name();
    program_.instructions[stays].group = program_.instructions[earlier].group;
    forget_uses(moves);
    absorbed_[moves] = true;
    replace(stays, std::move(*both));
    for (const Address output : outputs) {
      if (users_[output.buffer].empty()) program_.buffers[output.buffer].count = 0;
    }
    return true;
  }

  bool bypass(const JoiningOp& op, int earlier, int later) {
    std::optional<Compute> direct = op.bypass(*kernel_at(earlier), *kernel_at(later));
    const auto stays_as_it_is = [&](Address input) {
      return std::ranges::none_of(users_[input.buffer],
                                  [&](const Use& use) { return use.written && use.at > earlier; });
    };
    if (!direct || !std::ranges::all_of(kernel_at(earlier)->inputs, stays_as_it_is)) return false;
    replace(later, std::move(*direct));
    drop_if_unread(earlier);
    return true;
  }

  void replace(int at, Compute kernel) {
    forget_uses(at);
    program_.instructions[at].action = std::move(kernel);
    note_uses(at);
  }

  DeviceProgram& program_;
  /// The uses of each buffer.
  std::vector<std::vector<Use>> users_;
  std::vector<bool> absorbed_;
};

}  // namespace

void fuse(DeviceProgram& program) { Fusion(program).run(); }

}  // namespace soybean
