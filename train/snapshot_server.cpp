#include "train/snapshot_server.h"

#include <algorithm>
#include <chrono>
#include <span>
#include <thread>

#include "engine/core/stopwatch.h"

namespace soybean {
namespace {

/// Requests come in bursts, so only the first of one waits this long, and an idle server takes no time from the steps.
constexpr double kLongestServerNapSeconds = 0.05;
constexpr std::string_view kFetching = "fetching the optimizer's state";

template <typename T>
void pass_reply(Job& job, MessageRequest::Way way, int rank, std::span<T> values) {
  static_assert(std::is_trivially_copyable_v<T>);
  job.pass({way, rank, kSnapshotReplyTag, values.data(), static_cast<int64_t>(values.size_bytes())}, kFetching);
}

}  // namespace

SnapshotServer::SnapshotServer(Job& job) : job_(job), serving_(std::async(std::launch::async, [this] { serve(); })) {}

SnapshotServer::~SnapshotServer() {
  if (serving_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) job_.abandon();
  serving_.wait();
}

// A job that fails ends this with an exception, which the rank's own next message meets too.
void SnapshotServer::serve() {
  std::vector<Request> requests(job_.size());
  std::map<int, MessageRequest> open;
  for (int rank = 0; rank < job_.size(); ++rank) {
    if (rank == job_.rank()) continue;
    job_.post(open[rank] = {MessageRequest::Way::In, rank, kSnapshotRequestTag, &requests[rank], sizeof(Request)});
  }
  for (Stopwatch idle; !open.empty();) {
    const auto asked = std::ranges::find_if(open, [&](const auto& each) { return job_.is_done(each.second); });
    if (asked == open.end()) {
      std::this_thread::sleep_for(
          std::chrono::duration<double>(std::min(idle.seconds() / 8, kLongestServerNapSeconds)));
    } else if (requests[asked->first].kind == Request::Kind::Close) {
      open.erase(asked);
    } else {
      answer(asked->first, requests[asked->first]);
      job_.post(asked->second);
      idle.lap();
    }
  }
}

void SnapshotServer::answer(int rank, const Request& request) {
  if (request.kind == Request::Kind::Release) return note_release(request.snapshot);
  const std::shared_ptr<Snapshot> snapshot = find(request.snapshot);
  Pieces& pieces = snapshot->tensors.at(request.tensor);
  size_t count = pieces.boxes.size();
  pass_reply(job_, MessageRequest::Way::Out, rank, std::span(&count, 1));
  pass_reply(job_, MessageRequest::Way::Out, rank, std::span(pieces.boxes));
  for (HostTensor& piece : pieces.values) pass_reply(job_, MessageRequest::Way::Out, rank, std::span(piece.values));
}

std::shared_ptr<SnapshotServer::Snapshot> SnapshotServer::find(int64_t snapshot) {
  const std::lock_guard lock(mutex_);
  return snapshots_.at(snapshot);
}

void SnapshotServer::note_release(int64_t snapshot) {
  const std::lock_guard lock(mutex_);
  if (--snapshots_.at(snapshot)->users == 0) snapshots_.erase(snapshot);
}

void SnapshotServer::tell_others(Request request) {
  for (int rank = 0; rank < job_.size(); ++rank) {
    if (rank != job_.rank())
      job_.pass({MessageRequest::Way::Out, rank, kSnapshotRequestTag, &request, sizeof request}, kFetching);
  }
}

int64_t SnapshotServer::take(StateStore& store, const std::vector<std::string>& names) {
  const auto snapshot = std::make_shared<Snapshot>(Snapshot{{}, job_.size()});
  for (const std::string& name : names)
    snapshot->tensors.push_back({store.own_pieces(name), store.read_own_pieces(name)});
  {
    const std::lock_guard lock(mutex_);
    snapshots_[++taken_] = snapshot;
  }
  // No rank may ask for it before all have it.
  job_.all_gather("", "syncing");
  return taken_;
}

void SnapshotServer::fetch(int64_t snapshot, int64_t tensor, const Shape& shape, float* whole) {
  const std::shared_ptr<Snapshot> own = find(snapshot);
  const Pieces& pieces = own->tensors.at(tensor);
  for (size_t i = 0; i < pieces.boxes.size(); ++i)
    copy_from_tile(shape, whole, pieces.boxes[i], pieces.values[i].values.data());

  const std::lock_guard lock(fetching_);
  try {
    for (int rank = 0; rank < job_.size(); ++rank) {
      if (rank == job_.rank()) continue;
      Request request{Request::Kind::Fetch, snapshot, tensor};
      job_.pass({MessageRequest::Way::Out, rank, kSnapshotRequestTag, &request, sizeof request}, kFetching);
      size_t count = 0;
      pass_reply(job_, MessageRequest::Way::In, rank, std::span(&count, 1));
      std::vector<Box> boxes(count);
      pass_reply(job_, MessageRequest::Way::In, rank, std::span(boxes));
      for (const Box& box : boxes) {
        std::vector<float> values(box.volume());
        pass_reply(job_, MessageRequest::Way::In, rank, std::span(values));
        copy_from_tile(shape, whole, box, values.data());
      }
    }
  } catch (const Aborted&) {
    throw RunError("the job has failed, so the other ranks' parts of the optimizer's state cannot be fetched");
  }
}

void SnapshotServer::release(int64_t snapshot) {
  note_release(snapshot);
  try {
    tell_others({Request::Kind::Release, snapshot});
  } catch (const std::runtime_error&) {
    // The job has failed, and will not need its memory for long.
    return;
  }
}

void SnapshotServer::close() {
  try {
    tell_others({Request::Kind::Close});
  } catch (const Aborted&) {
    return serving_.wait();
  }
  // The leader, which has the most to do, comes here last. So only its wait says that another rank has stalled.
  if (!job_.leads()) return serving_.wait();
  if (serving_.wait_for(std::chrono::duration<double>(job_.timeout_seconds())) == std::future_status::ready) return;
  throw RunError(
      "gave up after {} s waiting for the other ranks to end. Look for one that has hung, or raise timeout=.",
      job_.timeout_seconds());
}

}  // namespace soybean
