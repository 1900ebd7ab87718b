#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace soybean {

/// Something the user can put right: a file, a flag, a model that does not fit. Programs exit with status 2.
class InputError : public std::runtime_error {
 public:
  template <typename... Args>
  explicit InputError(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

/// A model that is too large for the devices' memory.
class NoRoomError : public InputError {
 public:
  using InputError::InputError;
};

/// A run that failed although its input was accepted. Programs exit with status 1.
class RunError : public std::runtime_error {
 public:
  template <typename... Args>
  explicit RunError(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

/// Throws std::logic_error. Use SOYBEAN_ASSERT.
[[noreturn]] void fail_assertion(const char* condition, const char* file, int line);

/// The end of a message about a misspelt `word`: "did you mean 'x'?", or the list of choices where none is close.
std::string suggest(std::string_view word, const std::vector<std::string>& choices);

}  // namespace soybean

/// Checks an invariant, in every build type.
#define SOYBEAN_ASSERT(condition) ((condition) ? void(0) : ::soybean::fail_assertion(#condition, __FILE__, __LINE__))
