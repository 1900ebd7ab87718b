#pragma once

#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/core/reduction.h"
#include "engine/core/shape.h"
#include "engine/graph/window.h"

namespace soybean {

/// An op's description of itself. Its output shapes, legal splits, the box each tile reads and its FLOPs all follow.
///
///     x[n,c], w[k,c] -> y[n,k]      operands and their indices; y lacks c, so splitting c leaves partial sums
///     x[...] -> y[...]              short for n,c,h,w, as many as the first input has dimensions left
///     x[n,c,h,w] -> y[n,(c,h,w)]    a compound index splits only on its outermost factor
///
/// The index `n` is the batch. Ops of one group share their indices, so a gradient op need not repeat the marks of
/// its forward op.
class Signature {
 public:
  /// One name for a plain index, several for a compound one.
  using Dim = std::vector<std::string>;

  struct Operand {
    std::string name;
    std::vector<Dim> dims;
    /// Whether `...` follows `dims`.
    bool open = false;
    Reduction reduction = Reduction::Sum;
    /// For an output, the input whose memory it may take over, or -1.
    int in_place = -1;
    /// Whether it is that input under another name.
    bool alias = false;

    /// As in "[n,(c,h,w)]".
    std::string indices() const;
  };

  struct WindowMark {
    std::string index;
    std::string over;
    Window window;
  };

  explicit Signature(std::string_view text);

  /// `index` is read through `window` by the index `over`: splitting `over` needs a halo.
  Signature& window(std::string index, std::string over, Window window);
  /// `index` is never split.
  Signature& whole(std::string index);
  /// The extent of an index that the inputs do not show.
  Signature& extent(std::string index, int64_t extent);
  /// The addends of `output` are combined by something other than a sum.
  Signature& reduction(std::string_view output, Reduction reduction);
  /// The kernel still works when `output` and `input` are the same memory.
  Signature& in_place(std::string_view output, std::string_view input);
  /// The only output is `input` itself, with the same indices, so the op needs no kernel.
  Signature& alias(std::string_view output, std::string_view input);
  Signature& never_in_place();
  /// Floating-point operations for each combination of the indices; 1 unless set.
  Signature& flops(double per_point);

  const std::vector<Operand>& inputs() const { return inputs_; }
  const std::vector<Operand>& outputs() const { return outputs_; }
  const std::vector<WindowMark>& windows() const { return windows_; }
  const std::vector<std::string>& wholes() const { return wholes_; }
  const std::vector<std::pair<std::string, int64_t>>& extents() const { return extents_; }
  double flops_per_point() const { return flops_; }

 private:
  std::vector<Operand> inputs_;
  std::vector<Operand> outputs_;
  std::vector<WindowMark> windows_;
  std::vector<std::string> wholes_;
  std::vector<std::pair<std::string, int64_t>> extents_;
  double flops_ = 1;
};

inline constexpr std::string_view kBatchIndex = "n";
/// What `...` stands for.
inline constexpr std::array<const char*, kMaxRank> kOpenIndices = {"n", "c", "h", "w"};

}  // namespace soybean
