#include "tests/standin/clique.h"

#include <algorithm>
#include <array>

namespace soybean::standin {
namespace {

bool is_message(Kind kind) { return kind == Kind::Send || kind == Kind::Receive; }

std::string describe(const Part& part) {
  return text("rank ", part.rank, " called ", name_of(part.kind), " with count ", part.count);
}

void count_operation(const Part& part, int64_t ranks) {
  Counts& tally = machine().counts;
  const auto bytes = static_cast<int64_t>(part.count * element_bytes(part.type));
  if (is_message(part.kind)) {
    ++tally.sends;
    tally.nccl_bytes += part.rank == part.peer ? 0 : bytes;
    return;
  }
  tally.all_reduces += part.kind == Kind::AllReduce;
  tally.reduce_scatters += part.kind == Kind::ReduceScatter;
  tally.all_gathers += part.kind == Kind::AllGather;
  tally.all_to_alls += part.kind == Kind::AllToAll;
  tally.splits += part.kind == Kind::Split;
  // An all-reduce is given its whole length, and the others the length of one rank's piece.
  tally.nccl_bytes += (part.kind == Kind::AllReduce ? 2 : ranks) * (ranks - 1) * bytes;
}

void make_children(const Clique& parent, Meeting& meeting) {
  std::map<int, std::vector<Part*>> colors;
  for (auto& part : meeting.parts) {
    if (part->color != NCCL_SPLIT_NOCOLOR) colors[part->color].push_back(&*part);
  }
  for (auto& [color, parts] : colors) {
    std::ranges::stable_sort(parts, {}, &Part::key);
    const auto child = std::make_shared<Clique>();
    for (Part* part : parts) {
      part->child = child;
      part->child_rank = child->size();
      child->members.push_back({.device = parent.members[part->rank].device});
    }
  }
}

void connect_gates(Meeting& meeting) {
  if (std::ranges::any_of(meeting.parts, [](const auto& part) { return part->abandoned; })) return;
  for (auto& part : meeting.parts) {
    for (const auto& partner : meeting.parts) part->gate->marks.push_back(partner->arrival);
    --part->gate->missing;
  }
  unblocked().notify_all();
}

}  // namespace

const char* name_of(Kind kind) {
  constexpr std::array kNames = {"ncclAllReduce", "ncclReduceScatter", "ncclAllGather", "ncclAlltoAll",
                                 "ncclSend",      "ncclRecv",          "ncclCommSplit"};
  return kNames[static_cast<int>(kind)];
}

Seat Clique::join(Part part) {
  const bool message = is_message(part.kind);
  const bool receives = part.kind == Kind::Receive;
  const auto ends = receives ? std::pair(part.peer, part.rank) : std::pair(part.rank, part.peer);
  Line& line = message ? messages[ends] : collectives;
  const int index = message ? receives : part.rank;

  auto vacancy = std::ranges::find_if(line, [&](const auto& meeting) { return !meeting->parts[index]; });
  if (vacancy == line.end()) {
    vacancy = line.insert(vacancy, std::make_shared<Meeting>());
    (*vacancy)->parts.resize(message ? 2 : size());
  }
  Seat seat{*vacancy, index};
  Meeting& meeting = *seat.meeting;
  for (const auto& other : meeting.parts) {
    if (other && (other->count != part.count || other->type != part.type || (!message && other->kind != part.kind))) {
      fail(text("mismatched calls: ", describe(*other), ", but ", describe(part)));
    }
  }
  meeting.parts[index] = std::move(part);
  if (!std::ranges::all_of(meeting.parts, [](const auto& each) { return each.has_value(); })) return seat;

  line.erase(vacancy);
  if (error != ncclSuccess) return seat;
  meeting.matched = true;
  count_operation(seat.part(), size());
  if (seat.part().kind == Kind::Split) {
    make_children(*this, meeting);
  } else {
    connect_gates(meeting);
  }
  return seat;
}

void Clique::fail(const std::string& reason) {
  if (std::exchange(error, ncclInvalidUsage) != ncclSuccess) return;
  last_nccl_error() = reason;
  machine().violations.push_back("NCCL: " + reason);
}

void abandon(const Seat& seat) {
  Part& part = seat.part();
  part.gate->released = true;
  unblocked().notify_all();
  if (part.arrival.reached()) return;
  part.abandoned = true;
  if (!seat.meeting->matched) return;
  for (auto& partner : seat.meeting->parts) ++partner->gate->missing;
}

std::string& last_nccl_error() {
  static auto* const message = new std::string;
  return *message;
}

}  // namespace soybean::standin
