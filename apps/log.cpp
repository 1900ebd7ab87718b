#include "apps/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <atomic>

#include "engine/core/text.h"

namespace soybean {
namespace {

std::atomic<spdlog::level::level_enum> least_level = spdlog::level::info;

void log_line(spdlog::level::level_enum level, std::string_view line) {
  if (level < least_level) return;
  spdlog::logger logger("soybean", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  logger.set_pattern(level == spdlog::level::info ? "%v" : "%^%l:%$ %v");
  const std::string text = printable(line);
  logger.log(level, spdlog::string_view_t(text));
}

}  // namespace

void log_errors_only() { least_level = spdlog::level::err; }
void log_info(std::string_view line) { log_line(spdlog::level::info, line); }
void log_warning(std::string_view line) { log_line(spdlog::level::warn, line); }
void log_error(std::string_view line) { log_line(spdlog::level::err, line); }

}  // namespace soybean
