#pragma once

#include "ops/conv/conv_tile.h"
#include "ops/kernels/cudnn_graph.h"

namespace soybean {

/// A convolution and the steps that follow it; only in a build with cudnn-frontend. The padding may differ at the two
/// ends, so x is never copied.
std::unique_ptr<CudnnGraph> conv_graph(const ConvTile& conv, const Chain& chain, const CudnnTarget& target);

}  // namespace soybean
