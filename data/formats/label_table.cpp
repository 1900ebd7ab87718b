#include <cmath>
#include <map>
#include <set>

#include "data/formats/csv.h"
#include "data/formats/folder_layout.h"
#include "data/formats/formats.h"
#include "data/formats/image_finder.h"
#include "data/formats/image_list.h"
#include "data/formats/table_columns.h"
#include "data/image/image_file.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

/// A table in a folder such as "annotations" has its images beside that.
std::filesystem::path folder_of_images(const std::filesystem::path& table) {
  const std::filesystem::path folder = table.parent_path();
  const bool is_apart = is_among(lower_case(folder.filename().string()), "annotations labels meta metadata csv splits");
  return is_apart && FolderLayout(folder).folders.empty() ? folder.parent_path() : folder;
}

/// A table with a row for each image, and what its columns mean.
class LabelTable {
 public:
  LabelTable(const std::filesystem::path& path, const DataRequest& request)
      : source_(path),
        request_(request),
        rows_(read_csv(path)),
        finder_(folder_of_images(path)),
        split_(split_named(path.filename().string())),
        columns_(source_, rows_, request.output.empty() ? 0 : volume(request.output),
                 [this](const std::string& cell) { return look_up(cell); }) {}

  std::optional<DataParts> open() {
    const bool needs_answers = request_.answers != DataRequest::Answers::None;
    if (needs_answers && columns_.answers.empty()) return std::nullopt;
    std::vector<std::string> warnings;
    if (needs_answers && drop_unlabelled_tests())
      warnings.push_back(source_ + " has no labels for its test rows, so they are not scored");
    std::vector<std::string> classes;
    const Answers answers = !needs_answers  ? Answers{std::vector<int64_t>(rows_.size())}
                            : has_targets() ? read_targets(classes)
                                            : read_labels(classes);

    const auto images = std::make_shared<ImageList>();
    std::map<std::string, int> first_rows;
    for (int i = 0; i < std::ssize(rows_); ++i) {
      const auto [first, is_new] = first_rows.try_emplace(image_of(rows_[i]), i);
      if (answers.labels[i] != answers.labels[first->second] ||
          !std::ranges::equal(answers.target(i), answers.target(first->second)))
        throw fault(rows_[i],
                    fmt::format("line {} has {} too, with another label", rows_[first->second].line, first->first));
      if (warnings.empty() && split_of(rows_[i]) != split_of(rows_[first->second]))
        warnings.push_back(fmt::format("{}: lines {} and {} have {} in two splits", source_, rows_[first->second].line,
                                       rows_[i].line, first->first));
      images->add(first->first, i);
    }
    DataParts parts = open_images(source_, images, request_, answers);
    warn_of_odd_names(classes, warnings);
    parts.warnings.insert(parts.warnings.end(), warnings.begin(), warnings.end());
    parts.classes = std::move(classes);
    if (columns_.split) part_by_column(*images, parts);
    return parts;
  }

 private:
  InputError fault(const CsvRow& row, const std::string& what) const {
    return InputError("{}:{}: {}", source_, row.line, what);
  }

  std::optional<std::string> look_up(const std::string& cell) {
    try {
      const std::optional<std::string> path = finder_.find(cell, split_);
      return path || !has_image_extension(cell) ? path : cell;
    } catch (const InputError&) {
      return cell;
    }
  }

  /// Whether there were test rows, none with a label, beside others.
  bool drop_unlabelled_tests() {
    const auto is_test = [&](const CsvRow& row) { return split_of(row) == DataSplit::Test; };
    const auto is_needed = [&](const CsvRow& row) {
      return is_test(row) && !row.cells[columns_.answers.front()].empty();
    };
    return !std::ranges::all_of(rows_, is_test) && std::ranges::none_of(rows_, is_needed) &&
           std::erase_if(rows_, is_test) > 0;
  }

  bool has_targets() const {
    if (request_.answers != DataRequest::Answers::Chances) return request_.answers == DataRequest::Answers::Numbers;
    return columns_.answers.size() > 1 ||
           (volume(request_.output) == 1 && parse_real(rows_.front().cells[columns_.answers.front()]));
  }

  /// Several outputs are named by their columns.
  Answers read_targets(std::vector<std::string>& names) const {
    for (const size_t column : columns_.answers) {
      if (!columns_.header.empty() && request_.output.size() == 1)
        names.push_back(printable(composed(columns_.header[column])));
    }
    if (names.size() == 1 || std::set(names.begin(), names.end()).size() < names.size()) names.clear();

    const bool are_chances = request_.answers == DataRequest::Answers::Chances;
    Answers answers{std::vector<int64_t>(rows_.size())};
    for (const CsvRow& row : rows_) {
      for (const size_t column : columns_.answers) {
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
    if (columns_.answers.size() == 1) {
      const std::string& cell = row.cells[columns_.answers.front()];
      if (cell.empty()) throw fault(row, "the label is missing");
      // pandas writes whole numbers as 3.0 once a column has had a gap.
      const bool is_whole = cell.ends_with(".0") && parse_integer(cell.substr(0, cell.size() - 2));
      return is_whole ? cell.substr(0, cell.size() - 2) : cell;
    }
    std::vector<size_t> others;
    std::ranges::copy_if(columns_.answers, std::back_inserter(others),
                         [&](size_t column) { return parse_real(row.cells[column]) != 0; });
    if (!columns_.header.empty() && others.size() == 1 && parse_real(row.cells[others.front()]) == 1)
      return columns_.header[others.front()];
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

  void warn_of_odd_names(const std::vector<std::string>& classes, std::vector<std::string>& warnings) const {
    std::map<std::string, std::string> seen;
    for (const std::string& name : classes) {
      if (is_among(name, "NA N/A n/a #N/A NULL null NaN nan <NA>"))
        warnings.push_back(
            fmt::format("{} has the label '{}', which is taken as a class. If it means that the label is missing, "
                        "remove those rows.",
                        source_, name));
      if (const auto [other, is_new] = seen.try_emplace(lower_case(name), name); !is_new)
        warnings.push_back(fmt::format("{} has the labels '{}' and '{}', which are taken as two classes", source_,
                                       other->second, name));
    }
  }

  DataSplit split_of(const CsvRow& row) const {
    if (!columns_.split) return split_;
    const std::string& cell = row.cells[*columns_.split];
    if (columns_.split_is_switch) {
      if (is_among(lower_case(cell), "true 1 yes")) return DataSplit::Validation;
      if (is_among(lower_case(cell), "false 0 no")) return DataSplit::Train;
    } else if (split_named(cell) != DataSplit::None) {
      return split_named(cell);
    }
    throw fault(row, fmt::format("the split must be {}, not '{}'",
                                 columns_.split_is_switch ? "true or false" : "train, val or test", cell));
  }

  std::string image_of(const CsvRow& row) {
    const DataSplit split = split_of(row);
    std::optional<std::string> path;
    try {
      path = finder_.find(row.cells[columns_.image], split);
    } catch (const InputError& error) {
      throw fault(row, error.what());
    }
    if (!path)
      throw fault(row, fmt::format("there is no image '{}' in or below the table's folder", row.cells[columns_.image]));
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
  /// Of all rows, unless a column has each one's.
  DataSplit split_;
  TableColumns columns_;
};

}  // namespace

std::optional<DataParts> open_label_table(const std::filesystem::path& table, const DataRequest& request) {
  return LabelTable(table, request).open();
}

}  // namespace soybean
