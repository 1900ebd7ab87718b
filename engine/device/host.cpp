#include "engine/device/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "engine/core/shape.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

namespace fs = std::filesystem;

/// Word `skip` after `key` in a file of words, or after its start if `key` is empty, as a number.
std::optional<int64_t> read_number(const fs::path& path, std::string_view key = "", int skip = 0) {
  std::ifstream file(path);
  std::string word;
  while (!key.empty() && file >> word && word != key) {
  }
  for (int i = 0; i <= skip; ++i) file >> word;
  return file ? parse_integer(word) : std::nullopt;
}

/// The folders of this process's version-2 control group and of those above it: each may set a limit.
std::vector<fs::path> control_groups() {
  std::vector<fs::path> folders = {"/sys/fs/cgroup"};
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with("0::/")) continue;
    for (const fs::path& name : fs::path(line.substr(4))) folders.push_back(folders.back() / name);
  }
  return folders;
}

}  // namespace

std::vector<int> bound_cores(int process) {
  cpu_set_t set;
  const bool known = sched_getaffinity(process, sizeof set, &set) == 0;
  std::vector<int> cores;
  for (int core = 0, end = known ? CPU_SETSIZE : static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)); core < end; ++core) {
    if (!known || CPU_ISSET(core, &set)) cores.push_back(core);
  }
  return cores;
}

int available_cores() {
  int64_t cores = std::ssize(bound_cores());
  const auto limit = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota.value_or(0) > 0 && period.value_or(0) > 0) cores = std::min(cores, divide_up(*quota, *period));
  };
  for (const fs::path& group : control_groups()) {
    limit(read_number(group / "cpu.max"), read_number(group / "cpu.max", "", 1));
  }
  limit(read_number("/sys/fs/cgroup/cpu/cpu.cfs_quota_us"), read_number("/sys/fs/cgroup/cpu/cpu.cfs_period_us"));
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

int64_t available_memory() {
  const std::optional<int64_t> kibibytes = read_number("/proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  // Only anonymous memory counts as used: the kernel gives up cached files before it kills.
  const auto limit = [&](std::optional<int64_t> most, std::optional<int64_t> used) {
    if (most) bytes = std::min(bytes, *most - used.value_or(0));
  };
  for (const fs::path& group : control_groups()) {
    limit(read_number(group / "memory.max"), read_number(group / "memory.stat", "anon"));
  }
  limit(read_number("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
        read_number("/sys/fs/cgroup/memory/memory.stat", "total_rss"));
  return std::max<int64_t>(bytes, 0);
}

}  // namespace soybean
