#pragma once

namespace soybean {

/// How the partial sums that several tiles hold for one element become its value.
enum class Reduction { Sum, LogSumExp, Max };

}  // namespace soybean
