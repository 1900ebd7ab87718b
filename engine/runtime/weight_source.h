#pragma once

#include <functional>
#include <span>

#include "engine/core/box.h"
#include "engine/core/stored_form.h"

namespace soybean {

/// Writes a box of a tensor of some shape to a tile in host memory, in the tile's type, and reads nothing else of it.
/// Any thread may call it. It returns false if it has met a value that it cannot hold.
using WeightSource = std::function<bool(const Shape& shape, const Box& box, ElementPointer tile)>;

// These read memory that must outlive them.

/// From all the elements of a floating type, row-major.
WeightSource plain_weights(ConstElementPointer elements);

/// The words (engine/core/stored_form.h) of a matrix that is quantised now, as bitsandbytes does it: each run of 64
/// elements, in row-major order, is scaled by its largest, and each element takes the nearest level. The matrix's
/// `elements` may lie as its transpose. They must be finite.
WeightSource quantised_weights(ConstElementPointer elements, bool is_transposed, StoredForm form);

/// The words of a matrix that bitsandbytes has quantised: two `codes` to a byte, the first in its upper half, and one
/// of `scales` for each `run` elements, which the form's block must divide.
WeightSource repacked_weights(const uint8_t* codes, const float* scales, int64_t run, StoredForm form);

}  // namespace soybean
