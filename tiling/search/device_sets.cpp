#include "tiling/search/device_sets.h"

#include <algorithm>
#include <map>
#include <utility>

#include "tiling/plan/stages.h"

namespace soybean {
namespace {

constexpr size_t kMostDeviceSets = 16;

double step_seconds(const Workload& step, Processor processor) {
  // No share of the work makes a launch shorter.
  processor.kernel_latency = 0;
  return std::max(pass_seconds(*step.graph, processor) * step.microbatches(), 1e-30);
}

}  // namespace

DeviceSets::DeviceSets(const Workload& step, const PlanRequest& request)
    : request_(request), speeds_(device_count(request.cuts), 1) {
  for (int device = 0; request.machine && device < std::ssize(speeds_); ++device) {
    const Processor& own = request.machine->of(device);
    const bool is_known = device > 0 && own == request.machine->of(device - 1);
    speeds_[device] = is_known ? speeds_[device - 1] : 1 / step_seconds(step, own);
  }
}

DeviceSets::Sides DeviceSets::all_sides() const {
  Sides sides;
  for (const int count : request_.cuts) {
    for (std::vector<int>& own = sides.emplace_back(); std::ssize(own) < count;)
      own.push_back(static_cast<int>(own.size()));
  }
  return sides;
}

std::vector<int> DeviceSets::device_ids_of(const Sides& sides) const {
  std::vector<int> device_ids = {0};
  for (size_t cut = 0; cut < sides.size(); ++cut) {
    for (const int first : std::exchange(device_ids, {})) {
      for (const int side : sides[cut]) device_ids.push_back(first * request_.cuts[cut] + side);
    }
  }
  return device_ids;
}

Shares DeviceSets::speeds_by_cut(const Sides& sides) const {
  Cuts counts;
  for (const std::vector<int>& own : sides) counts.push_back(static_cast<int>(own.size()));
  std::vector<double> speeds;
  for (const int device_id : device_ids_of(sides)) speeds.push_back(speeds_[device_id]);
  return shares_by(counts, speeds);
}

Plan DeviceSets::skeleton_of(const Sides& sides) const {
  Plan skeleton;
  const std::vector<int> device_ids = device_ids_of(sides);
  if (device_ids.size() == speeds_.size()) {
    skeleton.cuts = request_.cuts;
    skeleton.set_machine(request_.machine);
  } else {
    const Shares unequal = speeds_by_cut(sides);
    for (size_t cut = 0; cut < sides.size(); ++cut) {
      const auto count = static_cast<int>(sides[cut].size());
      for (const int factor : ratio_at(unequal, cut).empty() ? factor_devices(count) : Cuts{count})
        skeleton.cuts.push_back(factor);
    }
    skeleton.offered = static_cast<int>(speeds_.size());
    skeleton.device_ids = device_ids;
    if (request_.machine) skeleton.set_machine(request_.machine->among(request_.cuts, device_ids, skeleton.cuts));
  }
  std::vector<double> speeds;
  std::vector<double> limits;
  for (const int device_id : device_ids) {
    speeds.push_back(speeds_[device_id]);
    limits.push_back(static_cast<double>(request_.limit_of(device_id)));
  }
  if (request_.objective == Objective::Time) skeleton.shares = shares_by(skeleton.cuts, speeds);
  const auto is_stated = [&](int device_id) { return request_.device_limits[device_id] > 0; };
  if (!request_.device_limits.empty() && std::ranges::all_of(device_ids, is_stated))
    skeleton.state_shares = shares_by(skeleton.cuts, limits);
  return skeleton;
}

Plan DeviceSets::all() const { return skeleton_of(all_sides()); }

Plan DeviceSets::alone(int device) const {
  Sides sides;
  for (int cut = 0; cut < std::ssize(request_.cuts); ++cut) sides.push_back({coordinate(request_.cuts, device, cut)});
  return skeleton_of(sides);
}

std::vector<Plan> DeviceSets::singles() const {
  std::map<std::pair<double, int64_t>, int, std::greater<>> kinds;
  for (int device = 0; device < std::ssize(speeds_); ++device)
    kinds.try_emplace({speeds_[device], request_.limit_of(device)}, device);
  std::vector<Plan> skeletons;
  int64_t largest = 0;
  // A slower one can only help by its memory.
  for (const auto& [kind, device] : kinds) {
    if (kind.second > largest) skeletons.push_back(alone(device));
    largest = std::max(largest, kind.second);
  }
  return skeletons;
}

std::vector<DeviceSets::Sides> DeviceSets::by_machine() const {
  if (!request_.machine || request_.machine->sockets.empty() || request_.cuts.empty()) return {};
  const std::vector<Socket>& sockets = request_.machine->sockets;
  const auto host_of = [&](int side) { return sockets[static_cast<size_t>(side) * cut_stride(request_.cuts, 0)].host; };
  std::vector<Sides> found;
  for (int host = 0; host <= std::min<int>(sockets.back().host, kMostDeviceSets / 4); ++host) {
    for (const bool is_kept : {true, false}) {
      Sides sides = all_sides();
      std::erase_if(sides[0], [&](int side) { return (host_of(side) == host) != is_kept; });
      if (device_ids_of(sides).size() > 1 && sides != all_sides() && std::ranges::count(found, sides) == 0)
        found.push_back(sides);
    }
  }
  return found;
}

DeviceSets::Sides DeviceSets::without_slowest(Sides sides, int cut) const {
  std::vector<double> sums(request_.cuts[cut]);
  for (const int device_id : device_ids_of(sides))
    sums[coordinate(request_.cuts, device_id, cut)] += speeds_[device_id];
  std::vector<int>& own = sides[cut];
  std::ranges::stable_sort(own, [&](int a, int b) { return sums[a] > sums[b]; });
  own.resize(own.size() > 8 ? own.size() / 2 : own.size() - 1);
  std::ranges::sort(own);
  return sides;
}

std::vector<Plan> DeviceSets::fewer() const {
  std::vector<Sides> found = by_machine();
  found.insert(found.begin(), all_sides());
  for (size_t i = 0; i < found.size() && found.size() <= kMostDeviceSets; ++i) {
    const Sides sides = found[i];
    const Shares unequal = speeds_by_cut(sides);
    const auto slowest = std::ranges::find_if(sides, [](const auto& own) { return own.size() > 1; }) - sides.begin();
    const auto uneven =
        std::ranges::find_if(unequal, [](const auto& ratio) { return !ratio.empty(); }) - unequal.begin();
    for (const int64_t cut : {slowest, unequal.empty() ? slowest : uneven}) {
      if (cut == std::ssize(sides)) continue;
      Sides less = without_slowest(sides, static_cast<int>(cut));
      if (device_ids_of(less).size() > 1 && std::ranges::count(found, less) == 0) found.push_back(std::move(less));
    }
  }
  std::vector<Plan> skeletons;
  for (size_t i = 1; i < found.size(); ++i) skeletons.push_back(skeleton_of(found[i]));
  return skeletons;
}

double DeviceSets::ideal_seconds(const Plan& skeleton) const {
  double speed = 0;
  for (int device = 0; device < skeleton.devices_used(); ++device) speed += speeds_[skeleton.device_id(device)];
  return 1 / speed;
}

}  // namespace soybean
