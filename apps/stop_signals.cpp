#include "apps/stop_signals.h"

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <initializer_list>

namespace soybean {
namespace {

/// When the first signal came, in seconds of the monotonic clock; negative before that.
std::atomic<double> stop_signalled = -1;

void ask_to_stop(int signal) {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  const double now = static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
  double first = -1;
  // Some programs, such as timeout, send each signal twice.
  if (stop_signalled.compare_exchange_strong(first, now) || signal != SIGINT || now - first < 0.2) return;
  std::signal(SIGINT, SIG_DFL);
  std::raise(SIGINT);
}

}  // namespace

void exit_on_stop_signals() {
  // A run outlives the reader of its log, such as a tee that the same Ctrl-C has ended.
  std::signal(SIGPIPE, SIG_IGN);
  for (const int signal : {SIGTERM, SIGUSR1}) std::signal(signal, [](int) { std::_Exit(kStoppedStatus); });
}

void catch_stop_signals() {
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1, SIGHUP}) {
    struct sigaction action = {};
    // Under nohup, a run goes on without its terminal.
    if (signal == SIGHUP && sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN) continue;
    action.sa_handler = ask_to_stop;
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
}

bool stop_requested() { return stop_signalled >= 0; }

}  // namespace soybean
