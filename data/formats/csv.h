#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace soybean {

inline constexpr size_t kMaxCsvBytes = size_t{256} << 20U;

struct CsvRow {
  /// From 1.
  int64_t line = 0;
  /// Without spaces around them.
  std::vector<std::string> cells;
};

/// The rows that are not blank, all as long as the first, of a UTF-8 file. They are parted by the comma, semicolon or
/// tab that the first has most of, or in a .txt file with none of those by spaces. Throws InputError with the line.
std::vector<CsvRow> read_csv(const std::filesystem::path& path);

}  // namespace soybean
