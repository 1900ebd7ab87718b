#pragma once

#include <memory>

#include "engine/graph/graph.h"

namespace soybean {

/// A CPU's kernel for x -> y, where y has `sizes`, from the outermost, and x has `strides` for those. It copies
/// squares, so that both sides use whole lines of the caches. Null unless x runs along another dimension than y does.
std::unique_ptr<Kernel> cpu_transposition(const Shape& sizes, const Shape& strides, ElementType type);

}  // namespace soybean
