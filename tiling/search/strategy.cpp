#include "tiling/search/strategy.h"

#include <algorithm>
#include <set>

#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

constexpr std::string_view kRecompute = "recompute";

const std::vector<std::string>& strategy_names() {
  static const std::vector<std::string> names = {"auto",   "data", "model",    "owt",
                                                 "tensor", "fsdp", "pipeline", "random:SEED"};
  return names;
}

/// What a part of a hybrid decides.
std::string direction_of(const std::string& part) {
  const std::string word = part.substr(0, part.find('='));
  return word == "fsdp" ? "data" : word;
}

Hybrid parse_hybrid(std::string_view text) {
  std::string bare = lower_case(text);
  std::erase(bare, ' ');
  Hybrid hybrid;
  std::set<std::string> seen;
  for (const std::string& part : split_text(bare, ',')) {
    const std::string word = direction_of(part);
    if (!seen.insert(word).second) throw InputError("strategy '{}' gives '{}' twice", text, word);
    hybrid.recomputes = hybrid.recomputes || part == kRecompute;
    if (part == kRecompute) continue;
    if (word != "data" && word != "tensor" && word != "pipeline") {
      throw InputError("strategy '{}' cannot have '{}'; {}", text, part,
                       suggest(word, {"data", "fsdp", "tensor", "pipeline", std::string(kRecompute)}));
    }
    const int64_t count = parse_integer(part.substr(part.find('=') + 1)).value_or(0);
    if (count < 1 || count > kMaxDevices / hybrid.devices()) {
      throw InputError("strategy '{}' needs a number of devices for '{}', as in data=2,tensor=2, and up to {} in all",
                       text, word, kMaxDevices);
    }
    (word == "data" ? hybrid.data : word == "tensor" ? hybrid.tensor : hybrid.pipeline) = static_cast<int>(count);
    hybrid.shards = hybrid.shards || part.starts_with("fsdp");
  }
  return hybrid;
}

}  // namespace

Strategy Strategy::parse(std::string_view text) {
  constexpr std::string_view kRandom = "random:";
  if (text.starts_with(kRandom)) {
    const std::optional<int64_t> seed = parse_integer(text.substr(kRandom.size()));
    if (!seed || *seed < 0) throw InputError("strategy '{}' needs a whole number for its seed, as in random:7", text);
    return {Kind::Random, static_cast<uint64_t>(*seed)};
  }
  if (text.find_first_of("=,") != std::string_view::npos) return {Kind::Hybrid, 0, parse_hybrid(text)};
  const std::vector<std::string>& names = strategy_names();
  const auto found = std::find(names.begin(), names.end(), text);
  if (found == names.end()) throw InputError("there is no strategy '{}'; {}", text, suggest(text, names));
  return {static_cast<Kind>(found - names.begin())};
}

std::string Strategy::name() const {
  if (kind != Kind::Hybrid)
    return kind == Kind::Random ? fmt::format("random:{}", seed) : strategy_names()[static_cast<size_t>(kind)];
  std::vector<std::string> parts;
  if (hybrid.data > 1 || hybrid.devices() == 1)
    parts.push_back(fmt::format("{}={}", hybrid.shards ? "fsdp" : "data", hybrid.data));
  if (hybrid.tensor > 1) parts.push_back(fmt::format("tensor={}", hybrid.tensor));
  if (hybrid.pipeline > 1) parts.push_back(fmt::format("pipeline={}", hybrid.pipeline));
  if (hybrid.recomputes) parts.emplace_back(kRecompute);
  return fmt::to_string(fmt::join(parts, ","));
}

std::vector<Strategy> hybrids_of(int devices) {
  std::vector<Strategy> all;
  for (int pipeline = 1; pipeline <= devices; ++pipeline) {
    for (int data = 1; devices % pipeline == 0 && data <= devices / pipeline; ++data) {
      if (devices / pipeline % data != 0) continue;
      all.push_back({Strategy::Kind::Hybrid, 0, {pipeline, data, devices / pipeline / data}});
      if (data > 1) all.emplace_back(Strategy(all.back())).hybrid.shards = true;
    }
  }
  return all;
}

std::vector<std::string> split_strategies(std::string_view text) {
  std::vector<std::string> all;
  std::set<std::string> open;
  for (const std::string& part : split_text(text, ',')) {
    const bool is_of_hybrid = part == kRecompute || part.find('=') != std::string::npos;
    if (!is_of_hybrid || open.contains(direction_of(part))) open.clear();
    open.empty() ? void(all.push_back(part)) : void(all.back() += "," + part);
    if (is_of_hybrid) open.insert(direction_of(part));
  }
  return all;
}

}  // namespace soybean
