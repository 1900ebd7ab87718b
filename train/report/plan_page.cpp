#include "train/report/plan_page.h"

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "train/report/plan_words.h"
#include "train/report/tile_picture.h"

namespace soybean {
namespace {

constexpr std::string_view kStyle = R"(
body { font: 14px/1.45 system-ui, sans-serif; color: #1d2530; background: #fff; max-width: 1180px; margin: 28px auto; padding: 0 20px }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 17px; margin: 28px 0 6px } p, small, th { color: #566170 } p { margin: 4px 0 }
table { border-collapse: collapse; width: 100% } th { text-align: left; font-weight: 500 }
td, th { padding: 5px 14px 5px 0; border-bottom: 1px solid #e4e8ee; vertical-align: middle; overflow-wrap: anywhere }
small { display: block; font-size: 12px } svg { display: block } svg text { font-size: 9px; text-anchor: middle; fill: #1d2530 }
.edge { fill: none; stroke: #1d2530; stroke-width: .7 } .bar { min-width: 96px; white-space: nowrap }
.bar i { display: block; height: 7px; border-radius: 2px; background: #9aa7b8 } .chosen .bar i, .layers .bar i { background: #2f7d4f }
.bar span { display: block; border-radius: 2px; background: #e4e8ee } .answer { font-size: 18px; color: #1d2530; margin: 14px 0 4px }
.key { display: inline-block; min-width: 24px; text-align: center; color: #1d2530 }
)";

std::string escape_html(std::string_view text) {
  std::string result;
  for (const char c : printable(text)) {
    const size_t at = std::string_view("&<>\"'").find(c);
    result +=
        at == std::string_view::npos ? std::string(1, c) : std::array{"&amp;", "&lt;", "&gt;", "&quot;", "&#39;"}[at];
  }
  return result;
}

std::string figure_text(int64_t bytes) { return bytes > 0 ? format_bytes(bytes) : "–"; }
std::string figure_text(double seconds) { return format_duration(seconds); }

/// A cell with the figure that `of` gives for `row`, and a bar of its share of the largest in `rows`.
template <typename Row, typename Of>
std::string bar_cell(const std::vector<Row>& rows, const Row& row, Of of) {
  double most = 0;
  for (const Row& other : rows) most = std::max(most, static_cast<double>(of(other)));
  return fmt::format("<td class='bar'>{}<i style='width:{:.1f}%'></i></td>", figure_text(of(row)),
                     most > 0 ? 100 * static_cast<double>(of(row)) / most : 0);
}

std::string devices_section(const PlanReport& report) {
  const auto cell = [](const std::string& text, double share) {
    return fmt::format("<td class='bar'>{}<span><i style='width:{:.1f}%'></i></span></td>", text,
                       100 * std::clamp(share, 0.0, 1.0));
  };
  std::string html = "<h2>Devices</h2><table class='layers'><tr><th>device<th>layers<th>memory<th>busy</tr>";
  for (const DeviceRow& row : device_rows(report)) {
    const DeviceReport& own = row.most;
    const double load =
        own.memory_bytes > 0 ? static_cast<double>(own.peak_memory_bytes) / static_cast<double>(own.memory_bytes) : 0;
    html +=
        fmt::format("<tr><td><b>{}</b> {}</td><td>{}</td>{}{}</tr>\n", row.numbers, escape_html(own.name),
                    escape_html(own.layers), cell(row.memory_in_words(), load), cell(row.busy_in_words(), row.busy));
  }
  return html + "</table>";
}

std::string baselines_section(const PlanReport& report) {
  std::string html =
      "<h2>Beside the baselines</h2><table><tr><th>plan<th>predicted step<th>sent per step<th>memory per "
      "device<th>" +
      (report.yardstick() != nullptr ? "speed-up over " + report.yardstick()->name : "") + "</tr>";
  const std::vector<Contender>& rows = report.contenders;
  for (const Contender& row : rows) {
    html +=
        fmt::format("<tr{}><td><b>{}</b>{}</td>{}{}{}<td>{}</td></tr>\n", &row == rows.data() ? " class='chosen'" : "",
                    escape_html(row.name), row.fits ? "" : "<small>does not fit</small>",
                    bar_cell(rows, row, [](const Contender& c) { return c.timeline.seconds; }),
                    bar_cell(rows, row, [](const Contender& c) { return c.traffic.total; }),
                    bar_cell(rows, row, [](const Contender& c) { return c.peak_memory; }), report.speedup(row));
  }
  return html + "</table>";
}

std::string cuts_section(const PlanReport& report) {
  const Cuts& cuts = report.planned.plan.cuts;
  if (cuts.empty()) return "";
  std::string html = "<h2>Bytes across each cut, the slowest link first</h2><table><tr><th>plan";
  std::vector<int64_t> all;
  // Plans on other devices have other cuts.
  std::vector<Contender> rows = report.contenders;
  std::erase_if(rows, [&](const Contender& row) { return row.devices_used != device_count(cuts); });
  for (const Contender& row : rows) all.insert(all.end(), row.traffic.per_cut.begin(), row.traffic.per_cut.end());
  for (int cut = 0; cut < std::ssize(cuts); ++cut)
    html += fmt::format("<th>{} sides of {}", cuts[cut], plural(cut_stride(cuts, cut), "device"));
  for (const Contender& row : rows) {
    html += fmt::format("</tr>\n<tr{}><td><b>{}</b></td>", &row == rows.data() ? " class='chosen'" : "",
                        escape_html(row.name));
    for (const int64_t bytes : row.traffic.per_cut) html += bar_cell(all, bytes, [](int64_t value) { return value; });
  }
  return html + "</tr></table>";
}

std::string operand_cell(const Group& group, const Access* access, const Split& split, const Plan& plan, bool written) {
  if (access == nullptr || access->dims.empty()) return "<td></td>";
  const int copies = count_copies(*access, split, plan.cuts);
  const auto has_halo = [&](int index) {
    const int dim = access->dim_of(index);
    return dim >= 0 && access->dims[dim].window && access->dims[dim].window->span() > access->dims[dim].window->stride;
  };
  return fmt::format("<td>{}<small>{}{}{}</small></td>", tile_picture(group.indices, *access, split, plan),
                     to_string(access->shape()),
                     copies > 1 ? fmt::format(", {} {}", copies, written ? "partial sums" : "copies") : "",
                     std::any_of(split.begin(), split.end(), has_halo) ? ", halos" : "");
}

std::string layers_section(const PlanReport& report, const Graph& graph) {
  const Plan& plan = report.planned.plan;
  std::string html =
      "<h2>Layers</h2><p>Batch and height run down, channels and width across. A tile is striped with the devices that "
      "hold it: ";
  for (int device = 0; device < plan.devices_used(); device += std::max(plan.devices_used() / 16, 1)) {
    html += fmt::format("<span class='key' style='background:{}'>{}</span>", device_colour(device, plan.devices_used()),
                        plan.device_id(device));
  }
  html +=
      "</p><table class='layers'><tr><th>layer<th>input<th>weight<th>output<th>sent<th>memory<th>predicted time</tr>\n";
  const LayerRows rows = fold_blocks(report.layers);
  for (const LayerReport& row : rows) {
    const Group& group = graph.groups()[row.group];
    const Node& node = graph.nodes()[group.nodes.front()];
    const Access* weight = nullptr;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (graph.tensor(node.inputs[i]).kind == TensorKind::Parameter) weight = &node.binding.inputs[i];
    }
    html += fmt::format("<tr><td><b>{}</b> {}<small>{}</small></td>", escape_html(row.name), escape_html(row.op),
                        escape_html(row.split));
    if (weight == nullptr && row.bytes == 0 && &row != rows.data()) {
      html += "<td colspan='3'><small>tiles stay where they are</small></td>";
    } else {
      const Split& split = plan.splits[row.group];
      html += operand_cell(group, node.binding.inputs.data(), split, plan, false) +
              operand_cell(group, weight, split, plan, false) +
              operand_cell(group, node.binding.outputs.data(), split, plan, true);
    }
    html += bar_cell(rows, row, [](const LayerReport& layer) { return layer.bytes; }) +
            bar_cell(rows, row, [](const LayerReport& layer) { return layer.memory_bytes; }) +
            bar_cell(rows, row, [](const LayerReport& layer) { return layer.seconds; }) + "</tr>\n";
  }
  return html + "</table>";
}

}  // namespace

std::string plan_page(const PlanReport& report, const Graph& graph) {
  const std::string title =
      fmt::format("{} on {}", escape_html(report.model), plural(report.planned.plan.devices(), "device"));
  return fmt::format(
      "<!doctype html>\n<html lang='en'><head><meta charset='utf-8'><meta name='viewport' "
      "content='width=device-width'>\n"
      "<title>{0}</title><style>{1}</style></head>\n<body><h1>{0}</h1><p>{2}.</p><p class='answer'><b>{3}</b></p>"
      "<p>{4} {5}</p><p>{6} {7}{8}</p>\n{9}\n{10}\n{11}\n{12}</body></html>\n",
      title, kStyle, model_in_words(report), speed_in_words(report), limit_in_words(report),
      escape_html(fmt::to_string(fmt::join(report.notes, " "))), escape_html(report.machine),
      escape_html(report.accuracy), report.simulated ? "" : " At this size, times and memory are estimates.",
      devices_section(report), baselines_section(report), cuts_section(report), layers_section(report, graph));
}

}  // namespace soybean
