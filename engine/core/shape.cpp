#include "engine/core/shape.h"

#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {

int64_t volume(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (__builtin_mul_overflow(count, extent, &count) || count > kMaxElements) {
      throw InputError("a tensor of shape {} is too large: the limit is {} elements", to_string(shape),
                       format_count(kMaxElements));
    }
  }
  return count;
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

}  // namespace soybean
