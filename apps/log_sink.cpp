#include "apps/log_sink.h"

#include <array>
#include <memory>
#include <string>

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

namespace soybean {

void log_to_standard_error(LogLevel least) {
  set_log_sink([least](LogLevel level, const std::string& line) {
    if (level < least) return;
    constexpr std::array kLevels = {spdlog::level::info, spdlog::level::warn, spdlog::level::err};
    spdlog::logger logger("soybean", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
    logger.set_pattern(level == LogLevel::Info ? "%v" : "%^%l:%$ %v");
    logger.log(kLevels[static_cast<size_t>(level)], spdlog::string_view_t(line));
  });
}

}  // namespace soybean
