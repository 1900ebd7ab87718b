// Every library is the test program itself, which exports the stand-in's functions.

#include <dlfcn.h>

#include "engine/device/cuda/libraries.h"
#include "tests/standin/machine.h"

namespace soybean {

void* open_shared_library(const std::string& file, std::string& problem) {
  const std::lock_guard lock(standin::machine_mutex());
  const std::string& missing = standin::machine().settings.missing_library;
  if (missing.empty() || !file.starts_with(missing)) return dlopen(nullptr, RTLD_LAZY);
  problem = file + ": No such file or directory";
  return nullptr;
}

}  // namespace soybean
