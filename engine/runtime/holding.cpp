#include "engine/runtime/holding.h"

#include <algorithm>
#include <map>
#include <set>

#include "engine/core/host_tensor.h"

namespace soybean {

void Holding::share_copies(int workers_in_rank) {
  for (int worker = 0; is_frozen && worker < std::ssize(parts); ++worker) {
    const auto first = parts.begin() + (worker - worker % workers_in_rank);
    lenders.push_back(static_cast<int>(std::find(first, parts.end(), parts[worker]) - parts.begin()));
  }
}

void Holding::take_part(int worker, const float* whole, float* values) const {
  const auto& [box, part] = parts[worker];
  if (!part) return copy_to_tile(shape, whole, box, values);
  std::vector<float> all(box.volume());
  copy_to_tile(shape, whole, box, all.data());
  std::copy_n(all.begin() + part->begin, part->size(), values);
}

void Holding::put_part(int worker, const float* values, float* whole) const {
  const auto& [box, part] = parts[worker];
  if (!part) return copy_from_tile(shape, whole, box, values);
  std::vector<float> all(box.volume());
  copy_to_tile(shape, whole, box, all.data());
  std::copy_n(values, part->size(), all.begin() + part->begin);
  copy_from_tile(shape, whole, box, all.data());
}

std::optional<int64_t> Holding::run_of(int worker) const {
  const auto& [box, part] = parts[worker];
  const Box whole(shape, StorageOrder::RowMajor);
  if (!is_exact() || box.order() != StorageOrder::RowMajor || !whole.is_run(box)) return std::nullopt;
  return whole.offset_of(box) + (part ? part->begin : 0);
}

std::vector<std::byte*> Holding::places_in(ConstElementPointer whole, Range workers) const {
  if (!is_frozen || whole.type != type) return {};
  const Box all(shape, StorageOrder::RowMajor);
  std::vector<std::byte*> places(parts.size());
  for (int64_t worker = workers.begin; worker < workers.end; ++worker) {
    const auto& [box, part] = parts[worker];
    if (parts[worker].count() == 0) continue;
    if (box.order() != StorageOrder::RowMajor || !all.is_run(box)) return {};
    places[worker] = const_cast<std::byte*>((whole + all.offset_of(box) + (part ? part->begin : 0)).bytes);
  }
  return places;
}

std::vector<int> Holding::distinct(Range workers) const {
  std::vector<int> found;
  std::set<Box> seen;
  for (auto worker = static_cast<int>(workers.begin); worker < workers.end; ++worker) {
    const Part& own = parts[worker];
    if (own.count() > 0 && (own.part || seen.insert(own.box).second)) found.push_back(worker);
  }
  return found;
}

bool Holding::is_whole_on(Range workers) const {
  int64_t count = 0;
  for (const int worker : distinct(workers)) count += parts[worker].count();
  return count == volume(shape);
}

std::vector<KeptTensor> kept_tensors(const Program& program) {
  const size_t workers = program.devices.size();
  const std::string master_suffix = master_of("");
  std::vector<KeptTensor> all;
  std::map<std::string, size_t> places;
  for (size_t worker = 0; worker < workers; ++worker) {
    const DeviceProgram& device = program.devices[worker];
    std::vector<bool> is_written(device.buffers.size());
    for (const Instruction& instruction : device.instructions) {
      instruction.for_each_operand([&](Address address, bool written) {
        if (written) is_written[address.buffer] = true;
      });
    }
    for (const Placement& placement : device.persistent) {
      const auto [place, is_new] = places.try_emplace(placement.name, all.size());
      if (is_new) {
        const bool is_master = placement.name.ends_with(master_suffix);
        const std::string name =
            placement.name.substr(0, placement.name.size() - (is_master ? master_suffix.size() : 0));
        all.push_back({{name, placement.shape, ElementType::Float32, is_master, std::vector<Holding::Part>(workers)},
                       std::vector(workers, -1)});
      }
      KeptTensor& kept = all[place->second];
      kept.wanted.parts[worker] = {placement.box, placement.part};
      kept.wanted.is_frozen = placement.is_frozen;
      if (placement.data.buffer < 0) continue;
      kept.wanted.type = device.buffers[placement.data.buffer].type;
      kept.buffers[worker] = placement.data.buffer;
      kept.is_written = kept.is_written || is_written[placement.data.buffer];
    }
  }
  for (KeptTensor& kept : all) kept.wanted.is_frozen = kept.wanted.is_frozen && !kept.is_written;
  return all;
}

}  // namespace soybean
