#include "engine/core/error.h"
#include "models/onnx/onnx_file.h"

namespace soybean {
namespace {

InputError no_onnx(const std::filesystem::path& path) {
  return InputError("{}: this build has no ONNX; install libonnx-dev and libprotobuf-dev, and build again",
                    path.string());
}

}  // namespace

bool has_onnx() { return false; }
OnnxFile read_onnx(const std::filesystem::path& path) { throw no_onnx(path); }
void write_onnx(const std::filesystem::path& path, const OnnxFile& /*file*/) { throw no_onnx(path); }

}  // namespace soybean
