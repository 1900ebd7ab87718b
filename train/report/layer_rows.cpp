#include "train/report/layer_rows.h"

#include <algorithm>
#include <cctype>

#include "engine/core/text.h"
#include "tiling/report/explain.h"

namespace soybean {
namespace {

/// The place in a name of the first number that is a whole part of it, as in h.11.attn, h.11 or "h.11 (2)".
Range block_number(const std::string& name) {
  for (size_t end = 1; end <= name.size(); ++end) {
    if (end < name.size() && std::string_view("./ ").find(name[end]) == std::string_view::npos) continue;
    const size_t begin = name.find_last_not_of("0123456789", end - 1) + 1;
    if (begin < end && (begin == 0 || std::ispunct(static_cast<unsigned char>(name[begin - 1])) != 0))
      return {static_cast<int64_t>(begin), static_cast<int64_t>(end)};
  }
  return {};
}

std::string pattern_of(const LayerReport& row) {
  const Range number = block_number(row.name);
  return fmt::format("{}\n{}\n{}", std::string(row.name).erase(number.begin, number.size()), row.op, row.split);
}

/// The end of the rows that are in the same block as `first`.
size_t end_of_block(const LayerRows& rows, size_t first) {
  size_t end = first + 1;
  while (end < rows.size() && block_of(rows[end].name) == block_of(rows[first].name)) ++end;
  return end;
}

}  // namespace

void LayerReport::add_figures(const LayerReport& other) {
  bytes += other.bytes;
  memory_bytes += other.memory_bytes;
  seconds += other.seconds;
}

std::string block_of(const std::string& name) {
  return block_number(name).empty() ? name : name.substr(0, block_number(name).end);
}

LayerRows layers_of(const Graph& graph, const Plan& plan) {
  const std::vector<int> starts = layer_starts(graph);
  const auto is_parameter = [&](int input) { return graph.tensor(input).kind == TensorKind::Parameter; };
  const StageNumbers stages(plan);
  LayerRows rows;
  for (int group = 0; group < std::ssize(starts); ++group) {
    const Group& own = graph.groups()[group];
    if (starts[group] == group)
      rows.push_back({group, own.layer, own.op, layer_in_words(graph, plan, group), stages.of_group(group)});
    if (std::ranges::any_of(graph.nodes()[own.nodes.front()].inputs, is_parameter)) rows.back().has_weights = true;
  }
  return rows;
}

LayerRows fold_blocks(const LayerRows& rows) {
  LayerRows folded;
  for (size_t first = 0, next = 0; first < rows.size(); first = next) {
    const auto block = std::span(rows).subspan(first, end_of_block(rows, first) - first);
    const auto own = folded.insert(folded.end(), block.begin(), block.end());
    const auto is_repeated_at = [&](size_t at) {
      return std::ranges::equal(block, std::span(rows).subspan(at, end_of_block(rows, at) - at), {}, pattern_of,
                                pattern_of);
    };
    // Numbered layers that have no parts, as in a plain sequence, are no blocks.
    const bool is_block =
        std::ranges::any_of(block, [](const LayerReport& row) { return row.name != block_of(row.name); });
    std::string last;
    for (next = first + block.size(); is_block && next < rows.size() && is_repeated_at(next); next += block.size()) {
      for (size_t i = 0; i < block.size(); ++i) own[static_cast<int64_t>(i)].add_figures(rows[next + i]);
      last = rows[next].name;
    }
    const Range number = block_number(last);
    for (auto row = own; row != folded.end() && !last.empty(); ++row)
      row->name.insert(block_number(row->name).end, "-" + last.substr(number.begin, number.size()));
  }
  return folded;
}

LayerRows with_weights(const LayerRows& rows) {
  LayerRows kept;
  LayerReport before;
  for (const LayerReport& row : rows) {
    if (row.has_weights) kept.push_back(row);
    if (!row.has_weights) (kept.empty() ? before : kept.back()).add_figures(row);
  }
  if (kept.empty()) return rows;
  kept.front().add_figures(before);
  std::string shared = kept.size() > 1 ? block_of(kept.front().name) : "";
  for (const LayerReport& row : kept) shared.erase(std::ranges::mismatch(shared, row.name).in1, shared.end());
  // A block keeps the word before its number.
  shared.resize(shared.rfind('.') + 1);
  if (std::ranges::any_of(kept,
                          [&](const LayerReport& row) { return block_number(row.name).begin == std::ssize(shared); }))
    shared.resize(shared.size() > 1 ? shared.rfind('.', shared.size() - 2) + 1 : 0);
  for (LayerReport& row : kept) row.name.erase(0, shared.size());
  return kept;
}

LayerRows join_runs(const LayerRows& rows) {
  LayerRows runs;
  for (size_t first = 0, end = 0; first < rows.size(); first = end) {
    LayerReport& run = runs.emplace_back(rows[first]);
    for (end = first + 1; end < rows.size() && rows[end].split == run.split; ++end) {
      run.add_figures(rows[end]);
      if (rows[end].op != run.op) run.op = "several";
    }
    if (end - first > 1) run.name += " to " + rows[end - 1].name;
  }
  return runs;
}

LayerRows shorten(const LayerRows& rows, size_t most) {
  LayerRows fewer = fold_blocks(rows);
  if (fewer.size() > most) fewer = fold_blocks(with_weights(rows));
  if (fewer.size() > most) fewer = join_runs(with_weights(rows));
  if (fewer.size() > most) fewer = join_runs(fold_blocks(with_weights(rows)));
  if (fewer.size() <= most) return fewer;
  std::ranges::stable_sort(fewer, std::greater(), &LayerReport::seconds);
  LayerReport rest{
      .name = fmt::format("{} quicker rows", fewer.size() - most + 1), .op = "several", .split = "several"};
  for (; fewer.size() >= most; fewer.pop_back()) rest.add_figures(fewer.back());
  std::ranges::sort(fewer, {}, &LayerReport::group);
  fewer.push_back(rest);
  return fewer;
}

}  // namespace soybean
