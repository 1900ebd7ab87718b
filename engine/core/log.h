#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace soybean {

enum class LogLevel { Info, Warning, Error };

/// Where the library's lines go from now on. By default, warnings and errors go to standard error. Call it before any
/// other thread logs.
void set_log_sink(std::function<void(LogLevel, const std::string&)> sink);

// Each gives the sink one line, with any control characters in it made harmless.
void log_info(std::string_view line);
void log_warning(std::string_view line);
void log_error(std::string_view line);

/// What to do when a call into a driver or MPI hangs, and so can neither be left nor made to throw. A program may end
/// itself there. By default nothing is done, and the call goes on waiting.
void set_hang_handler(void (*handler)());
/// Logs `message` as an error, and calls that handler.
void report_hang(std::string_view message);

}  // namespace soybean
