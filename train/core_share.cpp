#include "train/core_share.h"

#include <unistd.h>

#include <algorithm>
#include <set>

#include "engine/comm/launcher.h"
#include "engine/core/log.h"
#include "engine/core/text.h"
#include "engine/device/host.h"

namespace soybean {

CoreShare::CoreShare(Job& job) {
  const std::vector<int> own = bound_cores();
  std::string mask(own.back() + 1, '0');
  for (const int core : own) mask[core] = '1';
  const std::vector<std::string> masks = job.all_gather(mask, "comparing cores");
  std::set<size_t> used;
  int sharers = 0;
  for (int64_t rank = job.neighbours().begin; rank < job.neighbours().end; ++rank) {
    bool overlaps = false;
    for (size_t core = 0; core < masks[rank].size(); ++core) {
      if (masks[rank][core] == '0') continue;
      used.insert(core);
      overlaps = overlaps || (core < mask.size() && mask[core] == '1');
    }
    sharers += overlaps ? 1 : 0;
  }
  share_ = std::max(available_cores() / sharers, 1);
  own_ = std::ssize(own);
  used_ = std::ssize(used);
  offered_ = launched_ranks() ? std::ssize(bound_cores(getppid())) : own_;
}

void CoreShare::warn_if_starved(int64_t threads, bool use_all) const {
  if (own_ >= offered_ || (threads <= own_ && (!use_all || used_ >= offered_))) return;
  log_warning(fmt::format(
      "the launcher bound this rank to {} of {} cores, {}. Pass --bind-to none to mpirun, or --cpus-per-task to srun.",
      own_, offered_,
      threads > own_ ? fmt::format("too few for its {} threads", threads)
                     : fmt::format("leaving {} idle", offered_ - used_)));
}

}  // namespace soybean
