#include "tiling/plan/cards.h"

#include <algorithm>

#include "engine/core/fields.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

Card parse_card(const YamlNode& entry, const Fields& file) {
  const Fields own(&entry, entry.key);
  const Fields family(file.require("families").find(own.text("family")), "its family");
  const Fields link(file.require("links").find(own.text("link")), "its link");
  std::vector<double> tflops = own.reals("tflops", {});
  tflops.resize(3);
  const double tensor = 1e12 * family.real("tensor", {});
  return {{.flops = tflops[0] * 1e12 * family.real("fp32", {}),
           .memory_bandwidth = own.real("gbps", {}) * 1e9 * file.real("memory_share", {}),
           .kernel_latency = file.real("kernel_latency", {}),
           .memory = parse_bytes(own.text("memory")).value(),
           .tf32_flops = tflops[1] * tensor,
           .bf16_flops = tflops[2] * tensor,
           .attention_share = family.real("attention", {}),
           .multiprocessors = static_cast<int>(own.integer("multiprocessors", {})),
           .name = entry.key,
           .is_card = true},
          {own.text("link"), 1, link.real("bandwidth", {}), link.real("latency", {})},
          own.texts("names")};
}

}  // namespace

const std::vector<Card>& cards() {
  static const std::vector<Card> all = [] {
    std::vector<Card> found;
    for (const auto& [name, text] : card_files()) {
      const YamlNode node = parse_yaml(text, name);
      const Fields file(&node, name);
      for (const YamlNode& entry : file.require("cards").items) found.push_back(parse_card(entry, file));
    }
    return found;
  }();
  return all;
}

std::vector<std::string> card_names() {
  std::vector<std::string> names;
  for (const Card& card : cards()) names.push_back(card.processor.name);
  return names;
}

const Card* find_card(std::string_view name) {
  std::string ours = lower_case(name);
  std::ranges::replace(ours, ' ', '-');
  const auto found = std::ranges::find_if(cards(), [&](const Card& card) {
    return card.processor.name == ours ||
           std::ranges::any_of(card.endings, [&](const std::string& ending) { return name.ends_with(ending); });
  });
  return found != cards().end() ? &*found : nullptr;
}

}  // namespace soybean
