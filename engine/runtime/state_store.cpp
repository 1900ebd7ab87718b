#include "engine/runtime/state_store.h"

#include <algorithm>
#include <utility>

#include "engine/core/error.h"
#include "engine/core/parallel.h"

namespace soybean {
namespace {

constexpr int64_t kTypicalElements = 100'000;

void write_part(Worker& worker, const Holding& holding, const ForeignTensor& source) {
  const int index = worker.index();
  const int64_t count = holding.parts[index].count();
  if (count == 0 || holding.borrows(index)) return;
  if (source.gpu >= 0) {
    return static_cast<Accelerator&>(worker.device())
        .copy_with_gpu(source.gpu, source.values + holding.run_of(index).value(), holding.tile(index).bytes,
                       count * kElementBytes, Accelerator::Way::In);
  }
  worker.access_tile(holding.tile(index), count, true, [&](float* values) {
    if (source.values != nullptr) return holding.take_part(index, source.values, values);
    std::fill_n(values, count, 0.0F);
  });
}

/// Returns the source's answer.
bool write_part(Worker& worker, const Holding& holding, const WeightSource& source) {
  const int index = worker.index();
  const auto& [box, part] = holding.parts[index];
  if (holding.parts[index].count() == 0 || holding.borrows(index)) return true;
  Device& device = worker.device();
  if (device.is_host() && !part) return source(holding.shape, box, holding.tile(index));
  std::vector<std::byte> staging(box.volume() * element_bytes(holding.type));
  const ElementPointer values(staging.data(), holding.type);
  const bool is_good = source(holding.shape, box, values);
  device.stream(Lane::Compute)
      .copy(holding.tile(index).bytes, (values + (part ? part->begin : 0)).bytes,
            holding.parts[index].count() * element_bytes(holding.type));
  if (!device.is_host()) device.synchronize();
  return is_good;
}

}  // namespace

std::vector<std::byte*> StateStore::Lease::addresses(int worker, size_t buffers) const {
  std::vector<std::byte*> all(buffers);
  for (const Item& item : items) {
    if (item.buffers[worker] >= 0) all[item.buffers[worker]] = item.holding->tile(worker).bytes;
  }
  return all;
}

const Holding* StateStore::Entry::best() const {
  const Holding* found = nullptr;
  for (const Holding& holding : holdings) {
    if (holding.is_current && (found == nullptr || (holding.is_exact() && !found->is_exact()))) found = &holding;
  }
  return found;
}

const StateStore::Entry& StateStore::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) throw InputError("the model has no tensor '{}'", name);
  return found->second;
}

StateStore::Entry& StateStore::entry(const std::string& name) {
  return const_cast<Entry&>(std::as_const(*this).entry(name));
}

StateStore::Lease StateStore::lease(const Program& program) {
  Lease lease;
  for (KeptTensor& kept : kept_tensors(program)) {
    std::list<Holding>& holdings = entries_[kept.wanted.name].holdings;
    auto found = std::ranges::find_if(holdings, [&](const Holding& held) { return held.lies_like(kept.wanted); });
    if (found == holdings.end()) {
      found = holdings.insert(found, std::move(kept.wanted));
      found->memory.resize(crew_.size());
      if (crew_.shares_memory()) found->share_copies(static_cast<int>(crew_.local().size()));
      unallocated_.push_back(&*found);
    }
    ++found->users;
    lease.items.push_back({&*found, std::move(kept.buffers), kept.is_written});
  }
  return lease;
}

void StateStore::give_back(const Lease& lease) {
  for (const Lease::Item& item : lease.items) --item.holding->users;
}

int64_t StateStore::wanted_bytes(int worker) const {
  int64_t bytes = 0;
  for (const Holding* holding : unallocated_) bytes += holding->bytes(worker);
  return bytes;
}

// Holdings that come together share one allocation, which lasts as long as any of them.
void StateStore::allocate() {
  if (unallocated_.empty()) return;
  // Frozen ones may be read in place, and their own pages are then never touched, if no other shares them.
  std::ranges::stable_partition(unallocated_, &Holding::is_frozen);
  crew_.attempt([&](Worker& worker) {
    const int index = worker.index();
    const std::shared_ptr<std::byte> block = worker.device().allocate(wanted_bytes(index));
    int64_t offset = 0;
    for (Holding* holding : unallocated_)
      holding->memory[index] = {block, block.get() + std::exchange(offset, offset + holding->bytes(index))};
  });
  for (Holding* holding : unallocated_) {
    for (auto worker = static_cast<int>(crew_.local().begin); worker < crew_.local().end; ++worker) {
      if (holding->borrows(worker)) holding->memory[worker] = holding->memory[holding->lenders[worker]];
    }
  }
  unallocated_.clear();
}

void StateStore::tidy() {
  std::erase_if(unallocated_, [](const Holding* holding) { return holding->users == 0; });
  std::list<Holding> unused;
  for (auto& [name, entry] : entries_) {
    const Holding* best = entry.on_host ? nullptr : entry.best();
    for (auto next = entry.holdings.begin(); next != entry.holdings.end();) {
      const auto holding = next++;
      if (holding->users == 0 && &*holding != best) unused.splice(unused.end(), entry.holdings, holding);
    }
  }
  if (unused.empty() || !crew_.is_open()) return;
  crew_.run([&](Worker& worker) {
    for (Holding& holding : unused) holding.memory[worker.index()].reset();
  });
}

