#include "data/formats/table_columns.h"

#include <algorithm>
#include <array>
#include <set>

#include "data/formats/names.h"
#include "data/image/image_file.h"
#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

constexpr std::string_view kLabelColumns = "label labels class classname category target species breed diagnosis";

/// The judgements that are made of whole columns.
class ColumnJudge {
 public:
  ColumnJudge(const std::vector<std::string>& header, const std::vector<CsvRow>& rows) : header_(header), rows_(rows) {}

  std::string word(size_t column) const {
    return header_.empty() ? "" : fmt::to_string(fmt::join(words_in(header_[column]), ""));
  }
  bool says(size_t column, std::string_view list) const {
    return !header_.empty() && has_word_among(header_[column], list);
  }
  bool all(size_t column, FunctionRef<bool(const std::string&)> holds) const {
    return std::ranges::all_of(rows_, [&](const CsvRow& row) { return holds(row.cells[column]); });
  }
  bool counts_rows(size_t column) const {
    return !header_.empty() && (header_[column].empty() || is_among(word(column), "unnamed index idx no row"));
  }

  /// A label, or the row numbers that pandas writes, may name an image by chance.
  size_t find_images(const std::string& source, TableColumns::Lookup lookup) const {
    std::vector<Likeness> all;
    for (size_t column = 0; column < rows_.front().cells.size(); ++column) all.push_back(likeness(column, lookup));
    const auto best = std::ranges::max_element(all, {}, &Likeness::rank);
    if (best->rank[0] == 0)
      throw InputError(
          "{}:{}: no value names an image in or below the table's folder. It needs a column of image files, and one of "
          "labels.",
          source, rows_.front().line);
    const auto rival = std::find_if(best + 1, all.end(), [&](const Likeness& other) {
      return other.rank == best->rank && other.images != best->images;
    });
    if (rival != all.end())
      throw InputError("{}: columns {} and {} both name images. Name the right one 'image' in the first line.", source,
                       best - all.begin() + 1, rival - all.begin() + 1);
    return best - all.begin();
  }

  /// Those of `columns` whose names say most plainly that they have the label.
  std::vector<size_t> named_as_label(const std::vector<size_t>& columns) const {
    const bool has_x = std::ranges::any_of(columns, [&](size_t column) { return word(column) == "x"; });
    const auto plainness = [&](size_t column) {
      if (is_among(word(column), kLabelColumns)) return word(column) == "label" ? 4 : 3;
      return says(column, kLabelColumns) ? 2 : word(column) == "y" && !has_x ? 1 : 0;
    };
    int most = 1;
    for (const size_t column : columns) most = std::max(most, plainness(column));
    std::vector<size_t> named;
    std::ranges::copy_if(columns, std::back_inserter(named), [&](size_t column) { return plainness(column) == most; });
    return named;
  }

  bool are_one_hot(const std::vector<size_t>& columns) const {
    return columns.size() > 2 && std::ranges::all_of(rows_, [&](const CsvRow& row) {
             const auto count = [&](double value) {
               return std::ranges::count(columns, value, [&](size_t column) { return parse_real(row.cells[column]); });
             };
             return count(1) == 1 && count(0) == std::ssize(columns) - 1;
           });
  }

 private:
  struct Likeness {
    /// Most telling first.
    std::array<int64_t, 4> rank = {};
    std::vector<std::string> images;
  };

  Likeness likeness(size_t column, TableColumns::Lookup lookup) const {
    const size_t tried = std::min<size_t>(rows_.size(), 64);
    Likeness found;
    for (size_t i = 0; i < tried; ++i) {
      if (const auto image = lookup(rows_[i * rows_.size() / tried].cells[column])) found.images.push_back(*image);
    }
    const bool is_named = says(column, "image images img imgs file filename filepath path photo picture");
    const int name = says(column, kLabelColumns) || says(column, "mask") ? 0
                     : counts_rows(column)                               ? 1
                     : is_named                                          ? 3
                                                                         : 2;
    found.rank = {2 * found.images.size() > tried ? 2 : std::min<int64_t>(std::ssize(found.images), 1),
                  has_image_extension(rows_.front().cells[column]) ? 1 : 0, name,
                  std::ssize(std::set(found.images.begin(), found.images.end()))};
    return found;
  }

  const std::vector<std::string>& header_;
  const std::vector<CsvRow>& rows_;
};

bool starts_with_names(const std::vector<CsvRow>& rows, TableColumns::Lookup lookup) {
  const std::vector<std::string>& first = rows.front().cells;
  if (rows.size() < 2) return false;
  if (std::ranges::none_of(first, [&](const std::string& cell) { return lookup(cell).has_value(); })) return true;
  // pandas numbers the columns that it is given without names.
  for (size_t column = 0; column < first.size(); ++column) {
    if (first[column] != std::to_string(column)) return false;
  }
  return std::any_of(rows.begin() + 1, rows.end(), [](const CsvRow& row) { return row.cells.front() == "0"; });
}

}  // namespace

TableColumns::TableColumns(const std::string& source, std::vector<CsvRow>& rows, int64_t outputs, Lookup lookup) {
  const int64_t first_line = rows.front().line;
  if (starts_with_names(rows, lookup)) {
    header = rows.front().cells;
    rows.erase(rows.begin());
  }
  const ColumnJudge judge(header, rows);
  image = judge.find_images(source, lookup);
  for (size_t column = 0; column < rows.front().cells.size(); ++column) {
    if (column == image || judge.counts_rows(column) ||
        judge.all(column, [](const auto& cell) { return cell.empty(); }))
      continue;
    const bool is_switch = is_among(judge.word(column), "isvalid isval");
    if (is_switch || judge.word(column) == "split" ||
        (!judge.says(column, kLabelColumns) &&
         judge.all(column, [](const std::string& cell) { return split_named(cell) != DataSplit::None; }))) {
      split = column;
      split_is_switch = is_switch;
    } else {
      answers.push_back(column);
    }
  }
  // Tiny ImageNet's has a box after each label.
  if (header.empty() && source.ends_with("_annotations.txt") && answers.size() > 1) answers = {answers.front()};

  const std::vector<size_t> named = judge.named_as_label(answers);
  if (named.size() == 1 && outputs != std::ssize(answers) && !judge.are_one_hot(answers)) answers = named;
  const auto is_text = [&](size_t column) {
    return judge.all(column, [](const std::string& cell) { return !parse_real(cell); });
  };
  if (outputs > 0 && outputs != std::ssize(answers) && !std::ranges::all_of(answers, is_text))
    std::erase_if(answers, is_text);
  if (!header.empty() && answers.size() == 1 && !judge.says(answers[0], kLabelColumns) &&
      !judge.all(answers[0], [&](const std::string& cell) { return cell != header[answers[0]]; }) &&
      header[image] != "0")
    throw InputError("{}:{}: there is no image '{}' in or below the table's folder", source, first_line, header[image]);
}

}  // namespace soybean
