#include "apps/layer_profile.h"

#include "engine/core/text.h"
#include "tiling/report/explain.h"
#include "train/report/table.h"

namespace soybean {
namespace {

double operand_bytes(const DeviceProgram& program, const Compute& kernel) {
  int64_t bytes = 0;
  const auto add = [&](const std::vector<Address>& addresses, const std::vector<Box>& boxes) {
    for (size_t i = 0; i < addresses.size(); ++i) {
      if (addresses[i].buffer >= 0)
        bytes += boxes[i].volume() * element_bytes(program.buffers[addresses[i].buffer].type);
    }
  };
  add(kernel.inputs, kernel.tile.inputs);
  add(kernel.outputs, kernel.tile.outputs);
  return static_cast<double>(bytes);
}

}  // namespace

LayerProfile::LayerProfile(const ModelGraphs& graphs, const Processor& rates)
    : rates_(rates), passes_per_step_(static_cast<double>(graphs.microbatches())) {
  const Graph& graph = *graphs.planned().graph;
  loss_group_ = graph.producer(graph.results()[graphs.planned().loss.value()]).group;
  const std::vector<int> starts = layer_starts(graph);
  for (int group = 0; group < std::ssize(starts); ++group) {
    if (starts[group] == group) rows_.push_back({graph.groups()[group].layer, graph.groups()[group].op});
    row_of_group_.push_back(rows_.size() - 1);
  }
}

void LayerProfile::add(const StepResult& step) {
  for (size_t worker = 0; worker < step.spans.size(); ++worker) {
    samples_ += static_cast<double>(step.program->first_samples.size()) / passes_per_step_;
    const std::vector<Instruction>& instructions = step.program->devices[worker].instructions;
    double forward_end = 0;
    for (size_t i = 0; i < instructions.size(); ++i) {
      Row& row = rows_[row_of_group_[instructions[i].group]];
      const double seconds = step.spans[worker][i].end - step.spans[worker][i].begin;
      const std::span<const Compute> kernels = instructions[i].kernels();
      (kernels.empty() ? row.transfer_seconds : row.kernel_seconds) += seconds;
      if (kernels.empty()) continue;
      for (const Compute& compute : kernels) {
        row.flops += compute.flops;
        row.limit_seconds += std::max(compute.flops / rates_.flops,
                                      operand_bytes(step.program->devices[worker], compute) / rates_.memory_bandwidth);
      }
      kernel_seconds_ += seconds;
      if (instructions[i].group == loss_group_) forward_end = step.spans[worker][i].end;
    }
    if (forward_end > 0) forward_seconds_ += forward_end - step.spans[worker].front().begin;
  }
}

double LayerProfile::limit_seconds() const {
  double sum = 0;
  for (const Row& row : rows_) sum += row.limit_seconds;
  return sum / samples_;
}

Json LayerProfile::json() const {
  Json layers = Json::array();
  for (const Row& row : rows_) {
    layers.push_back({{"name", row.name},
                      {"op", row.op},
                      {"seconds", row.kernel_seconds / samples_},
                      {"transfer_seconds", row.transfer_seconds / samples_},
                      {"flops", row.flops / samples_},
                      {"limit_seconds", row.limit_seconds / samples_},
                      {"share", row.kernel_seconds / kernel_seconds_}});
  }
  return layers;
}

std::string LayerProfile::table() const {
  Table table({"layer", "op", "kernels", "GFLOP/s", "of limit", "share", "transfers"}, 2);
  for (const Row& row : rows_) {
    if (row.kernel_seconds + row.transfer_seconds == 0) continue;
    table.add({row.name, row.op, format_duration(row.kernel_seconds / samples_),
               row.flops > 0 ? fmt::format("{:.1f}", row.flops / row.kernel_seconds / 1e9) : "-",
               row.kernel_seconds > 0 ? fmt::format("{:.0f}%", 100 * row.limit_seconds / row.kernel_seconds) : "-",
               fmt::format("{:.1f}%", 100 * row.kernel_seconds / kernel_seconds_),
               row.transfer_seconds > 0 ? format_duration(row.transfer_seconds / samples_) : "-"});
  }
  return table.format();
}

}  // namespace soybean