void StateStore::vacate() {
  for (auto& [name, entry] : entries_) {
    if (std::ranges::any_of(entry.holdings, [](const Holding& holding) { return holding.users > 0; })) continue;
    if (entry.has_exact() && !entry.is_at_source) entry.on_host = read(name);
    for (Holding& holding : entry.holdings) holding.is_current = false;
  }
  tidy();
}

void StateStore::release(int worker) {
  for (auto& named : entries_) {
    for (Holding& holding : named.second.holdings) holding.memory[worker].reset();
  }
}

void StateStore::refresh(const Lease& lease) {
  // A parameter may be zero while its master is yet to be seen, so none is marked until all have been filled.
  for (const Lease::Item& item : lease.items) {
    Holding& holding = *item.holding;
    if (holding.is_current) continue;
    const Entry& own = entry(holding.name);
    if (own.on_host || own.best() != nullptr) hand_out(holding, read(holding.name));
  }
  for (const Lease::Item& item : lease.items) {
    if (!std::exchange(item.holding->is_current, true) && item.holding->is_exact())
      entry(item.holding->name).on_host.reset();
  }
}

void StateStore::note_run(const Lease& lease) {
  for (const Lease::Item& item : lease.items) {
    if (!item.is_written) continue;
    entry(item.holding->name).has_changed = true;
    entry(item.holding->name).is_lossless = entry(item.holding->name).is_at_source = false;
    for (Holding& holding : entry(item.holding->name).holdings) holding.is_current = false;
  }
  for (const Lease::Item& item : lease.items) item.holding->is_current = true;
}

std::vector<std::string> StateStore::lacking(const Lease& lease) const {
  std::vector<std::string> names;
  for (const Lease::Item& item : lease.items) {
    if (item.holding->is_current) continue;
    const Entry& own = entry(item.holding->name);
    const bool has_it = own.on_host || (item.holding->is_exact() ? own.has_exact() : own.best() != nullptr);
    if (has_it && (own.has_changed || !item.holding->is_frozen)) continue;
    names.push_back(item.holding->name);
  }
  return names;
}

void StateStore::point_at(Holding& holding, std::vector<std::byte*> places) {
  has_moved_ = has_moved_ || places != holding.in_place;
  holding.in_place = std::move(places);
}

void StateStore::hand_out(Holding& holding, const HostTensor& tensor) {
  point_at(holding, {});
  SOYBEAN_ASSERT(!crew_.job().leads() || std::ssize(tensor.values) == volume(holding.shape));
  for (int worker = 0; worker < crew_.size(); ++worker) {
    crew_.hand_out(worker, holding.tile(worker), holding.parts[worker].count(), holding.name,
                   [&](float* values) { holding.take_part(worker, tensor.values.data(), values); });
  }
}

void StateStore::note_written(Entry& entry, const HostTensor* exact) {
  for (Holding& holding : entry.holdings) holding.is_current = true;
  entry.on_host.reset();
  entry.is_lossless = entry.is_at_source = false;
  if (exact == nullptr || entry.has_exact()) return;
  const auto holds_all = [&](const Holding& holding) {
    return holding.is_frozen && with_weight_type(holding.type, [&]<typename T>(T) {
             return std::ranges::all_of(exact->values, [](float x) { return static_cast<float>(T(x)) == x; });
           });
  };
  const bool is_lossless = !entry.holdings.empty() && std::ranges::all_of(entry.holdings, holds_all);
  entry.is_lossless = crew_.job().all_gather(is_lossless ? "yes" : "", "loading the weights").front() == "yes";
  if (!entry.is_lossless) entry.on_host = crew_.job().leads() ? *exact : HostTensor();
}

void StateStore::write(const std::string& name, const HostTensor& tensor) {
  write({{name, {const_cast<float*>(tensor.values.data()), std::ssize(tensor.values)}}});
  note_written(entry(name), &tensor);
}

void StateStore::write_from_leader(const std::string& name, const HostTensor& tensor) {
  for (Holding& holding : entry(name).holdings) hand_out(holding, tensor);
  note_written(entry(name), &tensor);
}

void StateStore::write(const std::map<std::string, ForeignTensor>& tensors) {
  std::vector<std::pair<const Holding*, ForeignTensor>> copies;
  for (const auto& [name, source] : tensors) {
    for (Holding& holding : entry(name).holdings) {
      point_at(holding, {});
      SOYBEAN_ASSERT(source.values == nullptr || source.count == volume(holding.shape));
      copies.emplace_back(&holding, source);
    }
  }
  crew_.run([&](Worker& worker) {
    const auto write_range = [&](Range some) {
      for (int64_t i = some.begin; i < some.end; ++i) write_part(worker, *copies[i].first, copies[i].second);
    };
    // On a CPU, most of the time goes to touching new pages.
    if (crew_.is_on_host()) return parallel_for_balanced(std::ssize(copies), kTypicalElements, write_range);
    write_range({0, std::ssize(copies)});
  });
  for (const auto& named : tensors) note_written(entry(named.first), nullptr);
}

