#include "data/formats/csv.h"

#include <algorithm>

#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/file_kind.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

constexpr size_t kMostCells = size_t{1} << 26U;

std::string trimmed(std::string_view cell) {
  for (size_t before = 0; before != cell.size();) {
    before = cell.size();
    for (const std::string_view space : {" ", "\t", "\xc2\xa0"}) {
      if (cell.starts_with(space)) cell.remove_prefix(space.size());
      if (cell.ends_with(space)) cell.remove_suffix(space.size());
    }
  }
  return std::string(cell);
}

char find_separator(std::string_view text, bool allows_spaces) {
  text.remove_prefix(std::min(text.find_first_not_of(" \r\n"), text.size()));
  const std::string_view first = text.substr(0, text.find_first_of("\r\n"));
  const auto count = [&](char c) { return std::ranges::count(first, c); };
  const char most = std::ranges::max(std::string_view(",;\t"), {}, count);
  return count(most) == 0 && allows_spaces ? ' ' : most;
}

class CsvParser {
 public:
  CsvParser(std::string source, std::string_view text, char separator)
      : source_(std::move(source)), rest_(text), separator_(separator) {}

  bool is_done() const { return rest_.empty(); }

  /// Without the empty cells at its end.
  CsvRow row() {
    CsvRow row{line_, {cell()}};
    while (take(separator_)) row.cells.push_back(cell());
    take('\r');
    take('\n');
    ++line_;
    while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
    return row;
  }

 private:
  bool take(char c) {
    const bool is_next = rest_.starts_with(c);
    if (is_next) rest_.remove_prefix(1);
    return is_next;
  }

  std::string_view take_until(std::string_view ends) {
    const std::string_view part = rest_.substr(0, rest_.find_first_of(ends));
    rest_.remove_prefix(part.size());
    return part;
  }

  std::string cell() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size()));
    std::string text;
    // Within quotes, two stand for one.
    for (bool again = false; take('"'); again = true) {
      if (again) text += '"';
      text += take_until("\"");
      if (!take('"')) throw InputError("{}:{}: a quote is never closed", source_, line_);
    }
    line_ += std::ranges::count(text, '\n');
    text += take_until(std::string{separator_, '\r', '\n'});
    return trimmed(text);
  }

  std::string source_;
  std::string_view rest_;
  char separator_;
  int64_t line_ = 1;
};

}  // namespace

std::vector<CsvRow> read_csv(const std::filesystem::path& path) {
  refuse_known_kind(path, "a CSV file");
  const std::string content = read_text_file(path, kMaxCsvBytes);
  std::string_view text = content;
  if (text.find('\0') != std::string_view::npos)
    throw InputError("{} is not UTF-8 text, and may be UTF-16; save it as CSV in UTF-8", path.string());
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  CsvParser parser(path, text, find_separator(text, has_extension(path, ".txt")));
  // This tells Excel the separator.
  if (text.starts_with("sep=")) parser.row();
  std::vector<CsvRow> rows;
  while (!parser.is_done()) {
    CsvRow row = parser.row();
    if (row.cells.empty()) continue;
    const size_t width = (rows.empty() ? row : rows.front()).cells.size();

    if (row.cells.size() > width) {
      throw InputError(
          "{}:{}: it has {} values, and line {} has {}. Remove any title above the columns' names, and put a value "
          "that holds the separator in quotes.",
          path.string(), row.line, row.cells.size(), rows.front().line, width);
    }
    if ((rows.size() + 1) * width > kMostCells)
      throw InputError("{} has over {} values, which is the limit", path.string(), format_count(kMostCells));
    row.cells.resize(width);
    rows.push_back(std::move(row));
  }
  if (rows.empty()) throw InputError("{} is empty", path.string());
  return rows;
}

}  // namespace soybean
