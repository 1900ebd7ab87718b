// The state store's calls by which each rank reads or writes its own pieces of a tensor.

#include <algorithm>

#include "engine/core/error.h"
#include "engine/core/random.h"
#include "engine/runtime/state_store.h"

namespace soybean {
namespace {

/// Adds the boxes that make up `elements` of a tile, each of them a run. The tile's extents are 1 before `position`.
void add_runs(const Box& tile, Range elements, int position, std::vector<Box>& runs) {
  if (elements.empty()) return;
  if (elements.size() == tile.volume()) return runs.push_back(tile);
  const int dim = tile.dim_at(position);
  const int64_t stride = tile.volume() / tile.size(dim);
  for (int64_t at = elements.begin; at < elements.end;) {
    const int64_t slice = at / stride;
    const int64_t slices = at % stride == 0 ? std::max<int64_t>((elements.end - at) / stride, 1) : 1;
    const int64_t end = std::min(elements.end, (slice + slices) * stride);
    Box part = tile;
    part[dim] = {tile[dim].begin + slice, tile[dim].begin + slice + slices};
    add_runs(part, {at - slice * stride, end - slice * stride}, position + 1, runs);
    at = end;
  }
}

/// A worker's part as boxes, in the order in which they follow each other in its memory.
std::vector<Box> runs_of(const Holding::Part& own) {
  std::vector<Box> runs;
  add_runs(own.box, own.part.value_or(Range{0, own.box.volume()}), 0, runs);
  return runs;
}

/// The workers whose parts are one rank's share of a tensor.
struct RankShare {
  std::vector<int> workers;
  bool is_whole = false;
};

RankShare share_of_rank(const Holding& holding, const Crew& crew) {
  const Job& job = crew.job();
  std::vector<int> having_all;
  for (int rank = 0; rank < job.size(); ++rank) {
    const int64_t each = crew.local().size();
    if (holding.is_whole_on({rank * each, (rank + 1) * each})) having_all.push_back(rank);
  }
  // Tensors of which ranks have copies are spread over those ranks.
  if (!having_all.empty()) {
    if (having_all[Random(Random::hash(holding.name)).below(0, std::ssize(having_all))] != job.rank()) return {};
    return {holding.distinct(crew.local()), true};
  }
  SOYBEAN_ASSERT(holding.is_whole_on({0, crew.size()}));
  std::vector<int> workers = holding.distinct({0, crew.size()});
  std::erase_if(workers, [&](int worker) { return crew.rank_of(worker) != job.rank(); });
  return {workers};
}

}  // namespace

bool StateStore::holds(const std::string& name, const Shape& shape) const {
  const auto found = entries_.find(name);
  return found != entries_.end() &&
         std::ranges::all_of(found->second.holdings, [&](const Holding& holding) { return holding.shape == shape; });
}

bool StateStore::has_exact(const std::string& name) const { return entry(name).on_host || entry(name).has_exact(); }

std::vector<Box> StateStore::own_pieces(const std::string& name) const {
  const Entry& own = entry(name);
  std::vector<Box> pieces;
  if (own.on_host) {
    if (crew_.job().leads()) pieces.emplace_back(own.on_host->shape, StorageOrder::RowMajor);
    return pieces;
  }
  SOYBEAN_ASSERT(own.has_exact());
  const Holding& holding = *own.best();
  const RankShare share = share_of_rank(holding, crew_);
  if (share.is_whole) return {Box(holding.shape, StorageOrder::RowMajor)};
  for (const int worker : share.workers) {
    for (const Box& run : runs_of(holding.parts[worker])) pieces.push_back(run.in_order(StorageOrder::RowMajor));
  }
  return pieces;
}

std::vector<HostTensor> StateStore::read_own_pieces(const std::string& name, std::vector<HostTensor> spare) {
  const Entry& own = entry(name);
  std::vector<HostTensor> pieces;
  if (own.on_host) {
    if (crew_.job().leads()) pieces.push_back(*own.on_host);
    return pieces;
  }
  SOYBEAN_ASSERT(own.has_exact());
  const Holding& holding = *own.best();
  const RankShare share = share_of_rank(holding, crew_);
  const bool joins = share.is_whole && share.workers.size() != 1;
  const auto add_piece = [&](const Shape& shape) -> HostTensor& {
    HostTensor& piece =
        pieces.emplace_back(pieces.size() < spare.size() ? std::move(spare[pieces.size()]) : HostTensor());
    piece.shape = shape;
    piece.values.resize(volume(shape));
    return piece;
  };
  if (joins) add_piece(holding.shape);
  for (const int worker : share.workers) {
    crew_.access(worker, holding.tile(worker), holding.parts[worker].count(), false, [&](const float* values) {
      for (const Box& run : runs_of(holding.parts[worker])) {
        if (joins) {
          pieces.back().write_tile(run, values);
        } else if (run.order() != StorageOrder::RowMajor) {
          add_piece(run.shape()).write_tile(Box(run.shape(), run.order()), values);
        } else {
          std::copy_n(values, run.volume(), add_piece(run.shape()).values.data());
        }
        values += run.volume();
      }
    });
  }
  return pieces;
}

bool StateStore::write_pieces(const std::string& name, const Shape& shape, FunctionRef<HostTensor(const Box&)> read) {
  Entry& own = entries_[name];
  if (!holds(name, shape)) return false;
  for (Holding& holding : own.holdings) {
    point_at(holding, {});
    for (auto worker = static_cast<int>(crew_.local().begin); worker < crew_.local().end; ++worker) {
      if (holding.parts[worker].count() == 0) continue;
      crew_.access(worker, holding.tile(worker), holding.parts[worker].count(), true, [&](float* values) {
        for (const Box& run : runs_of(holding.parts[worker])) {
          read(run.in_order(StorageOrder::RowMajor)).read_tile(Box(run.shape(), run.order()), values);
          values += run.volume();
        }
      });
    }
  }
  note_written(own, nullptr);
  own.has_changed = true;
  if (!own.has_exact()) own.on_host = crew_.job().leads() ? read(Box(shape, StorageOrder::RowMajor)) : HostTensor();
  return true;
}

}  // namespace soybean
