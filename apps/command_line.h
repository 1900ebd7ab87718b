#pragma once

namespace soybean {

enum class Entry { Soybean, TrainAlexnet, TrainVgg };

/// Runs a whole program. Returns its exit status: 0 done, 1 the run failed, 2 bad input, 75 stopped by a signal.
int run_program(Entry entry, int argc, const char* const* argv) noexcept;

}  // namespace soybean
