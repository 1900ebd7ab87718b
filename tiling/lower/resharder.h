#pragma once

#include <string>
#include <vector>

#include "engine/program/program.h"
#include "tiling/lower/pattern.h"

namespace soybean {

/// A box stored densely at an address.
struct TileAt {
  Box box;
  Address data;

  Address address_of(const Box& part) const { return {data.buffer, data.element + box.offset_of(part)}; }
};

/// Adds a buffer for `box`, unless that is empty or the device is omitted.
TileAt add_tile(DeviceProgram& program, const std::string& name, Region region, const Box& box,
                ElementType type = ElementType::Float32);

/// What a conversion moves.
struct Transfer {
  std::string tensor;
  int group = 0;
  Reduction reduction = Reduction::Sum;
  /// The type that the elements travel in.
  ElementType type = ElementType::Float32;
};

/// Writes one device's instructions for one conversion. It packs only what is not in a run already, receives
/// straight into the target where it can, and never writes to the source.
class Resharder {
 public:
  /// `owned` is this device's entry of `Route::owned`.
  Resharder(DeviceProgram& program, int device, Transfer transfer, const TileAt& source, Boxes owned,
            const TileAt& target);

  /// Call `reduce` for each round of the route, `settle` once, and `spread` for each round.
  void reduce(const Pattern& pattern);
  /// Copies the sums that this device owns and needs into the target.
  void settle(Lane lane);
  void spread(const Pattern& pattern);

 private:
  /// The value of `box` lies in `tile`, which may be larger.
  struct Holder {
    Box box;
    TileAt tile;
  };

  /// A tile that holds the latest value of `box`.
  const TileAt& holder_of(const Box& box) const;
  /// `boxes` laid one after another from `start`.
  static std::vector<TileAt> lay_out(const Boxes& boxes, Address start);
  Address add_scratch(int64_t count);

  /// Where `boxes` can be sent from, in one run.
  Address pack(const Boxes& boxes);
  /// Where `boxes` can arrive, in one run. `unpack` then moves them to the target, if they are not there already.
  Address landing(const Boxes& boxes);
  void unpack(const Boxes& boxes, Address start);
  /// Every member's boxes in order: each peer's `legs`, and `own` for this device.
  Boxes in_group_order(const Pattern& pattern, const std::map<int, Boxes>& legs, const Boxes& own) const;
  /// Whether the sum of `box` will end in the target.
  bool ends_here(const Box& box) const;

  void reduce_collectively(const Pattern& pattern);
  void reduce_by_exchange(const Pattern& pattern);
  void add_step(const Box& box, const TileAt& target, const TileAt& first, const TileAt* second = nullptr);
  void flush_steps(Lane lane = Lane::Transfer);
  void emit(decltype(Instruction::action) action, const char* what);

  DeviceProgram& program_;
  int device_;
  Transfer transfer_;
  Boxes owned_;
  TileAt target_;
  /// The source, then each sum as it is made.
  std::vector<Holder> holders_;
  bool settled_ = false;
  LocalCopy steps_;
};

}  // namespace soybean
