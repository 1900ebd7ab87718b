#include "tiling/lower/resharder.h"

#include <algorithm>

#include "engine/core/error.h"

namespace soybean {
namespace {

/// Where `boxes` start, if they lie one after another in the tiles that `tile_of` gives.
template <typename TileOf>
std::optional<Address> single_run(const Boxes& boxes, TileOf tile_of) {
  const Address start = tile_of(boxes.front()).address_of(boxes.front());
  Address next = start;
  for (const Box& box : boxes) {
    const TileAt& tile = tile_of(box);
    if (!tile.box.contains(box) || !tile.box.is_run(box) || tile.address_of(box) != next) return std::nullopt;
    next.element += box.volume();
  }
  return start;
}

}  // namespace

TileAt add_tile(DeviceProgram& program, const std::string& name, Region region, const Box& box, ElementType type) {
  if (box.empty() || program.omitted) return {box, {}};
  program.buffers.push_back({name, region, box.volume(), type});
  return {box, {static_cast<int>(program.buffers.size()) - 1}};
}

Resharder::Resharder(DeviceProgram& program, int device, Transfer transfer, const TileAt& source, Boxes owned,
                     const TileAt& target)
    : program_(program),
      device_(device),
      transfer_(std::move(transfer)),
      owned_(std::move(owned)),
      target_(target),
      holders_{{source.box, source}} {}

const TileAt& Resharder::holder_of(const Box& box) const {
  // Once sums are spreading, the only whole ones outside the target are those that this device made.
  if (settled_ && std::none_of(owned_.begin(), owned_.end(), [&](const Box& own) { return own.contains(box); })) {
    return target_;
  }
  const auto latest =
      std::find_if(holders_.rbegin(), holders_.rend(), [&](const Holder& holder) { return holder.box.contains(box); });
  SOYBEAN_ASSERT(latest != holders_.rend());
  return latest->tile;
}

std::vector<TileAt> Resharder::lay_out(const Boxes& boxes, Address start) {
  std::vector<TileAt> tiles;
  for (const Box& box : boxes) {
    tiles.push_back({box, start});
    start.element += box.volume();
  }
  return tiles;
}

Address Resharder::add_scratch(int64_t count) {
  return add_tile(program_, transfer_.tensor, Region::Scratch, {{0, count}}, transfer_.type).data;
}

Address Resharder::pack(const Boxes& boxes) {
  if (const auto run = single_run(boxes, [&](const Box& box) -> const TileAt& { return holder_of(box); })) return *run;
  const Address start = add_scratch(volume(boxes));
  for (const TileAt& tile : lay_out(boxes, start)) add_step(tile.box, tile, holder_of(tile.box));
  return start;
}

Address Resharder::landing(const Boxes& boxes) {
  const auto run = single_run(boxes, [&](const Box&) -> const TileAt& { return target_; });
  return run ? *run : add_scratch(volume(boxes));
}

void Resharder::unpack(const Boxes& boxes, Address start) {
  if (start.buffer == target_.data.buffer) return;
  for (const TileAt& tile : lay_out(boxes, start)) add_step(tile.box, target_, tile);
}

Boxes Resharder::in_group_order(const Pattern& pattern, const std::map<int, Boxes>& legs, const Boxes& own) const {
  Boxes all;
  for (const int member : pattern.group) {
    const Boxes& boxes = member == device_ ? own : legs.at(member);
    all.insert(all.end(), boxes.begin(), boxes.end());
  }
  return all;
}

bool Resharder::ends_here(const Box& box) const {
  return target_.box.contains(box) && std::find(owned_.begin(), owned_.end(), box) != owned_.end();
}

void Resharder::reduce(const Pattern& pattern) {
  if (pattern.collective) {
    reduce_collectively(pattern);
  } else if (!pattern.sends.empty() || !pattern.receives.empty()) {
    reduce_by_exchange(pattern);
  }
}

void Resharder::reduce_collectively(const Pattern& pattern) {
  const Boxes& own = pattern.receives.begin()->second;
  const Boxes all = in_group_order(pattern, pattern.sends, own);
  const bool everyone = pattern.collective == CollectiveKind::AllReduce;
  const Boxes& sums = everyone ? all : own;
  const Address source = pack(all);
  const Address target =
      everyone || (own.size() == 1 && ends_here(own.front())) ? landing(sums) : add_scratch(volume(own));
  emit(Collective{*pattern.collective, pattern.group, source, target, volume(own)}, name_of(*pattern.collective));
  if (everyone) unpack(all, target);
  for (const TileAt& tile : lay_out(sums, target)) holders_.push_back({tile.box, everyone ? target_ : tile});
}

void Resharder::reduce_by_exchange(const Pattern& pattern) {
  SendRecv exchange;
  for (const auto& [peer, boxes] : pattern.sends) exchange.sends.push_back({peer, pack(boxes), volume(boxes)});
  // Each box's partial sums by device, which is the order they are summed in.
  std::map<Box, std::map<int, TileAt>> partials;
  for (const auto& [peer, boxes] : pattern.receives) {
    exchange.receives.push_back({peer, add_scratch(volume(boxes)), volume(boxes)});
    for (const TileAt& tile : lay_out(boxes, exchange.receives.back().data)) partials[tile.box][peer] = tile;
  }
  emit(std::move(exchange), "send partial sums of");

  for (auto& [box, terms] : partials) {
    // A partial sum that arrived is ours to overwrite, and the first of them is among the first two terms. The target
    // is written last, since it may hold this device's own term.
    const TileAt spare = terms.begin()->second;
    const TileAt sum = ends_here(box) ? target_ : spare;
    terms[device_] = holder_of(box);
    // Rounding the running total to bfloat16 after each term would lose small terms.
    const bool widens = transfer_.type == ElementType::BFloat16 && terms.size() > 2;
    const TileAt partial = widens ? add_tile(program_, transfer_.tensor, Region::Scratch, box) : spare;
    for (auto term = std::next(terms.begin()); term != terms.end(); ++term) {
      add_step(box, std::next(term) == terms.end() ? sum : partial,
               std::prev(term) == terms.begin() ? terms.begin()->second : partial, &term->second);
    }
    holders_.push_back({box, sum});
  }
}

void Resharder::settle(Lane lane) {
  for (const Box& box : owned_) {
    if (!target_.box.contains(box) || holder_of(box).data.buffer == target_.data.buffer) continue;
    add_step(box, target_, holder_of(box));
  }
  settled_ = true;
  flush_steps(lane);
}

void Resharder::spread(const Pattern& pattern) {
  if (pattern.collective) {
    const bool gather = pattern.collective == CollectiveKind::AllGather;
    Boxes own = gather ? pattern.sends.begin()->second : owned_;
    std::erase_if(own, [&](const Box& box) { return !target_.box.contains(box); });
    const Boxes all = in_group_order(pattern, pattern.receives, own);
    const Address target = landing(all);
    const Address source = gather && target.buffer == target_.data.buffer
                               ? target_.address_of(own.front())
                               : pack(gather ? own : in_group_order(pattern, pattern.sends, own));
    emit(Collective{*pattern.collective, pattern.group, source, target, volume(own)}, name_of(*pattern.collective));
    Address start = target;
    for (const int member : pattern.group) {
      if (member != device_) unpack(pattern.receives.at(member), start);
      start.element += volume(own);
    }
  } else if (!pattern.sends.empty() || !pattern.receives.empty()) {
    SendRecv exchange;
    for (const auto& [peer, boxes] : pattern.sends) exchange.sends.push_back({peer, pack(boxes), volume(boxes)});
    for (const auto& [peer, boxes] : pattern.receives)
      exchange.receives.push_back({peer, landing(boxes), volume(boxes)});
    emit(exchange, "send");
    for (const SendRecv::Message& message : exchange.receives) unpack(pattern.receives.at(message.peer), message.data);
  }
  flush_steps();
}

void Resharder::add_step(const Box& box, const TileAt& target, const TileAt& first, const TileAt* second) {
  LocalCopy::Move step{BoxOp::strided(box, target.box, first.box, (second != nullptr ? *second : first).box),
                       target.address_of(box), first.address_of(box),
                       second != nullptr ? second->address_of(box) : Address{}};
  step.op.reduction = transfer_.reduction;
  steps_.steps.push_back(step);
}

void Resharder::flush_steps(Lane lane) {
  if (steps_.steps.empty()) return;
  program_.instructions.push_back(
      {std::exchange(steps_, {}), lane, transfer_.group, "arrange " + transfer_.tensor, -1, transfer_.type});
}

void Resharder::emit(decltype(Instruction::action) action, const char* what) {
  flush_steps();
  program_.instructions.push_back({std::move(action), Lane::Transfer, transfer_.group,
                                   fmt::format("{} {}", what, transfer_.tensor), -1, transfer_.type});
}

}  // namespace soybean
