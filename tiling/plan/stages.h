#pragma once

#include <functional>
#include <set>
#include <vector>

#include "tiling/plan/plan.h"

namespace soybean {

/// How long one device takes over the whole of a group in one pass, leaving out its parameters' updates.
double group_seconds(const Graph& graph, int group, const Processor& processor);
/// The same for all groups.
double pass_seconds(const Graph& graph, const Processor& processor);

/// What makes stages equal.
enum class Balance {
  /// Their times, transfers included.
  Time,
  /// Their parameters, beside their shares of the state.
  Parameters,
};

/// How to make stages.
struct Staging {
  /// The stages are the sides of so many of the plan's first cuts, which are the slowest.
  size_t cuts = 0;
  /// Groups that keep their splits, and so span all stages.
  std::set<int> spread = {};
  Balance by = Balance::Time;
  /// The sides in the order of the forward pass, each numbered as its devices are; by default, rising.
  std::vector<int> order = {};
  /// Groups that go to the last stage, however early they come.
  std::set<int> with_last = {};
  /// Given a step's micro-batches, each stage gets less than the one before, since it starts later and must end sooner.
  /// That pays if the earlier ones may run well ahead.
  int staggered_for = 0;
};

/// Whether a stage, counted from the first, has room for the forward groups in a range. If not, it has none for more.
using HasRoom = std::function<bool(int stage, Range groups)>;

/// Gives each stage a run of the forward groups, as nearly equal as their room allows. Every stage gets some work, if
/// there are groups enough. Returns false, and changes nothing, if they have no room for all.
bool place_stages(const Graph& graph, const Staging& staging, Plan& plan, const HasRoom& has_room = {});

/// For the sides of the plan's first `cuts` cuts: each one's speed at the step's kernels beside the fastest's, which is
/// that of its slowest device for its share. The plan must have a machine.
std::vector<double> speeds_of_sides(const Graph& graph, const Plan& plan, size_t cuts);

/// The groups that may be better split among all stages than given to one: those that read a tied parameter, and a
/// large last product with all after it. That product is large if it has over half of a stage's FLOPs. A language
/// model's table can thus be split by vocabulary while its blocks are staged.
std::set<int> spreadable_groups(const Graph& graph, int stages);

/// The groups that read a tied parameter before the last product does. In that one's stage, a language model's
/// embedding needs no copy of the table, and sends its few rows to the first stage instead.
std::set<int> groups_tied_to_last_product(const Graph& graph);

}  // namespace soybean
