#pragma once

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <string>

namespace soybean {

using Json = nlohmann::ordered_json;

/// `value` as JSON on one line. Bytes that are not UTF-8, as a path may have, are replaced.
inline std::string json_line(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

inline void print_json(const Json& value) { fmt::print("{}", json_line(value)); }

}  // namespace soybean
