#pragma once

namespace soybean {

/// How the addends that several tiles hold for one element become its value.
enum class Reduction { Sum, LogSumExp, Max };

}  // namespace soybean
