// Stands in for the .cu files: the same bodies, run by a loop when the stand-in's stream gets to them.

#define SOYBEAN_COMPILES_LAUNCHES
#include "engine/device/cuda/cuda_stream.h"
#include "engine/device/cuda/launch.h"
#include "tests/standin/standin.h"

namespace soybean {

template <typename Body>
void launch(const Body& body, const Operands& operands, int64_t count, Stream& stream) {
  std::vector<const void*> pointers(operands.inputs.begin(), operands.inputs.end());
  pointers.insert(pointers.end(), operands.outputs.begin(), operands.outputs.end());
  // Backwards, since a GPU promises no order.
  const auto kernel = [body, operands, count] {
    for (int64_t i = count - 1; i >= 0; --i) body(i, operands);
  };
  check_status(standin::launch(native_stream(stream), kernel, pointers), "a kernel's launch");
}

}  // namespace soybean

#include "engine/device/cuda/box_op_body.h"
#include "ops/bodies.h"
