#include "engine/comm/job.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "engine/core/stopwatch.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

/// A reply that is on its way comes sooner than the shortest sleep would end.
constexpr double kEagerSeconds = 50e-6;
/// A socket's buffer holds more than arrives in this time at 10 Gbit/s.
constexpr double kLongestNapSeconds = 500e-6;
/// A transport may read as little as one fragment each time that it is asked.
constexpr int kAdvancesPerNap = 4;
/// The most time that is counted between two polls. For any more, this rank was itself suspended, which is no fault of
/// its peer's.
constexpr double kLongestCountedSeconds = 0.1;

}  // namespace

std::string Job::name(int rank) const {
  return fmt::format("rank {} on {}", members_[rank].number, members_[rank].host);
}

Range Job::neighbours() const {
  Range ranks = {rank_, rank_ + 1};
  while (ranks.begin > 0 && members_[ranks.begin - 1].host == members_[rank_].host) --ranks.begin;
  while (ranks.end < size() && members_[ranks.end].host == members_[rank_].host) ++ranks.end;
  return ranks;
}

int Job::machines() const {
  int count = 1;
  for (int rank = 1; rank < size(); ++rank) count += members_[rank].host != members_[rank - 1].host ? 1 : 0;
  return count;
}

std::string Job::in_words() const {
  return size() == 1 ? "" : fmt::format(", in {} ranks on {}", size(), plural(machines(), "machine"));
}

void Job::start(MessageRequest& /*request*/) { throw std::logic_error("a job of one has no other rank"); }

void Job::require_running() const {
  if (!loss_.empty()) throw RunError("{}", loss_);
  if (abandoned_) throw Aborted();
}

void Job::post(MessageRequest& request) {
  const std::lock_guard lock(mutex_);
  require_running();
  request.done = 0;
  if (request.bytes > 0) start(request);
}

void Job::wait(const MessageRequest& request, int64_t bytes) {
  Stopwatch clock;
  double idle = 0;
  for (int64_t seen = 0;;) {
    const int64_t known = news();
    {
      const std::lock_guard lock(mutex_);
      require_running();
      for (int i = 0; i < kAdvancesPerNap && request.done < bytes; ++i) advance();
      if (request.done >= bytes) return;
      idle += std::min(clock.lap(), kLongestCountedSeconds);
      if (request.done != seen) idle = 0;
      seen = request.done;
      if (idle > timeout_seconds_) {
        // Abandoning the job is left to the caller, or the workers that it wakes might report before the cause does.
        stalled_ = true;
        throw Stalled("gave up after {} s waiting for {}", timeout_seconds(), name(request.rank));
      }
    }
    rest(known, idle);
  }
}

void Job::rest(int64_t /*news*/, double idle) {
  if (idle < kEagerSeconds) return std::this_thread::yield();
  std::this_thread::sleep_for(std::chrono::duration<double>(std::min(idle / 8, kLongestNapSeconds)));
}

bool Job::is_done(const MessageRequest& request) {
  const std::lock_guard lock(mutex_);
  require_running();
  advance();
  return request.done >= request.bytes;
}

void Job::abandon() {
  const std::lock_guard lock(mutex_);
  abandoned_ = true;
}

void Job::lose(int rank, std::string_view reason) {
  const std::lock_guard lock(mutex_);
  if (loss_.empty()) loss_ = fmt::format("lost {}: {}", name(rank), reason);
}

void Job::require_every_rank() {
  const std::lock_guard lock(mutex_);
  if (!loss_.empty()) throw RunError("{}", loss_);
}

void Job::pass_all(std::span<MessageRequest> requests, std::string_view activity) {
  try {
    for (MessageRequest& request : requests) post(request);
    for (const MessageRequest& request : requests) wait(request, request.bytes);
  } catch (const Stalled& stalled) {
    abandon();
    throw stalled.during(activity);
  }
}

void Job::pass(MessageRequest request, std::string_view activity) { pass_all({&request, 1}, activity); }

// Every pair talks directly, so that a stall is blamed on the right rank.
void Job::exchange_pieces(std::span<std::byte> all, std::string_view activity) {
  const int64_t piece = std::ssize(all) / size();
  all_gather_requests_.clear();
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank_) continue;
    all_gather_requests_.push_back({MessageRequest::Way::In, peer, 0, all.data() + peer * piece, piece});
    all_gather_requests_.push_back({MessageRequest::Way::Out, peer, 0, all.data() + rank_ * piece, piece});
  }
  pass_all(all_gather_requests_, activity);
}

size_t Job::exchange_envelopes(std::span<const std::byte> own, std::string_view activity) {
  envelopes_.assign(size(), Envelope());
  Envelope& sent = envelopes_[rank_];
  activity.copy(sent.activity.data(), sent.activity.size() - 1);
  sent.bytes = own.size();
  if (own.size() <= sent.piece.size()) std::ranges::copy(own, sent.piece.begin());
  exchange_pieces(std::as_writable_bytes(std::span(envelopes_)), activity);
  for (int rank = 1; rank < size(); ++rank) {
    if (envelopes_[rank].activity == envelopes_[0].activity) continue;
    throw InputError(
        "the ranks make different calls: {} is {}, while {} is {}. Every rank must make the same calls, in the same "
        "order.",
        name(0), envelopes_[0].activity.data(), name(rank), envelopes_[rank].activity.data());
  }
  return std::ranges::max(envelopes_, {}, &Envelope::bytes).bytes;
}

void Job::finish_gathering(std::span<std::byte> all, std::string_view activity) {
  const size_t piece = all.size() / size();
  if (piece > envelopes_[0].piece.size()) return exchange_pieces(all, activity);
  for (int rank = 0; rank < size(); ++rank)
    std::copy_n(envelopes_[rank].piece.begin(), piece, all.subspan(rank * piece).begin());
}

void Job::all_gather(std::span<std::byte> all, std::string_view activity) {
  if (size() == 1) return;
  const size_t piece = all.size() / size();
  exchange_envelopes(all.subspan(rank_ * piece, piece), activity);
  for (int rank = 1; rank < size(); ++rank) {
    if (envelopes_[rank].bytes == envelopes_[0].bytes) continue;
    throw InputError("the ranks differ in {}: {} has {} bytes, and {} has {}. Give every rank the same work.", activity,
                     name(0), envelopes_[0].bytes, name(rank), envelopes_[rank].bytes);
  }
  finish_gathering(all, activity);
}

std::vector<std::string> Job::all_gather(const std::string& own, std::string_view activity) {
  if (size() == 1) return {own};
  const size_t longest = exchange_envelopes(std::as_bytes(std::span(own)), activity);
  std::string all(size() * longest, '\0');
  own.copy(all.data() + rank_ * longest, own.size());
  finish_gathering(std::as_writable_bytes(std::span(all)), activity);
  std::vector<std::string> texts;
  for (int rank = 0; rank < size(); ++rank) texts.push_back(all.substr(rank * longest, envelopes_[rank].bytes));
  return texts;
}

void Job::require_same(std::string_view what, const std::string& value) {
  const std::vector<std::string> values = all_gather(value, fmt::format("comparing {}", what));
  for (int rank = 1; rank < size(); ++rank) {
    if (values[rank] == values[0]) continue;
    throw InputError("the ranks disagree on {}: {} has {}, and {} has {}. Give every rank the same flags and files.",
                     what, name(0), values[0], name(rank), values[rank]);
  }
}

}  // namespace soybean
