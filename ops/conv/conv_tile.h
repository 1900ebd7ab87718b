#pragma once

#include <memory>

#include "engine/graph/chain.h"
#include "engine/graph/op.h"
#include "ops/kernels/sliding.h"

namespace soybean {

enum class ConvPass {
  Forward,         ///< x, f -> y
  InputGradient,   ///< dy, f -> dx
  FilterGradient,  ///< dy, x -> df
};

/// A convolution on one tile.
struct ConvTile {
  ConvPass pass = ConvPass::Forward;
  int64_t batch = 0;
  int64_t groups = 1;
  /// The input and output channels of each group.
  int64_t inputs = 0;
  int64_t outputs = 0;
  Sliding rows;
  Sliding columns;
  /// The element type of x, f and y. Only the libraries' kernels take bfloat16.
  ElementType type = ElementType::Float32;

  ConvTile(ConvPass which, const Windows& windows, const Tile& tile) : pass(which), type(tile.type) {
    const auto [x, f, y] = x_f_y(tile.inputs[0], tile.inputs[1], tile.outputs[0]);
    batch = y.size(0);
    groups = x.size(1) / f.size(1);
    inputs = f.size(1);
    outputs = f.size(0) / groups;
    rows = {windows[0], x[2], y[2]};
    columns = {windows[1], x[3], y[3]};
  }

  /// This pass's two inputs and its output as x, f and y, where a gradient stands for its tensor.
  template <typename T>
  std::array<T, 3> x_f_y(T first, T second, T output) const {
    if (pass == ConvPass::Forward) return {first, second, output};
    if (pass == ConvPass::InputGradient) return {output, second, first};
    return {second, output, first};
  }

  /// Whether each output channel reads one input channel of its own.
  bool is_depthwise() const { return groups > 1 && inputs == 1 && outputs == 1; }
  /// Whether a group has too few channels to repay the copies that a matrix product needs.
  bool is_narrow() const {
    // A stride rules out Winograd's algorithm, which gains from fewer channels than unfolding does.
    if (groups > 1) return std::min(inputs, outputs) <= (rows.stride * columns.stride == 1 ? 16 : 32);
    // An image's few channels, in windows that overlap, with filters that stay in the cache.
    return inputs < 8 && pass != ConvPass::InputGradient && rows.size > rows.stride && filters() <= 1 << 14;
  }
  /// Whether each output pixel reads only the input pixel at its own position.
  bool is_pointwise() const {
    const auto is_plain = [](const Sliding& axis) {
      return axis.size == 1 && axis.lead == 0 && axis.inputs == axis.outputs && (axis.stride == 1 || axis.inputs == 1);
    };
    return is_plain(rows) && is_plain(columns);
  }

  /// The elements of one image of x and of y, and of all filters.
  int64_t x_image() const { return rows.inputs * columns.inputs * groups * inputs; }
  int64_t y_image() const { return rows.outputs * columns.outputs * groups * outputs; }
  int64_t filters() const { return groups * outputs * rows.size * columns.size * inputs; }

  /// The bytes of one pass over x, f and y.
  double bytes() const {
    return static_cast<double>((batch * (x_image() + y_image()) + filters()) * element_bytes(type));
  }
  /// The work of a CPU kernel that does every multiplication, with its FLOPs divided by its share of a matrix product's
  /// speed. Unfolding and the direct kernel reach about 70%, less the lanes that a narrow group leaves empty. A
  /// depthwise kernel loads a vector for each multiplication, and its rows wait for memory.
  Work direct_work() const {
    const double filled = groups > 1 ? std::min(static_cast<double>(std::min(inputs, outputs)) / 8, 1.0) : 1;
    const double share = is_depthwise() ? 0.4 : is_pointwise() && !is_narrow() ? 1 : 0.7 * filled;
    return {2 / share * static_cast<double>(batch * rows.outputs * columns.outputs) * static_cast<double>(filters()),
            bytes()};
  }
};

// Our own kernels, in float32. Each takes its result through `chain`, of which a filter's gradient has none.

/// Copies the windows into the rows of a matrix, a few at a time, and multiplies that by the filters. Pointwise windows
/// need no copy.
std::unique_ptr<Kernel> unfolding_conv(const ConvTile& tile, const Chain& chain = {});

/// Multiplies vectors of channels, with no matrix. It takes any tile, but is for one that `is_narrow`.
std::unique_ptr<Kernel> direct_conv(const ConvTile& tile, const Chain& chain = {});

// The kernel below is only in a build with oneDNN.

/// oneDNN's kernel for bfloat16. Null if the processor or the library has no fast way with it.
std::unique_ptr<Kernel> onednn_conv(const ConvTile& tile);

/// A second base class for the op of a convolution, or of one of its gradients.
class ConvOp {
 public:
  virtual ~ConvOp() = default;
  virtual ConvTile shape(const Tile& tile) const = 0;
};

}  // namespace soybean
