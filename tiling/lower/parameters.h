#pragma once

#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "engine/core/function_ref.h"
#include "tiling/lower/bucket.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/keeping.h"

namespace soybean {

/// Whether a value enters a parameter's group from the group that it follows, with the indices that the parameter has
/// there. Such partial sums are added up on each device first, together with any others that happen to lie as they do.
/// The sum over micro-batches of a `sharded` parameter is not, since it would take a whole tile.
bool gathers_partials_locally(const Graph& graph, int parameter, bool sharded);

/// Lowers the groups of parameters (engine/graph/graph.h). The graph, the program and the layouts must outlive it.
class ParameterLowering {
 public:
  /// Gives each device its tile of every parameter. Throws InputError if the graph has one that `layouts` lacks.
  ParameterLowering(const Graph& graph, Draft& program, const ParameterLayouts& layouts);

  /// The graph's parameters that `layouts` keeps only as shards.
  static ShardedParameters sharded_in(const Graph& graph, const ParameterLayouts& layouts);

  /// Copies of a parameter for a reader: its own tiles if those are right, and otherwise gathered from its shards.
  Tiles read(int parameter, const Layout& layout, ElementType type, int group);
  /// Lowers a node of a parameter's group, now or once its bucket is full. `entering` has the partial sums of each
  /// input that enters the group, and the copies of each scalar that comes from outside it.
  void add(const Node& node, std::vector<Tiles> entering);
  /// Sends the buckets that are not full.
  void flush();
  /// Leaves in the program only the updates, and the transfers of the new values. It comes last.
  void drop_all_but_updates();
  /// The sets of partial sums that add up to a tensor that these groups made or took in; none for any other tensor.
  std::vector<Tiles> partials_of(int tensor) const;

 private:
  /// A tensor of a parameter's shape, as the sum of two parts. Either may be missing.
  struct Sum {
    /// Partial sums that are tiled as the parameter is.
    Tiles on_tiles;
    Tiles on_shards;
  };
  struct Waiting {
    const Node* node;
    std::vector<Tiles> entering;
  };
  /// A bucket, and the nodes that will run on its shards.
  struct Queue {
    Bucket bucket;
    /// For each member, its parameter and its gradient.
    std::vector<std::pair<int, int>> tensors;
    /// The part of a lone member's gradient that is on its shards already.
    Tiles on_shards;
    std::vector<Waiting> waiting;
    bool scattered = false;
    /// The updates since any last gathering, and whether any was of a parameter that trains.
    int64_t updates = 0;
    bool trains = false;
  };

  const ShardedSum& sharding_of(int parameter);
  /// The transfer of a parameter's gradient, which travels in the type of its tiles.
  Transfer gradient_transfer(int parameter, int group) const;
  /// Input `i` of a parameter's node.
  Sum take(const Node& node, size_t i, const Tiles& entering);
  void lower_on_partials(const Node& node, const std::vector<Tiles>& entering);
  Tiles combine(const Node& node, const Tiles& a, const Tiles& b, Lane lane);
  /// Puts a parameter into a bucket, and sends that if it is full.
  Queue& enqueue(const Node& node, const std::vector<Tiles>& entering);
  void scatter(Queue& queue);
  void run_waiting(Queue& queue);
  void emit(bool is_of_update, FunctionRef<void()> add_instructions);
  /// A device's shard of a state, or with `is_master` of a parameter's master copy.
  Address state_on(int device, int tensor, const Shard& shard, bool is_master);
  void emit_on_shard(const Waiting& waiting, int device, const Shard& shard, Lane lane);
  std::string label_of(const Node& node) const;

  const Graph& graph_;
  Draft& program_;
  // These maps are keyed by tensor.
  std::map<int, Tiles> tiles_;
  std::map<int, const ParameterLayout*> layouts_;
  std::map<int, ShardedSum> shardings_;
  std::map<int, Sum> sums_;
  /// Each parameter's queue, from its first node on shards until its update.
  std::map<int, Queue*> queue_of_;

  /// By device and state.
  std::map<std::pair<int, int>, Address> states_;
  /// By device, the places of the instructions that update parameters or send their new values.
  std::map<int, std::vector<Range>> updates_;

  std::deque<Queue> queues_;
  /// The queues that are not full yet, by which devices share tiles and by element type.
  std::map<std::pair<std::vector<int>, ElementType>, Queue*> open_;
};

}  // namespace soybean
