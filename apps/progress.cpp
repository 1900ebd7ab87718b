#include "apps/progress.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>

#include "engine/core/log.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

int terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Progress::Progress(int64_t steps, RateUnit unit)
    : steps_(steps), unit_(std::move(unit)), terminal_(isatty(STDERR_FILENO) == 1) {}

void Progress::update(const StepRecord& record) {
  // The first step pays for touching memory, so it is forgotten at once.
  const double keep = ++updates_ == 2 ? 0 : 0.9;
  weight_ = keep * weight_ + 1;
  loss_ = keep * loss_ + record.loss;
  seconds_ = keep * seconds_ + record.seconds;
  samples_ = keep * samples_ + static_cast<double>(record.samples);
  if (updates_ > 1 && record.step < steps_ && since_shown_.seconds() < (terminal_ ? 0.1 : 5)) return;
  since_shown_.lap();

  const double rate = unit_.of(samples_ / seconds_);
  const int64_t left = std::llround(std::min(seconds_ / weight_ * static_cast<double>(steps_ - record.step), 1e15));
  const std::string figures = fmt::format("step {}/{}  epoch {}  loss {:.4f}  {:.{}f} {}  {}:{:02}:{:02} left",
                                          record.step, steps_, record.epoch, loss_ / weight_, rate, rate < 100 ? 1 : 0,
                                          unit_.name, left / 3600, left / 60 % 60, left % 60);
  if (!terminal_) return log_info(figures);

  const int columns = terminal_width() - 1;
  const int64_t width = std::clamp<int64_t>(columns - std::ssize(figures) - 2, 0, 30) / 5 * 5;
  const auto filled =
      static_cast<int64_t>(static_cast<double>(record.step) / static_cast<double>(steps_) * static_cast<double>(width));
  std::string bar;
  for (int64_t i = 0; i < width; ++i) bar += i < filled ? "█" : "░";
  // Unlike fmt::print, this does not throw once the terminal has gone.
  std::fputs(fmt::format("\r{}{}{}\x1b[K", bar, width > 0 ? "  " : "", figures.substr(0, columns)).c_str(), stderr);
  line_open_ = true;
}

void Progress::end_line() {
  if (std::exchange(line_open_, false)) std::fputc('\n', stderr);
}

}  // namespace soybean
