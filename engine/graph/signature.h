#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/core/reduction.h"
#include "engine/core/shape.h"
#include "engine/graph/tensor.h"
#include "engine/graph/window.h"

namespace soybean {

/// An op's description of itself. Its output shapes, legal splits, the box each tile reads and its FLOPs all follow.
///
///     x[n,c], w[k,c] -> y[n,k]      operands and their indices; y lacks c, so splitting c leaves partial sums
///     x[...] -> y[...]              short for n,c,h,w,d4,d5, as many as the first input has dimensions left
///     x[n,c,h,w] -> y[n,(c,h,w)]    a compound index splits only on its outermost factor
///
/// An operand is float32 and stored in `unmarked_order`, unless it is marked otherwise. An input is converted
/// between float32 and bfloat16 as its reader needs. Ops of one group share their indices, so a gradient op need not
/// repeat its forward op's marks on those. Marks on operands are each op's own.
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
    /// Whether it is the input `in_place` itself, a parameter or state, with a new value.
    bool overwrites = false;
    std::optional<ElementType> type;
    std::optional<StorageOrder> order;
    bool as_stored = false;

    /// The operand's indices as text, as in "[n,(c,h,w)]".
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
  /// The partial sums of `output` are combined by something other than a sum.
  Signature& reduction(std::string_view output, Reduction reduction);
  /// The kernel still works when `output` and `input` are the same memory.
  Signature& in_place(std::string_view output, std::string_view input);
  /// Each tile of the only output is the memory of that of `input`, whatever their shapes, so the op needs no kernel.
  Signature& alias(std::string_view output, std::string_view input);
  Signature& never_in_place();
  /// `output` is the new value of the input of the same name, a parameter or a state.
  Signature& overwrites(std::string_view output);

  /// The element type of every operand of that name.
  Signature& type(std::string_view operand, ElementType type);
  /// The kernel also works where all operands with no type of their own are bfloat16, and Tile::type says which they
  /// are. They are bfloat16 if any of those inputs is.
  Signature& any_float();
  /// As `any_float`, for a product: those operands have the graph's precision, whatever the inputs are.
  Signature& product();
  /// The kernel can read this one input in the 16-bit type that a frozen parameter is stored in, which Tile::stored
  /// then gives. Otherwise a float32 graph would hold the parameter in twice the memory.
  Signature& as_stored(std::string_view input);
  /// The storage order of one operand, or of all. An input that is stored otherwise is copied first.
  Signature& order(std::string_view operand, StorageOrder order);
  Signature& order(StorageOrder order);
  /// The kernel reads each order from its tiles' boxes, or needs only that they are alike. All operands of the first
  /// input's rank then take its order.
  Signature& any_order();
  Signature& role(std::string index, IndexRole role);
  /// The op is a sum of its inputs, so it runs on their partial sums where those lie, and leaves partial sums.
  Signature& on_partials();

  /// Floating-point operations for each combination of the indices; 1 unless set.
  Signature& flops(double per_point);

  const std::vector<Operand>& inputs() const { return inputs_; }
  const std::vector<Operand>& outputs() const { return outputs_; }
  const std::vector<WindowMark>& windows() const { return windows_; }
  const std::vector<std::string>& wholes() const { return wholes_; }
  const std::vector<std::pair<std::string, int64_t>>& extents() const { return extents_; }
  const std::vector<std::pair<std::string, IndexRole>>& roles() const { return roles_; }
  bool takes_any_float() const { return any_float_; }
  bool is_product() const { return product_; }
  bool takes_any_order() const { return any_order_; }
  bool runs_on_partials() const { return on_partials_; }
  double flops_per_point() const { return flops_; }

 private:
  /// Calls `mark` for each input and output of that name.
  template <typename Mark>
  Signature& mark_operand(std::string_view name, Mark mark);

  std::vector<Operand> inputs_;
  std::vector<Operand> outputs_;
  std::vector<WindowMark> windows_;
  std::vector<std::string> wholes_;
  std::vector<std::pair<std::string, int64_t>> extents_;
  std::vector<std::pair<std::string, IndexRole>> roles_;
  bool any_float_ = false;
  bool product_ = false;
  bool any_order_ = false;
  bool on_partials_ = false;
  double flops_ = 1;
};

/// What the built-in ops call the batch, and the first four indices that `...` stands for.
inline constexpr std::string_view kBatchIndex = "n";
inline constexpr std::array kOpenIndices = {"n", "c", "h", "w"};

/// The index that `...` has at any dimension.
inline std::string open_index(size_t dim) {
  return dim < kOpenIndices.size() ? kOpenIndices[dim] : std::string{'d', static_cast<char>('0' + dim)};
}

}  // namespace soybean
