#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "engine/core/log.h"

namespace soybean {

/// Collects the library's log lines while it lives.
class LogLines {
 public:
  LogLines() {
    set_log_sink([this](LogLevel, const std::string& line) {
      const std::lock_guard lock(mutex_);
      lines_ += line + "\n";
    });
  }
  LogLines(const LogLines&) = delete;
  LogLines& operator=(const LogLines&) = delete;
  ~LogLines() {
    set_log_sink([](LogLevel, const std::string&) {});
  }

  int count(const std::string& text) const {
    int found = 0;
    for (size_t at = lines_.find(text); at != std::string::npos; at = lines_.find(text, at + 1)) ++found;
    return found;
  }
  bool has(const std::string& text) const { return count(text) > 0; }

 private:
  std::mutex mutex_;
  std::string lines_;
};

}  // namespace soybean
