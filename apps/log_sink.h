#pragma once

#include "engine/core/log.h"

namespace soybean {

/// Sends the log to standard error, in colour on a terminal. Ranks other than the leading one want only errors.
void log_to_standard_error(LogLevel least);

}  // namespace soybean
