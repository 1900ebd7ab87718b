#include "engine/core/error.h"

#include <algorithm>
#include <numeric>

#include "engine/core/text.h"

namespace soybean {
namespace {

/// The number of insertions, deletions, replacements and swaps of neighbours that turn `a` into `b`.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> before_last(b.size() + 1);
  std::vector<size_t> last(b.size() + 1);
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (size_t i = 1; i <= a.size(); ++i) {
    before_last.swap(last);
    last.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({last[j] + 1, row[j - 1] + 1, last[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], before_last[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

void fail_assertion(const char* condition, const char* file, int line) {
  throw std::logic_error(fmt::format("{}:{}: '{}' does not hold; this is a bug in SoyBean", file, line, condition));
}

std::string suggest(std::string_view word, const std::vector<std::string>& choices) {
  const std::string typed = lower_case(word);
  const std::string* nearest = nullptr;
  size_t least = std::max<size_t>(1, (typed.size() + 1) / 3) + 1;
  for (const std::string& choice : choices) {
    // "kernel_size" and "out_channels" are far from "kernel" and "out" by edits, and plainly mean them.
    const bool extends = choice.size() >= 3 && typed.starts_with(choice);
    const size_t distance = std::min(edit_distance(typed, choice), extends ? size_t{2} : typed.size() + choice.size());
    if (distance < least) {
      least = distance;
      nearest = &choice;
    }
  }
  if (nearest != nullptr) return fmt::format("did you mean '{}'?", *nearest);
  return choices.empty() ? "it takes none" : fmt::format("choose from {}", fmt::join(choices, ", "));
}

}  // namespace soybean