void StateStore::write(const std::map<std::string, WeightSource>& sources,
                       const std::map<std::string, ConstElementPointer>& lent) {
  std::vector<std::pair<Holding*, const WeightSource*>> copies;
  for (const auto& [name, source] : sources) {
    entry(name).on_host.reset();
    for (Holding& holding : entry(name).holdings) {
      holding.is_current = false;
      const bool may_stay = crew_.is_on_host() && lent.contains(name);
      point_at(holding, may_stay ? holding.places_in(lent.at(name), crew_.local()) : std::vector<std::byte*>());
      if (holding.in_place.empty()) copies.emplace_back(&holding, &source);
    }
  }
  crew_.attempt([&](Worker& worker) {
    for (const auto& [holding, source] : copies) {
      if (!write_part(worker, *holding, *source))
        throw InputError("{} cannot be quantised, since it has a value that is not finite", holding->name);
    }
  });
  for (const auto& named : sources) {
    Entry& own = entry(named.first);
    note_written(own, nullptr);
    own.is_at_source = std::ranges::all_of(own.holdings, &Holding::is_frozen);
  }
}

HostTensor StateStore::read(const std::string& name) {
  const Entry& own = entry(name);
  if (own.on_host) return *own.on_host;
  SOYBEAN_ASSERT(!own.holdings.empty());
  const Holding& holding = own.best() != nullptr ? *own.best() : own.holdings.front();
  HostTensor whole = crew_.job().leads() ? HostTensor(holding.shape) : HostTensor();
  for (const int worker : holding.distinct({0, crew_.size()})) {
    crew_.collect(worker, holding.tile(worker), holding.parts[worker].count(), name,
                  [&](const float* values) { holding.put_part(worker, values, whole.values.data()); });
  }
  return whole;
}

bool StateStore::read_own(const std::string& name, ForeignTensor target) {
  const Entry& own = entry(name);
  if (own.on_host) {
    SOYBEAN_ASSERT(target.gpu < 0 && (!crew_.job().leads() || target.count == std::ssize(own.on_host->values)));
    std::ranges::copy(own.on_host->values, target.values);
    return crew_.job().leads();
  }
  const Holding* holding = own.best();
  SOYBEAN_ASSERT(holding != nullptr && target.count == volume(holding->shape));
  if (!holding->is_whole_on(crew_.local())) return false;
  const std::vector<int> workers = holding->distinct(crew_.local());
  if (target.gpu >= 0) {
    crew_.run([&](Worker& worker) {
      const int index = worker.index();
      if (std::ranges::count(workers, index) == 0) return;
      static_cast<Accelerator&>(worker.device())
          .copy_with_gpu(target.gpu, target.values + holding->run_of(index).value(), holding->tile(index).bytes,
                         holding->parts[index].count() * kElementBytes, Accelerator::Way::Out);
    });
    return true;
  }
  for (const int worker : workers) {
    crew_.access(worker, holding->tile(worker), holding->parts[worker].count(), false,
                 [&](const float* values) { holding->put_part(worker, values, target.values); });
  }
  return true;
}

bool StateStore::is_whole_on_every_rank(const std::string& name) const {
  const Entry& own = entry(name);
  if (own.on_host) return crew_.job().size() == 1;
  const int64_t each = crew_.local().size();
  for (int64_t first = 0; first < crew_.size(); first += each) {
    if (own.best() == nullptr || !own.best()->is_whole_on({first, first + each})) return false;
  }
  return true;
}

bool StateStore::is_direct(const std::string& name) const {
  const Entry& own = entry(name);
  return !own.on_host && !crew_.is_on_host() && std::ranges::all_of(own.holdings, [&](const Holding& holding) {
    return std::ranges::all_of(holding.distinct(crew_.local()),
                               [&](int worker) { return holding.run_of(worker).has_value(); });
  });
}

bool StateStore::copies_agree(const std::string& name) {
  for (const Holding& holding : entry(name).holdings) {
    if (!holding.is_current || holding.is_master) continue;
    std::vector<uint64_t> hashes(crew_.size());
    for (auto worker = static_cast<int>(crew_.local().begin); worker < crew_.local().end; ++worker) {
      const int64_t count = holding.parts[worker].count();
      if (count == 0) continue;
      crew_.access(worker, holding.tile(worker), count, false, [&](const float* values) {
        hashes[worker] = std::hash<std::string_view>()({reinterpret_cast<const char*>(values), count * sizeof(float)});
      });
    }
    crew_.job().all_gather(std::as_writable_bytes(std::span(hashes)), "comparing copies");
    std::map<Box, uint64_t> firsts;
    for (int worker = 0; worker < crew_.size(); ++worker) {
      if (firsts.try_emplace(holding.parts[worker].box, hashes[worker]).first->second != hashes[worker]) return false;
    }
  }
  return true;
}

}  // namespace soybean
