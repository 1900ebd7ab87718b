#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tiling/plan/topology.h"

namespace soybean {

/// A GPU that people own or rent, with the rates that it reaches in training.
struct Card {
  Processor processor;
  /// What usually joins several in a machine.
  Link link;
  /// The driver's name for it ends with one of these.
  std::vector<std::string> endings;
};

/// The text of each file in configs/cards, by name.
const std::map<std::string, std::string>& card_files();

/// All that those have, in their order.
const std::vector<Card>& cards();
std::vector<std::string> card_names();
/// By our name, in any letter case and with spaces for hyphens, or by the driver's; null if there is none.
const Card* find_card(std::string_view name);

}  // namespace soybean
