#pragma once

#include <string>
#include <vector>

namespace soybean {

/// Text in aligned columns.
class Table {
 public:
  /// The first `text_columns` are aligned left, and the rest, which hold numbers, right.
  Table(std::vector<std::string> header, size_t text_columns) : rows_{std::move(header)}, text_columns_(text_columns) {}

  void add(const std::vector<std::string>& row);
  /// Each line ends with a newline.
  std::string format() const;

 private:
  std::vector<std::vector<std::string>> rows_;
  size_t text_columns_;
};

}  // namespace soybean
