#pragma once

#include <memory>
#include <string>

#include "ops/kernels/loops.h"
#include "ops/norm/norm_body.h"

namespace soybean {

// A norm and its gradient are each two ops: sums over each row, and then one of these. Where a device has whole rows, a
// GPU runs the two as one kernel, together with the residual sum before a norm, or after its gradient.

/// x, moments, weight, bias -> y and, if there is a weight, the normalised x
std::shared_ptr<const Op> normalising_op(std::string name, Signature signature, Normalising settings, double eps,
                                         MakeGradient gradient);

/// dy, normal, moments, sums, weight -> dx
std::shared_ptr<const Op> norm_gradient_op(std::string name, Signature signature, Normalising settings);

}  // namespace soybean
