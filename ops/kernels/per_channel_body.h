#pragma once

#include "engine/device/cuda/launch.h"

namespace soybean {

// A term is a small struct that gives one value for an element of a tile, on the host or a GPU. Unlike a body it is
// told the element's row and channel, so the CPU's loops over channels need no division and are vectorised:
//
//     SOYBEAN_PORTABLE float operator()(Element e, const Operands& t) const;

struct Element {
  int64_t at;
  int64_t row;
  int64_t channel;
};

/// Writes a term for each element.
template <typename Term>
struct PerChannelBody {
  Term term;
  int64_t channels = 1;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    t.outputs[0][i] = term({i, i / channels, i % channels}, t);
  }
};

/// terms[sets, rows, channels] -> sums[parts, sets, channels], where a part has every `parts`-th row.
template <typename Term>
struct ChannelSumBody {
  Term term;
  double weight = 1;
  int64_t sets = 1;
  int64_t rows = 0;
  int64_t channels = 0;
  int64_t parts = 1;

  SOYBEAN_PORTABLE void operator()(int64_t i, const Operands& t) const {
    const int64_t c = i % channels;
    const int64_t first = i / channels % sets * rows;
    double sum = 0;
    for (int64_t row = first + i / channels / sets; row < first + rows; row += parts)
      sum += term({row * channels + c, row, c}, t);
    t.outputs[0][i] = static_cast<float>(sum * weight);
  }
};

/// The first input as it is.
struct PlainTerm {
  SOYBEAN_PORTABLE float operator()(Element e, const Operands& t) const { return t.inputs[0][e.at]; }
};

SOYBEAN_LAUNCHABLE(ChannelSumBody<PlainTerm>);

}  // namespace soybean
