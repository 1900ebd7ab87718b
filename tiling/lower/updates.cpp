#include "tiling/lower/updates.h"

#include <algorithm>
#include <set>

#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

std::vector<int> find_sharing(const Tiles& tiles) {
  std::map<Box, int> firsts;
  std::vector<int> sharing;
  for (int device = 0; device < std::ssize(tiles); ++device) {
    sharing.push_back(tiles[device].box.empty() ? -1 : firsts.try_emplace(tiles[device].box, device).first->second);
  }
  return sharing;
}

Address advanced(Address address, int64_t elements) { return {address.buffer, address.element + elements}; }

LocalCopy::Step copy_step(Address target, Address source, int64_t count) {
  return {BoxOp::run(nullptr, count), target, source, {}};
}

}  // namespace

Tiles UpdateLowering::add(const Update& update, const Tiles& parameter, const Tiles& gradient) {
  const std::vector<int> sharing = find_sharing(parameter);
  // The first device has the largest tile, and is shared if any is.
  if (parameter[0].box.volume() > kSmallTileElements || std::count(sharing.begin(), sharing.end(), 0) == 1) {
    return lower_alone({&update, parameter, gradient});
  }
  Bucket& bucket = buckets_[sharing];
  bucket.push_back({&update, parameter, gradient});
  int64_t elements = 0;
  for (const Waiting& waiting : bucket) elements += waiting.parameter[0].box.volume();
  if (elements >= kBucketElements) lower_bucket(sharing, std::exchange(bucket, {}));
  return gradient;
}

void UpdateLowering::finish() {
  for (const auto& [sharing, bucket] : std::exchange(buckets_, {})) {
    if (!bucket.empty()) lower_bucket(sharing, bucket);
  }
}

Tiles UpdateLowering::lower_alone(const Waiting& waiting) {
  const std::string& name = graph_.tensor(waiting.update->parameter).name;
  const int group = group_of(*waiting.update);
  const ShardedSum sum(layout_of(waiting.parameter), program_.cuts);
  Tiles gradient = sum.scatter(program_, {name + " gradient", group}, waiting.gradient);
  for (int device = 0; device < std::ssize(gradient); ++device) {
    const Box& slice = sum.slices()[device];
    const TileAt& parameter = waiting.parameter[device];
    SOYBEAN_ASSERT(slice.empty() || parameter.box.is_run(slice));
    // Between its two transfers, an update in the compute lane would stall the rest of the backward pass.
    emit_update(device, *waiting.update, {0, "", {}, slice, parameter.address_of(slice)}, gradient[device].data,
                sum.is_shared(device) ? Lane::Transfer : Lane::Compute);
  }
  sum.gather(program_, {name, group}, waiting.parameter);
  return gradient;
}

void UpdateLowering::lower_bucket(const std::vector<int>& sharing, const Bucket& bucket) {
  if (bucket.size() == 1) {
    lower_alone(bucket.front());
    return;
  }
  const std::string name =
      fmt::format("{} and {} more", graph_.tensor(bucket.front().update->parameter).name, bucket.size() - 1);
  const int group = group_of(*bucket.back().update);
  const auto emit_copies = [&](int device, LocalCopy copies) {
    if (!copies.steps.empty())
      program_.devices[device].instructions.push_back({std::move(copies), Lane::Transfer, group, "bucket " + name});
  };

  // Devices that share tiles have the same stretch of the flat tensor. It holds the gradients, then the new values.
  Tiles flat;
  std::vector<std::vector<Range>> places(sharing.size());
  int64_t length = 0;
  for (int device = 0; device < std::ssize(sharing); ++device) {
    const int64_t begin =
        sharing[device] < 0 || sharing[device] == device ? length : flat[sharing[device]].box[0].begin;
    int64_t end = begin;
    for (const Waiting& waiting : bucket) {
      places[device].push_back({end, end + waiting.parameter[device].box.volume()});
      end = places[device].back().end;
    }
    length = std::max(length, end);
    flat.push_back(add_tile(program_.devices[device], name, Region::Scratch, {{begin, end}}));
    LocalCopy in;
    for (size_t i = 0; i < bucket.size() && begin < end; ++i) {
      in.steps.push_back(copy_step(flat[device].address_of({places[device][i]}), bucket[i].gradient[device].data,
                                   places[device][i].size()));
    }
    emit_copies(device, std::move(in));
  }

  const ShardedSum sum(layout_of(flat), program_.cuts);
  const Tiles gradient = sum.scatter(program_, {name + " gradient", group}, flat);
  std::vector<LocalCopy> outs(flat.size());
  for (int device = 0; device < std::ssize(flat); ++device) {
    LocalCopy updated;
    for (size_t i = 0; i < bucket.size(); ++i) {
      const TileAt& parameter = bucket[i].parameter[device];
      const Range place = places[device][i];
      const Range own = intersect(place, sum.slices()[device][0]);
      const Range part = {own.begin - place.begin, own.end - place.begin};
      const Address values = advanced(parameter.data, part.begin);
      emit_update(device, *bucket[i].update, {0, "", {}, parameter.box, values, part},
                  gradient[device].address_of({own}), Lane::Transfer);
      if (!own.empty()) updated.steps.push_back(copy_step(flat[device].address_of({own}), values, own.size()));
      if (own.size() < place.size())
        outs[device].steps.push_back(copy_step(parameter.data, flat[device].address_of({place}), place.size()));
    }
    emit_copies(device, std::move(updated));
  }
  sum.gather(program_, {name, group}, flat);
  for (int device = 0; device < std::ssize(flat); ++device) emit_copies(device, std::move(outs[device]));
}

void UpdateLowering::emit_update(int device, const Update& update, const Placement& slice, Address gradient,
                                 Lane lane) {
  DeviceProgram& program = program_.devices[device];
  const Box elements = slice.part ? Box{*slice.part} : slice.box;
  Compute compute{update.op, graph_.tile(update, elements), {}, {slice.data}, {}, 0};
  for (const int state : update.states) {
    const TensorInfo& info = graph_.tensor(state);
    compute.outputs.push_back(add_tile(program, info.name, Region::Persistent, elements).data);
    program.persistent.push_back({state, info.name, info.shape, slice.box, compute.outputs.back(), slice.part});
  }
  if (elements.empty()) return;
  compute.inputs = compute.outputs;
  compute.inputs.insert(compute.inputs.begin() + 1, gradient);
  compute.flops = static_cast<double>(elements.volume()) * update.op->signature().flops_per_point();
  program.instructions.push_back(
      {std::move(compute), lane, group_of(update), graph_.tensor(update.parameter).name + " " + update.op->name()});
}

}  // namespace soybean
