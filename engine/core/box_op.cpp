#include "engine/core/box_op.h"

namespace soybean {

BoxOp BoxOp::run(float* target, int64_t count, const float* first, const float* second) {
  BoxOp op;
  op.length = count;
  op.target = target;
  op.first = first;
  op.second = second;
  return op;
}

BoxOp BoxOp::strided(const Box& box, const Strides& target, const Strides& first, const Strides& second) {
  BoxOp op;
  op.length = 1;
  int position = box.rank() - 1;
  for (; position >= 0; --position) {
    const int dim = stored_dim(box.rank(), position);
    const bool continues = target[dim] == op.length && first[dim] == op.length && second[dim] == op.length;
    if (box.size(dim) > 1 && !continues) break;
    op.length *= box.size(dim);
  }
  for (int level = 2; position >= 0; --position, --level) {
    const int dim = stored_dim(box.rank(), position);
    op.rows[level] = box.size(dim);
    op.target_steps.of[level] = target[dim];
    op.first_steps.of[level] = first[dim];
    op.second_steps.of[level] = second[dim];
  }
  return op;
}

}  // namespace soybean
