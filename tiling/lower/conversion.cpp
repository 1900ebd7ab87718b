#include "tiling/lower/conversion.h"

#include "engine/core/error.h"

namespace soybean {
namespace {

using Stage = RoutePatterns::Rounds;

bool any_legs(const Stage& stage, int device, std::map<int, Boxes> Pattern::*legs) {
  return std::any_of(stage.begin(), stage.end(), [&](const auto& round) { return !(round[device].*legs).empty(); });
}

/// Runs both stages on every device. `in_place` has the spread write into the source.
Tiles move_tiles(Draft& program, const Transfer& transfer, const RoutePatterns& route, const Stage& reduce,
                 const Stage& spread, const Tiles& source, const Layout& layout, bool in_place) {
  Tiles targets;
  targets.reserve(source.size());
  for (int device = 0; device < std::ssize(source); ++device) {
    if (program.devices[device].omitted) {
      targets.push_back({layout[device], {}});
      continue;
    }
    const bool sums = any_legs(reduce, device, &Pattern::receives);
    const bool receives = sums || any_legs(spread, device, &Pattern::receives);
    const bool keeps = in_place || (!receives && source[device].box == layout[device]);
    targets.push_back(
        keeps ? source[device]
              : add_tile(program.devices[device], transfer.tensor, Region::Scratch, layout[device], transfer.type));

    Resharder resharder(program.devices[device], device, transfer, source[device], route.owned[device], targets.back());
    for (const std::vector<Pattern>& round : reduce) resharder.reduce(round[device]);
    resharder.settle(receives ? Lane::Transfer : Lane::Compute);
    for (const std::vector<Pattern>& round : spread) resharder.spread(round[device]);
  }
  return targets;
}

Layout in_order(Layout layout, StorageOrder order) {
  for (Box& box : layout) box = box.in_order(order);
  return layout;
}

}  // namespace

Layout layout_of(const Tiles& tiles) {
  Layout layout;
  layout.reserve(tiles.size());
  for (const TileAt& tile : tiles) layout.push_back(tile.box);
  return layout;
}

bool same_elements(const Layout& a, const Layout& b) { return a == in_order(b, a.front().order()); }

Tiles add_tiles(Draft& program, const std::string& name, Region region, const Layout& layout, ElementType type) {
  Tiles tiles;
  tiles.reserve(layout.size());
  for (const Box& box : layout) tiles.push_back(add_tile(program.devices[tiles.size()], name, region, box, type));
  return tiles;
}

Tiles copy_locally(Draft& program, const Transfer& transfer, const Tiles& source, const Layout& layout) {
  Tiles tiles = source;
  for (size_t device = 0; device < tiles.size(); ++device) {
    const Box& box = layout[device];
    const TileAt& from = source[device];
    const bool casts = from.data.buffer >= 0 && program.devices[device].buffers[from.data.buffer].type != transfer.type;
    if (box == from.box && !casts) continue;
    tiles[device] = add_tile(program.devices[device], transfer.tensor, Region::Scratch, box, transfer.type);
    if (tiles[device].data.buffer < 0) continue;
    const LocalCopy copy{
        {{BoxOp::strided(box, box, from.box, from.box), tiles[device].data, from.address_of(box), {}}}};
    program.devices[device].instructions.push_back(
        {copy, Lane::Compute, transfer.group, (casts ? "cast " : "rearrange ") + transfer.tensor, -1, transfer.type});
  }
  return tiles;
}

Tiles convert(Draft& program, const Transfer& transfer, const Tiles& source, const Layout& layout, ElementType type) {
  // Elements travel in the source's order, and take the reader's once they are there.
  const Layout arriving = in_order(layout, source.front().box.order());
  const RoutePatterns& route = program.route(layout_of(source), arriving, transfer.reduction);
  const Tiles leaving = cast_locally(program, transfer, source);
  const Tiles arrived = move_tiles(program, transfer, route, route.reduce, route.spread, leaving, arriving, false);
  return copy_locally(program, {transfer.tensor, transfer.group, transfer.reduction, type}, arrived, layout);
}

ShardedSum::ShardedSum(const Draft& program, const Layout& parameter)
    : parameter_(parameter), route_(program.route_of_parameter(parameter)) {
  for (size_t device = 0; device < parameter.size(); ++device) {
    const Boxes& owned = route_.owned[device];
    SOYBEAN_ASSERT(owned.size() <= 1);
    slices_.push_back(owned.empty() ? parameter[device].none() : owned.front());
  }
}

bool ShardedSum::is_shared(int device) const {
  return !parameter_[device].empty() && std::ranges::count(parameter_, parameter_[device]) > 1;
}

Tiles ShardedSum::slices_of(const Tiles& parameter) const {
  Tiles tiles;
  for (const Box& slice : slices_) {
    const TileAt& tile = parameter[tiles.size()];
    SOYBEAN_ASSERT(slice.empty() || tile.box.is_run(slice));
    tiles.push_back({slice, slice.empty() ? Address() : tile.address_of(slice)});
  }
  return tiles;
}

Tiles ShardedSum::scatter(Draft& program, const Transfer& transfer, const Tiles& gradient) const {
  SOYBEAN_ASSERT(layout_of(gradient) == parameter_);
  return move_tiles(program, transfer, route_, route_.reduce, {}, gradient, slices_, false);
}

void ShardedSum::gather(Draft& program, const Transfer& transfer, const Tiles& parameter) const {
  move_tiles(program, transfer, route_, {}, route_.spread, parameter, parameter_, true);
}

}  // namespace soybean
