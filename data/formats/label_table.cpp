#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "data/formats/csv.h"
#include "data/formats/formats.h"
#include "data/formats/image_finder.h"
#include "data/formats/image_list.h"
#include "data/image/image_file.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

constexpr std::string_view kLabelColumns = "label labels class classname category target y species breed diagnosis";

/// A table with a row for each image, and what its columns mean.
class LabelTable {
 public:
  LabelTable(const std::filesystem::path& path, const DataRequest& request)
      : source_(path), request_(request), rows_(read_csv(path)), finder_(path.parent_path()) {
    if (const DataSplit split = split_named(path.filename().string()); split != DataSplit::None) split_ = split;
    const std::vector<std::string> first = rows_.front().cells;
    if (rows_.size() > 1 && std::ranges::none_of(first, [&](const std::string& cell) { return names_image(cell); })) {
      header_ = first;
      rows_.erase(rows_.begin());
    }
    find_columns();
  }

  std::optional<DataParts> open() {
    const bool needs_answers = request_.answers != DataRequest::Answers::None;
    if (needs_answers && answer_columns_.empty()) return std::nullopt;
    std::vector<std::string> classes;
    const Answers answers = !needs_answers  ? Answers{std::vector<int64_t>(rows_.size())}
                            : has_targets() ? read_targets()
                                            : read_labels(classes);

    const auto images = std::make_shared<ImageList>();
    std::map<std::string, int> first_rows;
    for (int i = 0; i < std::ssize(rows_); ++i) {
      const auto [first, is_new] = first_rows.try_emplace(image_of(rows_[i]), i);
      if (answers.labels[i] != answers.labels[first->second] ||
          !std::ranges::equal(answers.target(i), answers.target(first->second)))
        throw fault(rows_[i],
                    fmt::format("line {} has {} too, with another label", rows_[first->second].line, first->first));
      images->add(first->first, i);
    }
    DataParts parts = open_images(source_, images, request_, answers);
    warn_of_like_names(classes, parts.warnings);
    parts.classes = std::move(classes);
    if (split_column_) part_by_column(*images, parts);
    return parts;
  }

 private:
  InputError fault(const CsvRow& row, const std::string& what) const {
    return InputError("{}:{}: {}", source_, row.line, what);
  }
  std::string word_of(size_t column) const { return header_.empty() ? "" : join(words_in(header_[column]), ""); }

  bool names_image(const std::string& cell) {
    try {
      return has_image_extension(cell) || finder_.find(cell, split_);
    } catch (const InputError&) {
      return true;
    }
  }

  /// A label, or the row numbers that pandas writes, may name an image by chance.
  int likeness_to_images(size_t column) {
    const std::string& cell = rows_.front().cells[column];
    if (!names_image(cell)) return 0;
    const std::string word = word_of(column);
    if (has_image_extension(cell) || matches_pattern("*im[ag]*", word) || matches_pattern("*file*", word)) return 4;
    return is_among(word, kLabelColumns) ? 1 : word.empty() || word == "unnamed" ? 2 : 3;
  }

  void find_columns() {
    std::vector<size_t> columns(rows_.front().cells.size());
    std::iota(columns.begin(), columns.end(), 0);
    image_column_ = std::ranges::max(columns, {}, [&](size_t column) { return likeness_to_images(column); });
    if (likeness_to_images(image_column_) == 0)
      throw fault(rows_.front(),
                  "no value names an image in or below the table's folder. It needs a column of image files, and one "
                  "of labels.");
    std::vector<size_t> named;
    for (const size_t column : columns) {
      const std::string word = word_of(column);
      const bool is_blank = std::ranges::all_of(rows_, [&](const CsvRow& row) { return row.cells[column].empty(); });
      if (column == image_column_ || is_blank || (!header_.empty() && (header_[column].empty() || word == "unnamed")))
        continue;
      if (is_among(word, "split subset set dataset")) {
        split_column_ = column;
        continue;
      }
      answer_columns_.push_back(column);
      if (is_among(word, kLabelColumns)) named.push_back(column);
    }
    // Tiny ImageNet's has a box after each label.
    if (header_.empty() && source_.ends_with("_annotations.txt") && answer_columns_.size() > 1)
      answer_columns_ = {answer_columns_.front()};
    if (named.size() > 1) std::erase_if(named, [&](size_t column) { return word_of(column) != "label"; });
    if (named.size() == 1 && (request_.output.empty() || volume(request_.output) != std::ssize(answer_columns_)))
      answer_columns_ = named;
  }

  bool has_targets() const {
    if (request_.answers != DataRequest::Answers::Chances) return request_.answers == DataRequest::Answers::Numbers;
    return answer_columns_.size() > 1 ||
           (volume(request_.output) == 1 && parse_real(rows_.front().cells[answer_columns_.front()]));
  }

