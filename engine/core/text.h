#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace soybean {

std::string lower_case(std::string_view text);
/// In Unicode's form NFC, where an accent is joined to its letter; macOS stores the two apart. Text that is not UTF-8
/// stays as it is.
std::string composed(std::string_view text);
inline bool same_name(std::string_view a, std::string_view b) { return a == b || composed(a) == composed(b); }
/// Whether a shell pattern matches all of a name.
bool matches_pattern(std::string_view pattern, std::string_view name);
/// The first ten, as "a, b, ..., j, and 5 more".
std::string join_some(const std::vector<std::string>& words);
/// "hash 1a2b3c4d", from the high half. Runs store it, so it must not change.
std::string short_hash(uint64_t hash);
std::vector<std::string> split_text(std::string_view text, char separator);

/// The whole of `text` as a number, or nothing.
std::optional<int64_t> parse_integer(std::string_view text);
std::optional<double> parse_real(std::string_view text);
/// A positive size: "512MiB", "1.5 GB" or a bare count of bytes.
std::optional<int64_t> parse_bytes(std::string_view text);

/// `text` with control characters and bytes that are not UTF-8 written as \xNN, so that it cannot steer a terminal
/// or forge a line of a log.
std::string printable(std::string_view text);

/// The columns that `text` takes in a terminal.
int64_t columns_of(std::string_view text);

/// Whether `text` is UTF-8 without control characters, and so can go into JSON and safetensors headers.
bool is_plain_text(std::string_view text);

std::string format_count(int64_t count);                   ///< 61,100,840
std::string format_bytes(int64_t bytes);                   ///< 233.1 MiB
std::string format_duration(double seconds);               ///< 12.3 ms, 4.20 s, 3m 05s, 2h 10m
std::string plural(int64_t count, std::string_view noun);  ///< 1 worker, 2 workers

}  // namespace soybean
