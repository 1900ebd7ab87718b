#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tiling/lower/conversion.h"

namespace soybean {

/// A parameter with tiles of up to this many elements waits in a bucket, which is sent once it is this full.
inline constexpr int64_t kSmallTileElements = int64_t{1} << 16;
inline constexpr int64_t kBucketElements = int64_t{1} << 18;

/// The part of a parameter that one device owns.
struct Shard {
  /// The shard's box, and perhaps only some of its elements, as in a Placement.
  Box box;
  std::optional<Range> part;
  /// Where its values and its gradient start.
  Address values;
  Address gradient;

  Box elements() const { return part ? Box{*part} : box; }
};

/// Parameters whose gradients are summed into shards together, and whose new values are shared together.
///
/// For a small parameter those transfers would be all latency. So the ones that the same devices share are laid end
/// to end, and travel as one flat tensor. A bucket of one copies nothing.
class Bucket {
 public:
  struct Member {
    std::string name;
    int group = 0;
    /// The tiles as they are read. A sharded parameter's values are only its slices of them, and it has a bucket alone.
    Layout tiles;
    bool sharded = false;
    Tiles values;
    /// Partial sums that lie as the tiles do. With none, the caller gives the shards their gradients.
    Tiles gradient;
    /// One shard for each device, after `scatter`.
    std::vector<Shard> shards = {};
    /// Otherwise its gradient is only collected, and it has no new values to share.
    bool is_updated = true;
  };

  /// For each device, the first with the same tile, or -1 if it has none. Members of a bucket agree on this.
  static std::vector<int> sharing_of(const Layout& tiles);

  /// The element type of every member's values and gradient.
  ElementType type = ElementType::Float32;
  std::vector<Member> members;

  /// The elements of each member's largest tile, summed.
  int64_t elements() const;
  /// Sums the gradients into shards.
  void scatter(Draft& program);
  /// The lane for work on a device's shards. Between two transfers, the compute lane would stall the backward pass.
  Lane lane(int device) const { return members.size() > 1 || sum_->is_shared(device) ? Lane::Transfer : Lane::Compute; }
  /// Copies each device's shards to the others that hold them.
  void gather(Draft& program) const;

 private:
  Transfer transfer(const char* suffix = "") const;
  void lay_out_flat(Draft& program);
  void emit_copies(DeviceProgram& program, LocalCopy copies) const;

  std::optional<ShardedSum> sum_;
  /// A flat tensor that holds the gradients, and later the new values. `places_` has each device's range of it for each
  /// member.
  Tiles flat_;
  std::vector<std::vector<Range>> places_;
};

}  // namespace soybean
