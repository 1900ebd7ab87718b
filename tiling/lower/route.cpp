#include "tiling/lower/route.h"

#include <algorithm>
#include <iterator>
#include <map>

#include "engine/core/error.h"

namespace soybean {
namespace {

/// Device numbers, in rising order.
using Devices = std::vector<int>;

struct Piece {
  int device;
  Box box;
};

/// How the partial sums of a box are added up into pieces on its owners. Run backwards, it spreads the pieces as
/// copies.
struct Tree {
  std::vector<Round> rounds;
  std::vector<Piece> pieces;
};

/// The cut sums each set of holders that only it parts onto one of them. A cut that parts the owners also shares
/// the box among its sides, which makes a reduce-scatter of it.
void grow(Tree& tree, const Cuts& cuts, const Shares& shares, const Box& box, const Devices& holders,
          const Devices& owners, int cut, size_t round) {
  if (holders.size() == 1) return tree.pieces.push_back({holders.front(), box});
  std::map<int, Devices> sides;
  for (const int owner : owners) sides[coordinate(cuts, owner, cut)].push_back(owner);
  std::map<int, Devices> sets;
  for (const int holder : holders) sets[holder / cut_stride(cuts, cut - 1)].push_back(holder);

  int64_t position = 0;
  for (const auto& entry : sides) {
    const int side = entry.first;
    const Box part = sides.size() == 1                              ? box
                     : ratio_at(shares, cut).size() == sides.size() ? box.part_in_ratio(side, shares[cut])
                                                                    : box.part(position++, std::ssize(sides));
    if (part.empty()) continue;
    Devices keepers;
    for (const auto& [prefix, set] : sets) {
      const auto on_side =
          std::find_if(set.begin(), set.end(), [&](int d) { return coordinate(cuts, d, cut) == side; });
      keepers.push_back(on_side != set.end() ? *on_side : set.front());
      for (const int holder : set) {
        if (holder == keepers.back()) continue;
        if (tree.rounds.size() <= round) tree.rounds.resize(round + 1);
        tree.rounds[round].push_back({holder, keepers.back(), part});
      }
    }
    grow(tree, cuts, shares, part, keepers, entry.second, cut - 1, round + (keepers.size() < holders.size() ? 1 : 0));
  }
}

Tree make_tree(const Cuts& cuts, const Shares& shares, const Box& box, const Devices& holders, const Devices& owners) {
  Tree tree;
  grow(tree, cuts, shares, box, holders, owners, static_cast<int>(cuts.size()) - 1, 0);
  return tree;
}

/// The members of `a` and of `b` in the smallest block of neighbouring devices that has some of both.
std::pair<Devices, Devices> nearest(const Cuts& cuts, const Devices& a, const Devices& b) {
  for (int cut = static_cast<int>(cuts.size()) - 1;; --cut) {
    const int block = cut_stride(cuts, cut - 1);
    for (const int device : a) {
      const auto within = [&](const Devices& devices) {
        const int first = device / block * block;
        return Devices(std::lower_bound(devices.begin(), devices.end(), first),
                       std::lower_bound(devices.begin(), devices.end(), first + block));
      };
      if (!within(b).empty()) return {within(a), within(b)};
    }
  }
}

void add_hop(std::vector<Round>& rounds, size_t round, const Hop& hop) {
  if (rounds.size() <= round) rounds.resize(round + 1);
  rounds[round].push_back(hop);
}

/// Routes a cell: a box whose elements are all held by the same devices and needed by the same devices.
void route_cell(Route& route, const Cuts& cuts, const Shares& shares, const Box& cell, const Devices& holders,
                const Devices& needers) {
  SOYBEAN_ASSERT(!holders.empty() && !needers.empty());
  Devices both;
  std::set_intersection(holders.begin(), holders.end(), needers.begin(), needers.end(), std::back_inserter(both));
  const auto [summers, spreaders] = both.empty() ? nearest(cuts, holders, needers) : std::pair(both, both);

  const Tree sums = make_tree(cuts, shares, cell, holders, summers);
  for (size_t round = 0; round < sums.rounds.size(); ++round) {
    for (const Hop& hop : sums.rounds[round]) add_hop(route.reduce, round, hop);
  }
  for (const Piece& piece : sums.pieces) route.owned[piece.device].push_back(piece.box);

  const Tree copies = make_tree(cuts, shares, cell, needers, spreaders);
  size_t round = 0;
  if (both.empty()) {
    for (const Piece& from : sums.pieces) {
      for (const Piece& to : copies.pieces) {
        const Box shared = intersect(from.box, to.box);
        if (!shared.empty()) add_hop(route.spread, round, {from.device, to.device, shared});
      }
    }
    ++round;
  }
  for (auto hops = copies.rounds.rbegin(); hops != copies.rounds.rend(); ++hops, ++round) {
    for (const Hop& hop : *hops) add_hop(route.spread, round, {hop.to, hop.from, hop.box});
  }
}

/// Cuts `cell` at every edge of the holders' and needers' boxes, one dimension after another in storage order.
void route_cells(Route& route, const Cuts& cuts, const Shares& shares, const Layout& partials, const Layout& copies,
                 Box cell, int position, const Devices& holders, const Devices& needers) {
  if (position == cell.rank()) return route_cell(route, cuts, shares, cell, holders, needers);
  const int dim = cell.dim_at(position);
  std::vector<int64_t> edges;
  for (const int device : holders) edges.insert(edges.end(), {partials[device][dim].begin, partials[device][dim].end});
  for (const int device : needers) edges.insert(edges.end(), {copies[device][dim].begin, copies[device][dim].end});
  std::sort(edges.begin(), edges.end());
  edges.erase(std::unique(edges.begin(), edges.end()), edges.end());
  for (size_t i = 0; i + 1 < edges.size(); ++i) {
    cell[dim] = {edges[i], edges[i + 1]};
    const auto covering = [&](const Layout& layout, Devices devices) {
      std::erase_if(devices, [&](int device) { return intersect(layout[device][dim], cell[dim]).empty(); });
      return devices;
    };
    route_cells(route, cuts, shares, partials, copies, cell, position + 1, covering(partials, holders),
                covering(copies, needers));
  }
}

Devices occupied(const Layout& layout) {
  Devices devices;
  for (int device = 0; device < std::ssize(layout); ++device) {
    if (!layout[device].empty()) devices.push_back(device);
  }
  return devices;
}

}  // namespace

Route find_route(const Layout& partials, const Layout& copies, const Cuts& cuts, const Shares& shares) {
  Route route;
  route.owned.resize(partials.size());
  const Devices holders = occupied(partials);
  route_cells(route, cuts, shares, partials, copies, partials[holders.at(0)], 0, holders, occupied(copies));
  return route;
}

}  // namespace soybean
