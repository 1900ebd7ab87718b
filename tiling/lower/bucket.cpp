#include "tiling/lower/bucket.h"

#include <algorithm>
#include <map>
#include <utility>

#include <fmt/format.h>

namespace soybean {
namespace {

LocalCopy::Move copy_step(Address target, Address source, int64_t count) {
  return {BoxOp::run(nullptr, count), target, source, {}};
}

}  // namespace

std::vector<int> Bucket::sharing_of(const Layout& tiles) {
  std::map<Box, int> firsts;
  std::vector<int> sharing;
  for (int device = 0; device < std::ssize(tiles); ++device) {
    sharing.push_back(tiles[device].empty() ? -1 : firsts.try_emplace(tiles[device], device).first->second);
  }
  return sharing;
}

int64_t Bucket::elements() const {
  int64_t count = 0;
  for (const Member& member : members) count += std::ranges::max(member.tiles, {}, &Box::volume).volume();
  return count;
}

Transfer Bucket::transfer(const char* suffix) const {
  const std::string others = members.size() > 1 ? fmt::format(" and {} more", members.size() - 1) : "";
  return {members.front().name + others + suffix, members.back().group, Reduction::Sum, type};
}

void Bucket::emit_copies(DeviceProgram& program, LocalCopy copies) const {
  if (copies.steps.empty() || program.omitted) return;
  program.instructions.push_back(
      {std::move(copies), Lane::Transfer, transfer().group, "bucket " + transfer().tensor, -1, type});
}

// Devices that share tiles have the same stretch of the flat tensor.
void Bucket::lay_out_flat(Draft& program) {
  int64_t length = 0;
  for (const int first : sharing_of(members.front().tiles)) {
    const auto device = static_cast<int>(flat_.size());
    const int64_t begin = first < 0 || first == device ? length : flat_[first].box[0].begin;
    int64_t end = begin;
    std::vector<Range>& places = places_.emplace_back();
    for (const Member& member : members)
      end = places.emplace_back(Range{end, end + member.values[device].box.volume()}).end;
    length = std::max(length, end);
    flat_.push_back(add_tile(program.devices[device], transfer().tensor, Region::Scratch, {{begin, end}}, type));

    LocalCopy in;
    for (size_t i = 0; i < members.size() && begin < end; ++i) {
      in.steps.push_back(
          copy_step(flat_[device].address_of({places[i]}), members[i].gradient[device].data, places[i].size()));
    }
    emit_copies(program.devices[device], std::move(in));
  }
}

void Bucket::scatter(Draft& program) {
  if (members.size() == 1) {
    Member& only = members.front();
    sum_.emplace(program, only.tiles);
    if (!only.gradient.empty()) only.gradient = sum_->scatter(program, transfer(" gradient"), only.gradient);
    for (const TileAt& slice : only.sharded ? only.values : sum_->slices_of(only.values)) {
      only.shards.push_back(
          {slice.box, {}, slice.data, only.gradient.empty() ? Address() : only.gradient[only.shards.size()].data});
    }
    return;
  }

  lay_out_flat(program);
  sum_.emplace(program, layout_of(flat_));
  const Tiles sums = sum_->scatter(program, transfer(" gradient"), flat_);
  for (size_t device = 0; device < flat_.size(); ++device) {
    for (size_t i = 0; i < members.size(); ++i) {
      const TileAt& tile = members[i].values[device];
      const Range place = places_[device][i];
      const Range own = intersect(place, sum_->slices()[device][0]);
      const Range part = {own.begin - place.begin, own.end - place.begin};
      members[i].shards.push_back(
          {tile.box, part, {tile.data.buffer, tile.data.element + part.begin}, sums[device].address_of({own})});
    }
  }
}

void Bucket::gather(Draft& program) const {
  if (members.front().sharded) return;
  if (members.size() == 1) return sum_->gather(program, transfer(), members.front().values);

  std::vector<LocalCopy> outs(flat_.size());
  for (const int device : program.wanted) {
    LocalCopy in;
    for (size_t i = 0; i < members.size(); ++i) {
      if (!members[i].is_updated) continue;
      const Shard& shard = members[i].shards[device];
      const Range place = places_[device][i];
      const Range own = {place.begin + shard.part->begin, place.begin + shard.part->end};
      if (!own.empty()) in.steps.push_back(copy_step(flat_[device].address_of({own}), shard.values, own.size()));
      if (own.size() == place.size()) continue;
      outs[device].steps.push_back(
          copy_step(members[i].values[device].data, flat_[device].address_of({place}), place.size()));
    }
    emit_copies(program.devices[device], std::move(in));
  }
  sum_->gather(program, transfer(), flat_);
  for (size_t device = 0; device < flat_.size(); ++device)
    emit_copies(program.devices[device], std::move(outs[device]));
}

}  // namespace soybean
