#pragma once

#include <memory>

#include "engine/core/function_ref.h"
#include "ops/conv/conv_pieces.h"

namespace soybean {

class CudaContext;

/// A convolution and then `chain`: the plain path below, or a graph of cudnn-frontend's that has proved itself faster.
/// Where cuDNN refuses the plain path, it is tried on fewer images at a time, and then the graphs are held against the
/// kernel that `on_cpu` makes. Throws InputError if nothing works.
std::unique_ptr<Kernel> gpu_conv(const ConvTile& conv, const Tile& tile, const Chain& chain,
                                 FunctionRef<std::unique_ptr<Kernel>()> on_cpu, CudaContext& context);

/// Chooses each piece's algorithm now, by timing unless the run is deterministic. `context` must outlive the kernel.
std::unique_ptr<Kernel> cudnn_conv(const ConvPieces& pieces, CudaContext& context);

/// The shape of y that cuDNN works out from the descriptors of a piece of `images` images. It needs no GPU.
Shape cudnn_output_shape(const ConvPieces& pieces, int64_t images);

}  // namespace soybean
