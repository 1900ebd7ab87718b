// How an Executor moves parameters, state and kept values between the host and its workers.

#include <algorithm>
#include <set>

#include "engine/core/error.h"
#include "engine/runtime/executor.h"
#include "engine/runtime/worker.h"

namespace soybean {
namespace {

/// Copies what a device holds of a whole tensor.
void copy_held(const HostTensor& tensor, const Placement& placement, float* held) {
  if (!placement.part) return tensor.read_tile(placement.box, held);
  std::copy_n(tensor.tile(placement.box).begin() + placement.part->begin, placement.count(), held);
}

}  // namespace

const Placement& Executor::find_persistent(int worker, const std::string& name) const {
  for (const Placement& placement : programs_[fullest_].devices[worker].persistent) {
    if (placement.name == name) return placement;
  }
  throw InputError("the model has no tensor '{}'", name);
}

bool Executor::holds(const std::string& name) const {
  return std::ranges::count(programs_[fullest_].devices[0].persistent, name, &Placement::name) > 0;
}

bool Executor::is_rounded(const std::string& name) const {
  for (int worker = 0; worker < std::ssize(workers_); ++worker) {
    const int buffer = find_persistent(worker, name).data.buffer;
    if (buffer >= 0) return programs_[fullest_].devices[worker].buffers[buffer].type == ElementType::BFloat16;
  }
  return false;
}

Shape Executor::shape_of(const std::string& name) const { return find_persistent(0, name).shape; }

void Executor::read_tile(int worker, int program, const Placement& placement, FunctionRef<void(float*)> read) {
  SOYBEAN_ASSERT(unfinished() == 0);
  if (placement.count() == 0 || !workers_[worker]) return;
  threads_.run([&](int member) {
    if (member == worker) workers_[worker]->access_tile(program, placement, false, read);
  });
}

void Executor::collect_tile(int worker, int program, const Placement& placement, FunctionRef<void(float*)> read) {
  const auto rank = static_cast<int>(worker / local_workers().size());
  const auto pass = [&](MessageRequest::Way way, int peer, float* tile) {
    job().pass({way, peer, 0, tile, placement.count() * kElementBytes}, fmt::format("collecting '{}'", placement.name));
  };
  if (rank == 0) return read_tile(worker, program, placement, read);
  if (!job().leads())
    return read_tile(worker, program, placement, [&](float* tile) { pass(MessageRequest::Way::Out, 0, tile); });
  std::vector<float> tile(placement.count());
  pass(MessageRequest::Way::In, rank, tile.data());
  if (!tile.empty()) read(tile.data());
}

void Executor::write(const std::string& name, const HostTensor& tensor) {
  SOYBEAN_ASSERT(unfinished() == 0 && tensor.shape == shape_of(name));
  if (holds(master_of(name))) {
    write(master_of(name), tensor);
  } else if (is_rounded(name)) {
    unrounded_[name] = job().leads() ? tensor : HostTensor();
  }
  threads_.run([&](int worker) {
    const Placement& placement = find_persistent(worker, name);
    if (placement.count() == 0) return;
    workers_[worker]->access_tile(fullest_, placement, true, [&](float* held) { copy_held(tensor, placement, held); });
  });
}

void Executor::write_from_leader(const std::string& name, const HostTensor& tensor) {
  if (job().leads()) write(name, tensor);
  hand_out(name, tensor);
  if (holds(master_of(name))) return hand_out(master_of(name), tensor);
  if (is_rounded(name)) unrounded_.try_emplace(name);
}

void Executor::hand_out(const std::string& name, const HostTensor& tensor) {
  const std::string activity = fmt::format("handing out '{}'", name);
  for (auto worker = static_cast<int>(local_workers().size()); worker < std::ssize(workers_); ++worker) {
    const Placement& placement = find_persistent(worker, name);
    if (placement.count() == 0 || (!job().leads() && !workers_[worker])) continue;
    std::vector<float> held(placement.count());
    if (job().leads()) {
      copy_held(tensor, placement, held.data());
      job().pass({MessageRequest::Way::Out, static_cast<int>(worker / local_workers().size()), 0, held.data(),
                  placement.count() * kElementBytes},
                 activity);
      continue;
    }
    job().pass({MessageRequest::Way::In, 0, 0, held.data(), placement.count() * kElementBytes}, activity);
    threads_.run([&](int member) {
      if (member == worker)
        workers_[worker]->access_tile(fullest_, placement, true,
                                      [&](float* tile) { std::copy(held.begin(), held.end(), tile); });
    });
  }
}

HostTensor Executor::read(const std::string& name) {
  if (holds(master_of(name))) return read(master_of(name));
  if (const auto exact = unrounded_.find(name); exact != unrounded_.end()) return exact->second;
  HostTensor whole = job().leads() ? HostTensor(shape_of(name)) : HostTensor();
  std::set<Box> seen;
  for (int worker = 0; worker < std::ssize(workers_); ++worker) {
    const Placement& placement = find_persistent(worker, name);
    if (!placement.part && !seen.insert(placement.box).second) continue;
    collect_tile(worker, fullest_, placement, [&](const float* held) {
      if (!placement.part) return whole.write_tile(placement.box, held);
      std::vector<float> tile = whole.tile(placement.box);
      std::copy_n(held, placement.count(), tile.begin() + placement.part->begin);
      whole.write_tile(placement.box, tile.data());
    });
  }
  return whole;
}

std::vector<Executor::HeldTile> Executor::held_tiles() const {
  std::vector<HeldTile> tiles;
  for (int worker = 0; worker < std::ssize(workers_); ++worker) {
    for (const Placement& placement : programs_[fullest_].devices[worker].persistent) {
      if (workers_[worker] && placement.count() > 0)
        tiles.push_back({worker, placement, workers_[worker]->address_of(fullest_, placement)});
    }
  }
  return tiles;
}

bool Executor::copies_agree(const std::string& name) {
  std::vector<uint64_t> hashes(workers_.size());
  for (int worker = 0; worker < std::ssize(workers_); ++worker) {
    const Placement& placement = find_persistent(worker, name);
    read_tile(worker, fullest_, placement, [&](const float* tile) {
      hashes[worker] =
          std::hash<std::string_view>()({reinterpret_cast<const char*>(tile), placement.count() * sizeof(float)});
    });
  }
  job().all_gather(std::as_writable_bytes(std::span(hashes)), "comparing copies");
  std::map<Box, uint64_t> firsts;
  for (int worker = 0; worker < std::ssize(workers_); ++worker) {
    if (firsts.try_emplace(find_persistent(worker, name).box, hashes[worker]).first->second != hashes[worker])
      return false;
  }
  return true;
}

Executor::Snapshot Executor::snapshot() {
  SOYBEAN_ASSERT(unfinished() == 0);
  Snapshot::Tiles tiles(workers_.size());
  threads_.run([&](int worker) {
    for (const Placement& placement : programs_[fullest_].devices[worker].persistent) {
      if (placement.count() == 0) continue;
      workers_[worker]->access_tile(fullest_, placement, false, [&](const float* tile) {
        tiles[worker][placement.name].assign(tile, tile + placement.count());
      });
    }
  });
  return {std::move(tiles), unrounded_};
}

void Executor::restore(const Snapshot& snapshot) {
  threads_.run([&](int worker) {
    for (const Placement& placement : programs_[fullest_].devices[worker].persistent) {
      const auto stored = snapshot.tiles[worker].find(placement.name);
      if (stored == snapshot.tiles[worker].end()) continue;
      SOYBEAN_ASSERT(std::ssize(stored->second) == placement.count());
      workers_[worker]->access_tile(fullest_, placement, true,
                                    [&](float* tile) { std::ranges::copy(stored->second, tile); });
    }
  });
  // These may be about to train, from master shards that the other executor did not have.
  for (const auto& [name, tensor] : snapshot.unrounded) write_from_leader(name, tensor);
}

HostTensor Executor::read_kept(int program, int tensor, int pass) {
  HostTensor whole;
  for (int worker = 0; worker < std::ssize(workers_); ++worker) {
    for (const Placement& placement : programs_[program].devices[worker].kept) {
      if (placement.tensor != tensor || placement.pass != pass) continue;
      if (whole.values.empty() && job().leads()) whole = HostTensor(placement.shape);
      collect_tile(worker, program, placement, [&](const float* tile) { whole.add_tile(placement.box, tile); });
    }
  }
  SOYBEAN_ASSERT(!whole.values.empty() || !job().leads());
  return whole;
}

}  // namespace soybean
