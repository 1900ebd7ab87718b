#include "engine/core/box_op.h"

namespace soybean {

BoxOp BoxOp::run(ElementPointer target, int64_t count, ConstElementPointer first, ConstElementPointer second) {
  BoxOp op;
  op.length = count;
  op.target = target;
  op.first = first;
  op.second = second;
  return op;
}

BoxOp BoxOp::strided(const Box& box, const Box& target, const Box& first, const Box& second) {
  const std::array strides = {target.dim_strides(), first.dim_strides(), second.dim_strides()};
  BoxOp op;
  op.length = 1;
  int levels = 0;
  for (int position = box.rank() - 1; position >= 0; --position) {
    const int dim = target.dim_at(position);
    if (box.size(dim) == 1) continue;
    if (levels == 0 && strides[0][dim] == op.length && strides[1][dim] == op.length && strides[2][dim] == op.length) {
      op.length *= box.size(dim);
      continue;
    }
    op.rows[levels] = box.size(dim);
    op.target_steps[levels] = strides[0][dim];
    op.first_steps[levels] = strides[1][dim];
    op.second_steps[levels] = strides[2][dim];
    op.depth = ++levels;
  }
  return op;
}

int64_t BoxOp::row_count() const {
  int64_t count = 1;
  for (int level = 0; level < depth; ++level) count *= rows[level];
  return count;
}

}  // namespace soybean
