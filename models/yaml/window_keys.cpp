#include "models/yaml/window_keys.h"

#include "engine/core/text.h"

namespace soybean {
namespace {

/// As in PyTorch, an odd total has its extra row or column at the end.
Sides same_padding(const Fields& fields, Pair kernel, Pair stride, Pair dilation) {
  if (stride != Pair{1, 1})
    throw fields.refuse("padding", "given in numbers where the stride is over 1, as in PyTorch");
  const int64_t rows = dilation[0] * (kernel[0] - 1);
  const int64_t columns = dilation[1] * (kernel[1] - 1);
  return {rows / 2, columns / 2, rows - rows / 2, columns - columns / 2};
}

}  // namespace

Pair read_pair(const Fields& fields, std::string_view key, std::optional<Pair> fallback) {
  if (fallback && fields.find(key) == nullptr) return *fallback;
  const std::vector<int64_t> values = fields.integers(key, {1, kMostSize});
  if (values.empty() || values.size() > 2) throw fields.refuse(key, "one number or [h, w]");
  return {values.front(), values.back()};
}

Sides read_padding(const Fields& fields) {
  if (fields.find("padding") == nullptr) return {};
  const std::vector<int64_t> sides = fields.integers("padding", {0, kMostSize});
  if (sides.empty() || sides.size() == 3 || sides.size() > 4)
    throw fields.refuse("padding", "one number, [h, w] or [top, left, bottom, right]");
  return {sides[0], sides[1 % sides.size()], sides[2 % sides.size()], sides[3 % sides.size()]};
}

Windows read_windows(const Fields& fields, bool stride_is_kernel) {
  const Pair kernel = read_pair(fields, "kernel");
  const Pair stride = read_pair(fields, "stride", stride_is_kernel ? kernel : Pair{1, 1});
  const Pair dilation = read_pair(fields, "dilation", Pair{1, 1});
  const YamlNode* given = fields.find("padding");
  const std::string word = given != nullptr ? lower_case(given->text) : "";
  const Sides padding = word == "same"    ? same_padding(fields, kernel, stride, dilation)
                        : word == "valid" ? Sides()
                                          : read_padding(fields);
  return make_windows(kernel, stride, padding, dilation, fields.boolean("ceil", false));
}

}  // namespace soybean