  Answers read_targets() const {
    const bool are_chances = request_.answers == DataRequest::Answers::Chances;
    Answers answers{std::vector<int64_t>(rows_.size())};
    for (const CsvRow& row : rows_) {
      for (const size_t column : answer_columns_) {
        const double value = parse_real(row.cells[column]).value_or(NAN);
        if (are_chances ? !(value >= 0 && value <= 1) : !(std::abs(value) < 1e38))
          throw fault(row, fmt::format("'{}' must be a number{}, with a point and no comma or unit", row.cells[column],
                                       are_chances ? " from 0 to 1" : ""));
        answers.targets.push_back(static_cast<float>(value));
      }
    }
    return answers;
  }

  /// With several columns, the name of the one that holds a 1.
  std::string label_of(const CsvRow& row) const {
    if (answer_columns_.size() == 1) {
      const std::string& cell = row.cells[answer_columns_.front()];
      if (cell.empty()) throw fault(row, "the label is missing");
      // pandas writes whole numbers as 3.0 once a column has had a gap.
      const bool is_whole = cell.ends_with(".0") && parse_integer(cell.substr(0, cell.size() - 2));
      return is_whole ? cell.substr(0, cell.size() - 2) : cell;
    }
    std::vector<size_t> others;
    std::ranges::copy_if(answer_columns_, std::back_inserter(others),
                         [&](size_t column) { return parse_real(row.cells[column]) != 0; });
    if (!header_.empty() && others.size() == 1 && parse_real(row.cells[others.front()]) == 1)
      return header_[others.front()];
    throw fault(row,
                "it is not clear which column has the label. Name that one 'label' in the first line; or for several "
                "labels to an image, set train.loss to bce.");
  }

  Answers read_labels(std::vector<std::string>& classes) const {
    std::vector<std::string> names;
    for (const CsvRow& row : rows_) {
      if (!is_plain_text(names.emplace_back(composed(label_of(row)))))
        throw fault(row, "the label is not UTF-8 text on one line; save the file as CSV in UTF-8");
    }
    const std::set<std::string> sorted(names.begin(), names.end());
    classes.assign(sorted.begin(), sorted.end());
    if (!numbers_in(classes).empty())
      std::ranges::sort(classes, {}, [](const std::string& name) { return parse_integer(name); });
    std::map<std::string, int64_t> places;
    for (const std::string& name : classes) places.emplace(name, std::ssize(places));
    Answers answers;
    for (const std::string& name : names) answers.labels.push_back(places[name]);
    return answers;
  }

  void warn_of_like_names(const std::vector<std::string>& classes, std::vector<std::string>& warnings) const {
    std::map<std::string, std::string> seen;
    for (const std::string& name : classes) {
      if (const auto [other, is_new] = seen.try_emplace(lower_case(name), name); !is_new)
        warnings.push_back(fmt::format("{} has the labels '{}' and '{}', which are taken as two classes", source_,
                                       other->second, name));
    }
  }

  DataSplit split_of(const CsvRow& row) const {
    const DataSplit split = split_column_ ? split_named(row.cells[*split_column_]) : split_;
    if (split != DataSplit::None) return split;
    throw fault(row,
                fmt::format("the split must be train, val or test, not '{}'", row.cells[split_column_.value_or(0)]));
  }

  std::string image_of(const CsvRow& row) {
    const DataSplit split = split_of(row);
    std::optional<std::string> path;
    try {
      path = finder_.find(row.cells[image_column_], split);
    } catch (const InputError& error) {
      throw fault(row, error.what());
    }
    if (!path)
      throw fault(row, fmt::format("there is no image '{}' in or below the table's folder", row.cells[image_column_]));
    return *path;
  }

  void part_by_column(const ImageList& images, DataParts& parts) const {
    std::map<DataSplit, std::vector<int64_t>> samples;
    for (int64_t i = 0; i < images.size(); ++i) samples[split_of(rows_[images.label(i)])].push_back(i);
    const std::shared_ptr<const Dataset> all = std::move(parts.train);
    const auto part = [&](DataSplit split) {
      return samples.contains(split) ? make_subset(all, samples[split]) : nullptr;
    };
    parts.is_test = !samples.contains(DataSplit::Validation);
    parts.train = part(DataSplit::Train);
    parts.held_out = part(parts.is_test ? DataSplit::Test : DataSplit::Validation);
  }

  std::string source_;
  const DataRequest& request_;
  std::vector<CsvRow> rows_;
  ImageFinder finder_;
  /// Empty if the first line is an image's already.
  std::vector<std::string> header_;
  /// Of all rows, unless a column has each one's.
  DataSplit split_ = DataSplit::Train;
  std::optional<size_t> split_column_;
  size_t image_column_ = 0;
  std::vector<size_t> answer_columns_;
};

}  // namespace

std::optional<DataParts> open_label_table(const std::filesystem::path& table, const DataRequest& request) {
  return LabelTable(table, request).open();
}

}  // namespace soybean
