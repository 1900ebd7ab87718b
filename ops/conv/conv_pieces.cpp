#include "ops/conv/conv_pieces.h"

#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {

EvenPadding::EvenPadding(const Sliding& axis) : padding(axis.lead), extent(axis.inputs) {
  // Padding that no window reaches does no harm.
  if (Window{axis.size, axis.stride, axis.lead, axis.dilation}.outputs(axis.inputs) == axis.outputs) return;
  padding = std::min(axis.lead, axis.trail());
  before = axis.lead - padding;
  after = axis.trail() - padding;
  extent += before + after;
}

ConvPieces::ConvPieces(const ConvTile& conv, int64_t element_limit)
    : tile(conv), rows(conv.rows), columns(conv.columns) {
  const int64_t image = std::max(padded_x(1).volume(), tile.y_image());
  if (std::max(image, tile.filters()) >= element_limit) {
    throw InputError("one image or the filters have {} elements on a device, and cuDNN takes under {}; add devices",
                     format_count(std::max(image, tile.filters())), format_count(element_limit));
  }
  batch = std::min(tile.batch, (element_limit - 1) / image);
  // Every piece is kept aligned to 16 bytes, which the fastest algorithms need.
  const int64_t aligned = 16 / element_bytes(tile.type);
  if (batch < tile.batch && batch > aligned) batch -= batch % aligned;
}

std::vector<int64_t> ConvPieces::batches() const {
  return tile.batch % batch == 0 ? std::vector{batch} : std::vector{batch, tile.batch % batch};
}

Box ConvPieces::padded_x(int64_t images) const {
  return Box(Shape{images, tile.groups * tile.inputs, rows.extent, columns.extent});
}

Box ConvPieces::inner_x(int64_t images) const {
  return {{0, images},
          {0, tile.groups * tile.inputs},
          {rows.before, rows.extent - rows.after},
          {columns.before, columns.extent - columns.after}};
}

}  // namespace soybean
