#include <dlfcn.h>

#include "engine/device/cuda/libraries.h"

namespace soybean {

void* open_shared_library(const std::string& file, std::string& problem) {
  void* handle = dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (handle == nullptr) problem = dlerror();
  return handle;
}

}  // namespace soybean
