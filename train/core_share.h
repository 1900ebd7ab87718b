#pragma once

#include <cstdint>

#include "engine/comm/job.h"

namespace soybean {

/// How the ranks on this machine share its cores.
class CoreShare {
 public:
  /// All ranks make one at once.
  explicit CoreShare(Job& job);

  /// This rank's part of the cores that it is bound to; at least 1.
  int cores() const { return share_; }
  /// Warns if the launcher's binding crowds `threads` onto too few cores or, where they could `use_all`, idles some.
  void warn_if_starved(int64_t threads, bool use_all) const;

 private:
  int share_ = 1;
  /// Counts of cores: this rank's, those of all ranks here, and the launcher's.
  int64_t own_ = 0;
  int64_t used_ = 0;
  int64_t offered_ = 0;
};

}  // namespace soybean
