#pragma once

namespace soybean {

/// The status of a run that a signal stopped, and that --resume continues.
inline constexpr int kStoppedStatus = 75;

/// From now on, SIGTERM and SIGUSR1 end the process with kStoppedStatus, and SIGPIPE is ignored. Use it while there is
/// nothing to save.
void exit_on_stop_signals();

/// From now on, SIGINT, SIGTERM, SIGUSR1 and SIGHUP only ask the run to stop. A later SIGINT ends the process.
void catch_stop_signals();

bool stop_requested();

}  // namespace soybean
