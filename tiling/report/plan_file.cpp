#include "tiling/report/plan_file.h"

#include <algorithm>
#include <functional>
#include <map>

#include <nlohmann/json.hpp>

#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/text.h"
#include "tiling/cost/traffic.h"

namespace soybean {
namespace {

using PlanJson = nlohmann::ordered_json;

constexpr std::string_view kPlanFormat = "soybean-plan";
constexpr size_t kMaxPlanBytes = size_t{64} << 20U;

std::vector<int> split_groups(const Graph& graph) {
  std::vector<int> groups;
  for (int group = 0; group < std::ssize(graph.groups()); ++group) {
    if (!graph.groups()[group].indices.is_replicated()) groups.push_back(group);
  }
  return groups;
}

using IndexNumbers = std::map<std::string, int>;

/// The group's index for each of an entry's. One op has several kernels, which name their indices differently, so
/// indices that are not found by name are matched in order, leaving out those of extent 1.
IndexNumbers match_indices(const PlanJson& entry, const Group& group) {
  const auto name = entry.at("name").get<std::string>();
  IndexNumbers numbers;
  int next = 0;
  for (const auto& [index, extent] : entry.at("extents").items()) {
    int found = group.indices.find(index);
    if (found < 0 && extent == 1) continue;
    while (next < group.indices.size() && group.indices[next].extent == 1) ++next;
    if (found < 0 && next < group.indices.size()) found = next;
    if (found < 0 || extent != group.indices[found].extent) {
      throw InputError("in {} '{}', index {} has extent {} there and {} in this model", group.op, name, index,
                       extent.dump(), found < 0 ? "none" : std::to_string(group.indices[found].extent));
    }
    numbers[index] = found;
    if (extent != 1) ++next;
  }
  return numbers;
}

Split read_split(const PlanJson& entry, const Group& group, const Cuts& cuts) {
  const auto name = entry.at("name").get<std::string>();
  const std::string& op = group.op;
  const IndexNumbers numbers = match_indices(entry, group);
  Split split;
  for (const PlanJson& index : entry.at("split")) {
    if (index.is_number_integer()) {
      if (split.size() >= cuts.size() || index < 0 || index >= cuts[split.size()])
        throw InputError("{} '{}' is placed on side {} of a cut that has no such side", op, name, index.dump());
      split.push_back(placed_on(index.get<int>()));
      continue;
    }
    const auto found = numbers.find(index.get<std::string>());
    // An index of extent 1 that the group lacks gave no device but the first any work.
    const bool is_idle = entry.at("extents").value(index.get<std::string>(), 0) == 1;
    split.push_back(found != numbers.end() ? found->second : is_idle ? batch_index(group.indices) : -1);
    if (split.back() < 0 || !group.indices[split.back()].splittable()) {
      throw InputError("{} '{}' cannot split index {}", op, name, index.dump());
    }
  }
  if (split.size() != cuts.size())
    throw InputError("{} '{}' has {} splits for {} cuts", op, name, split.size(), cuts.size());
  return split;
}

void read_entry(const PlanJson& entry, const Graph& graph, int group, Plan& plan) {
  plan.splits[group] = read_split(entry, graph.groups()[group], plan.cuts);
  if (entry.value("sharded", false)) plan.sharded.insert(group);
  if (entry.value("recomputed", false)) plan.recomputed.insert(group);
}

void read_entries(const PlanJson& entries, const Graph& graph, Plan& plan) {
  const std::vector<int> groups = split_groups(graph);
  for (size_t i = 0; i < std::min(entries.size(), groups.size()); ++i) {
    const Group& group = graph.groups()[groups[i]];
    const auto name = entries.at(i).at("name").get<std::string>();
    const auto op = entries.at(i).at("op").get<std::string>();
    if (name != group.layer || op != group.op)
      throw InputError("it has {} '{}' where this model has {} '{}'", op, name, group.op, group.layer);
    read_entry(entries.at(i), graph, groups[i], plan);
  }
  if (entries.size() != groups.size())
    throw InputError("it has {} ops, and this model has {}", entries.size(), groups.size());
}

/// Whether the plan is of an ONNX file that was read as a model file's layers, which had no op to take the samples in.
bool is_of_onnx_layers(const PlanJson& entries, const Graph& graph) {
  return graph.groups().front().layer == "input" && !entries.empty() && entries.front().at("name") != "input";
}

/// Migrates such a plan. Its convolutions and linear layers are the graph's, in order. Any other op keeps its split if
/// it is still there, and otherwise splits the batch, in the stage of the op before it.
void migrate_entries(const PlanJson& entries, const Graph& graph, Plan& plan) {
  const auto is_product = [](const auto& op) { return op == "conv" || op == "linear"; };
  const auto is_product_entry = [&](const PlanJson& entry) { return is_product(entry.at("op")); };
  auto next = entries.begin();
  for (const int id : split_groups(graph)) {
    const Group& group = graph.groups()[id];
    const auto product = std::find_if(next, entries.end(), is_product_entry);
    const auto is_same = [&](const PlanJson& entry) {
      const auto fits = [&](const auto& item) {
        const int index = group.indices.find(item.key());
        return index >= 0 && item.value() == group.indices[index].extent;
      };
      const auto extents = entry.at("extents").items();
      return entry.at("name") == group.layer && entry.at("op") == group.op &&
             std::all_of(extents.begin(), extents.end(), fits);
    };
    const auto own = is_product(group.op) ? product : std::find_if(next, product, is_same);
    if (is_product(group.op) && (own == entries.end() || own->at("op") != group.op))
      throw InputError("it has no {} '{}'", group.op, group.layer);
    if (is_product(group.op) || own != product) {
      read_entry(*own, graph, id, plan);
      next = own + 1;
      continue;
    }
    const PlanJson& neighbour = (next == entries.begin() ? next : next - 1)->at("split");
    for (size_t cut = 0; cut < plan.cuts.size(); ++cut) {
      const bool is_staged =
          neighbour.at(cut).is_number_integer() && neighbour[cut] >= 0 && neighbour[cut] < plan.cuts[cut];
      plan.splits[id][cut] = is_staged ? placed_on(neighbour[cut].get<int>()) : batch_index(group.indices);
    }
  }
  if (std::any_of(next, entries.end(), is_product_entry)) throw InputError("it has more layers than this model");
}

Shares read_shares(const PlanJson& file, const char* key, const Cuts& cuts) {
  auto shares = file.value(key, Shares());
  bool valid = shares.empty() || shares.size() == cuts.size();
  for (size_t cut = 0; valid && cut < shares.size(); ++cut) {
    valid = (shares[cut].empty() || std::ssize(shares[cut]) == cuts[cut]) &&
            std::ranges::all_of(shares[cut], [](int64_t share) { return share >= 1 && share <= kMostShare; });
  }
  if (valid) return shares;
  throw InputError("its {} must have a list for each cut, empty or with a number from 1 to {} for each side", key,
                   kMostShare);
}

void read_device_ids(const PlanJson& file, Plan& plan) {
  if (!file.contains("seats")) return;
  plan.device_ids = file.at("seats").get<std::vector<int>>();
  plan.offered = file.at("devices").get<int>();
  if (std::ssize(plan.device_ids) != plan.devices_used() || plan.device_ids.front() < 0 ||
      plan.device_ids.back() >= plan.offered || plan.offered > kMaxDevices ||
      std::ranges::adjacent_find(plan.device_ids, std::greater_equal<>()) != plan.device_ids.end())
    throw InputError("its seats must be {} of its devices, in rising order", plan.devices_used());
}

/// The number of micro-batches, if the plan has added some to the step's.
int64_t read_added_microbatches(const PlanJson& file, const Workload& step, bool can_add) {
  const PlanJson stored = file.value("microbatches", PlanJson(1));
  if (stored == step.microbatches()) return 0;
  if (!file.value("adds_microbatches", false) || !stored.is_number_integer() || stored < step.microbatches() ||
      stored > step.batch())
    throw InputError("it was made for train.microbatches {}, and this run has {}", stored.dump(), step.microbatches());
  if (!can_add) throw InputError("it has {} micro-batches, which would change this model's run", stored.dump());
  return stored.get<int64_t>();
}

Plan parse_plan(const PlanJson& file, const Workload& step, const StepInParts& in_parts) {
  if (!file.is_object() || file.value("format", "") != kPlanFormat) throw InputError("it is not a saved plan");
  if (file.at("version") != 1 && file.at("version") != kPlanFormatVersion) {
    throw InputError("it has format version {}, and this release reads 1 to {}", file.at("version").dump(),
                     kPlanFormatVersion);
  }
  if (file.at("batch") != step.batch()) {
    throw InputError("it was made for batch {}, and this run has batch {}", file.at("batch").dump(), step.batch());
  }
  Plan plan{file.at("cuts").get<Cuts>(), {}};
  int64_t devices = 1;
  for (const int factor : plan.cuts) {
    devices *= factor;
    if (factor < 2 || devices > kMaxDevices) throw InputError("its cuts {} are not valid", file.at("cuts").dump());
  }
  plan.microbatches = read_added_microbatches(file, step, in_parts != nullptr);
  plan.shares = read_shares(file, "shares", plan.cuts);
  plan.state_shares = read_shares(file, "state_shares", plan.cuts);
  const PlanJson in_flight = file.value("in_flight", PlanJson(0));
  if (!in_flight.is_number_integer() || in_flight < 0 || in_flight > kMostPipelinedPasses)
    throw InputError("its in_flight must be from 0 to {}", kMostPipelinedPasses);
  plan.in_flight = in_flight.get<int>();
  read_device_ids(file, plan);
  const Graph& graph = *(plan.microbatches > 0 ? in_parts(plan.microbatches) : step).graph;
  const PlanJson& layers = file.at("layers");
  plan.splits.assign(graph.groups().size(), Split(plan.cuts.size(), kReplicated));
  (is_of_onnx_layers(layers, graph) ? migrate_entries : read_entries)(layers, graph, plan);
  return plan;
}

}  // namespace

std::string format_plan(const Workload& step, const Plan& plan, const std::string& model) {
  const Graph& graph = *step.graph;
  const Traffic traffic = predict_traffic(step, plan);
  const bool only_splits = plan.stages() == 1 && plan.shares.empty() && plan.state_shares.empty() &&
                           plan.sharded.empty() && plan.recomputed.empty() && plan.microbatches == 0 &&
                           plan.device_ids.empty();
  PlanJson file = {{"format", kPlanFormat},
                   {"version", only_splits ? 1 : kPlanFormatVersion},
                   {"model", model},
                   {"batch", step.batch()},
                   {"devices", plan.devices()},
                   {"cuts", plan.cuts},
                   {"bytes_per_step", traffic.total},
                   {"bytes_per_cut", traffic.per_cut}};
  if (step.microbatches() > 1) file["microbatches"] = step.microbatches();
  if (plan.microbatches > 0) file["adds_microbatches"] = true;
  if (plan.in_flight > 0) file["in_flight"] = plan.in_flight;
  if (!plan.shares.empty()) file["shares"] = plan.shares;
  if (!plan.state_shares.empty()) file["state_shares"] = plan.state_shares;
  if (!plan.device_ids.empty()) file["seats"] = plan.device_ids;
  for (const int i : split_groups(graph)) {
    const Group& group = graph.groups()[i];
    PlanJson entry = {{"name", group.layer}, {"op", group.op}, {"split", PlanJson::array()}};
    for (const int index : plan.splits[i])
      entry["split"].push_back(is_placed(index) ? PlanJson(side_placed(index)) : PlanJson(group.indices[index].name));
    if (plan.sharded.contains(i)) entry["sharded"] = true;
    if (plan.recomputed.contains(i)) entry["recomputed"] = true;
    for (int index = 0; index < group.indices.size(); ++index) {
      entry["extents"][group.indices[index].name] = group.indices[index].extent;
    }
    file["layers"].push_back(std::move(entry));
  }
  return file.dump(1, ' ', false, PlanJson::error_handler_t::replace) + "\n";
}

void check_can_save_plan(const std::filesystem::path& path) { check_can_replace(path, kPlanFormat, "plan"); }

Plan read_plan(const std::filesystem::path& path, const Workload& step, const StepInParts& in_parts) {
  const std::string text = read_text_file(path, kMaxPlanBytes);
  const auto refuse = [&](std::string_view why) {
    return InputError("cannot use the plan {}: {}. Make one with 'soybean plan MODEL --save FILE'.", path.string(),
                      why);
  };
  const auto limit_depth = [](int depth, PlanJson::parse_event_t /*event*/, const PlanJson& /*value*/) {
    if (depth > 8) throw InputError("it is not a saved plan");
    return true;
  };
  try {
    return parse_plan(PlanJson::parse(text, limit_depth), step, in_parts);
  } catch (const PlanJson::exception& error) {
    throw refuse(error.what());
  } catch (const InputError& error) {
    throw refuse(error.what());
  }
}

}  // namespace soybean
