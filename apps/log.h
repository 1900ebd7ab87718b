#pragma once

#include <string_view>

namespace soybean {

/// From now on, only errors are written. For ranks other than the leading one.
void log_errors_only();

// Each writes one line to standard error, with any control characters in it made harmless.

void log_info(std::string_view line);
void log_warning(std::string_view line);
void log_error(std::string_view line);

}  // namespace soybean
