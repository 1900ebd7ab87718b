#pragma once

#include <type_traits>
#include <utility>

namespace soybean {

template <typename Signature>
class FunctionRef;

/// A borrowed callable, for parameters. Unlike std::function it never allocates, so a step may use it.
template <typename Result, typename... Args>
class FunctionRef<Result(Args...)> {
 public:
  template <typename Callable, typename = std::enable_if_t<std::is_invocable_r_v<Result, const Callable&, Args...>>>
  FunctionRef(const Callable& callable)  // NOLINT(google-explicit-constructor): stands in for a lambda
      : callable_(&callable),
        call_([](const void* erased, Args... args) -> Result {  // NOLINT(performance-unnecessary-value-param)
          return (*static_cast<const Callable*>(erased))(std::forward<Args>(args)...);
        }) {}

  Result operator()(Args... args) const { return call_(callable_, std::forward<Args>(args)...); }

 private:
  const void* callable_;
  Result (*call_)(const void*, Args...);
};

}  // namespace soybean
