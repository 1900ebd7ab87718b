#pragma once

#include <list>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/core/host_tensor.h"
#include "engine/runtime/crew.h"
#include "engine/runtime/holding.h"
#include "engine/runtime/weight_source.h"

namespace soybean {

/// All of a float32 tensor, row-major, in memory that belongs to someone else.
struct ForeignTensor {
  /// Null stands for zeros.
  float* values = nullptr;
  int64_t count = 0;
  /// The GPU that has the values, or -1 for the host.
  int gpu = -1;
};

/// The parameters and optimizer state on the devices, by name. They outlive the programs that use them.
///
/// Programs that tile a tensor alike share its memory, as nearly all programs of one plan do. Where one does not, as
/// when it trains other parameters and so shards their state otherwise, the store holds the tensor in that way too, and
/// copies the latest values over before the program runs. A tensor that was never written is zero.
///
/// No step may be unfinished in a call that moves values. With several ranks, each makes the same calls, except to
/// those that say otherwise.
class StateStore {
 public:
  /// What one program uses.
  struct Lease {
    struct Item {
      Holding* holding = nullptr;
      /// By worker, the program's buffer for the holding, or -1.
      std::vector<int> buffers;
      bool is_written = false;
    };
    std::vector<Item> items;

    /// For each of the `buffers` of a worker's program, its memory if the store has that.
    std::vector<std::byte*> addresses(int worker, size_t buffers) const;
  };

  /// `crew` must outlive it.
  explicit StateStore(Crew& crew) : crew_(crew) {}

  /// Any tensors that are new have no memory until `allocate`.
  Lease lease(const Program& program);
  void give_back(const Lease& lease);
  /// What `allocate` would take of a worker's memory.
  int64_t wanted_bytes(int worker) const;
  /// Throws InputError if there is too little memory.
  void allocate();
  /// Frees what no program uses, unless it alone has a tensor's latest values.
  void tidy();
  /// Moves every tensor that no program uses to the leading rank's host, and frees its memory. A frozen one that came
  /// from a source is only forgotten, and is then `lacking`.
  void vacate();
  /// Frees a worker's memory for good, on its thread.
  void release(int worker);

  /// Brings the latest values to a program's tensors.
  void refresh(const Lease& lease);
  /// Notes that the program has changed the tensors that it writes.
  void note_run(const Lease& lease);
  /// The program's tensors of which the store has no values, or only 16-bit ones where it needs float32. So are those
  /// that no program has changed and that it needs in other tiles, since a rank that writes them again sends nothing.
  std::vector<std::string> lacking(const Lease& lease) const;

  /// Sets a whole tensor from a value that every rank has.
  void write(const std::string& name, const HostTensor& tensor);
  void write_zeros(const std::string& name) { write(std::map<std::string, ForeignTensor>{{name, {}}}); }
  /// Sets a whole tensor from a value that only the leading rank has.
  void write_from_leader(const std::string& name, const HostTensor& tensor);
  /// Sets whole tensors of which the caller keeps a copy, so that the store need not keep one of those that the devices
  /// have only as bfloat16. A tensor that is on a GPU must pass `is_direct`.
  void write(const std::map<std::string, ForeignTensor>& tensors);
  /// The same from sources of which each worker reads only its own tiles. Throws InputError on every rank, naming the
  /// tensor, if one has a value that it cannot hold; none of them is then held.
  ///
  /// CPU workers read a frozen tensor in place if all its row-major elements are among those `lent`. That memory must
  /// stay as it is whenever a program runs that uses the tensor, until the tensor is written again.
  void write(const std::map<std::string, WeightSource>& sources,
             const std::map<std::string, ConstElementPointer>& lent = {});
  /// Whether any lease's addresses have changed since the last call.
  bool take_moves() { return std::exchange(has_moved_, false); }
  /// A whole tensor on the leading rank; the others get an empty one. It is what was written or trained in float32,
  /// even where the tiles are bfloat16.
  HostTensor read(const std::string& name);
  /// Reads a whole tensor from this rank's workers alone, so any one rank may call it. Returns false, and leaves the
  /// target as it is, if they have only a part. A target on a GPU needs a tensor that passes `is_direct`.
  bool read_own(const std::string& name, ForeignTensor target);
  bool is_whole_on_every_rank(const std::string& name) const;
  /// Whether the tensor can go straight between the workers' GPUs and another's copy on a GPU.
  bool is_direct(const std::string& name) const;

  // A tensor in pieces, which are row-major boxes. No values pass between ranks in these calls (state_pieces.cpp).

  /// Whether the store has a place for the tensor, and no place of another shape.
  bool holds(const std::string& name, const Shape& shape) const;
  /// Whether it has the tensor's latest values in float32.
  bool has_exact(const std::string& name) const;
  /// This rank's share of a tensor that passes `has_exact`. The ranks' shares together have each element once.
  std::vector<Box> own_pieces(const std::string& name) const;
  /// The values in each of those boxes. It uses the memory of any `spare` tensors, whose pages need no first touch.
  std::vector<HostTensor> read_own_pieces(const std::string& name, std::vector<HostTensor> spare = {});
  /// Sets a tensor, which no program need use yet, from the values that `read` gives for this rank's boxes. Returns
  /// false, and does nothing, if the store has the tensor in another shape.
  bool write_pieces(const std::string& name, const Shape& shape, FunctionRef<HostTensor(const Box&)> read);

  /// Whether every copy of each element of a parameter has the same bits.
  bool copies_agree(const std::string& name);

 private:
  struct Entry {
    std::list<Holding> holdings;
    /// The latest values where no holding has them in float32. Only the leading rank's has any elements.
    std::optional<HostTensor> on_host;
    /// Whether any program has written it.
    bool has_changed = false;
    /// Whether the values that it was last given lost nothing in any of the types that it is held in.
    bool is_lossless = false;
    /// Whether it is frozen and came from a source, whose owner has it still and may have lent it.
    bool is_at_source = false;

    /// A holding that has the latest values, in float32 if any has; or null.
    const Holding* best() const;
    bool has_exact() const { return best() != nullptr && (best()->is_exact() || is_lossless); }
  };

  Entry& entry(const std::string& name);
  const Entry& entry(const std::string& name) const;
  /// With no places, its workers go back to their own memory.
  void point_at(Holding& holding, std::vector<std::byte*> places);
  void hand_out(Holding& holding, const HostTensor& tensor);
  /// Notes that all of a tensor's holdings have new values. If they have lost bits, it keeps any `exact` ones on the
  /// host.
  void note_written(Entry& entry, const HostTensor* exact);

  Crew& crew_;
  std::map<std::string, Entry> entries_;
  std::vector<Holding*> unallocated_;
  bool has_moved_ = false;
};

}  // namespace soybean
