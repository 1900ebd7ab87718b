#include "engine/core/log.h"

#include <atomic>
#include <utility>

#include <fmt/format.h>

#include "engine/core/text.h"

namespace soybean {
namespace {

std::function<void(LogLevel, const std::string&)>& log_sink() {
  static std::function<void(LogLevel, const std::string&)> sink = [](LogLevel level, const std::string& line) {
    if (level != LogLevel::Info) fmt::print(stderr, "soybean: {}\n", line);
  };
  return sink;
}

std::atomic<void (*)()> hang_handler = nullptr;

}  // namespace

void set_log_sink(std::function<void(LogLevel, const std::string&)> sink) { log_sink() = std::move(sink); }

void log_info(std::string_view line) { log_sink()(LogLevel::Info, printable(line)); }
void log_warning(std::string_view line) { log_sink()(LogLevel::Warning, printable(line)); }
void log_error(std::string_view line) { log_sink()(LogLevel::Error, printable(line)); }

void set_hang_handler(void (*handler)()) { hang_handler = handler; }

void report_hang(std::string_view message) {
  log_error(message);
  if (void (*const handler)() = hang_handler) handler();
}

}  // namespace soybean
