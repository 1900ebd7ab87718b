#include "tests/standin/schedule.h"

#include <algorithm>
#include <chrono>
#include <limits>

namespace soybean::standin {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

void draw_pace(Stream& stream) {
  stream.pace = one_in(2) ? Pace::Starved : one_in(3) ? Pace::Erratic : Pace::Rushed;
  stream.precedence = machine().random();
}

bool can_run(const Stream& stream) {
  if (stream.queue.empty()) return false;
  const Gate* gate = stream.queue.front().gate.get();
  return !gate || gate->released || (gate->missing == 0 && std::ranges::all_of(gate->marks, &Mark::reached));
}

void run_head(Stream& stream) {
  const Work work = std::move(stream.queue.front());
  stream.queue.pop_front();
  ++stream.finished;
  for (const auto& allocation : work.uses) --allocation->pending_uses;
  if (work.run) work.run();
}

Stream* earlier(Stream* a, Stream* b) { return !a || (b && b->precedence > a->precedence) ? b : a; }

/// Follows what a goal waits for, from one stream's head to another's, to a stream that can run.
class Demand {
 public:
  Stream* follow(const Mark& goal) {
    if (goal.reached()) return nullptr;
    Stream* const stream = goal.stream.get();
    if (can_run(*stream)) return stream;
    if (const auto cycle = std::ranges::find(path_, stream); cycle != path_.end()) {
      std::for_each(cycle, path_.end(), report_deadlock);
      return nullptr;
    }
    if (std::ranges::find(seen_, stream) != seen_.end()) return nullptr;
    seen_.push_back(stream);
    path_.push_back(stream);
    Stream* best = nullptr;
    for (const Mark& mark : stream->queue.front().gate->marks) best = earlier(best, follow(mark));
    path_.pop_back();
    return best;
  }

 private:
  static void report_deadlock(Stream* stream) {
    if (const auto report = std::exchange(stream->queue.front().gate->on_deadlock, nullptr)) report();
  }

  std::vector<Stream*> path_;
  std::vector<Stream*> seen_;
};

Stream* volunteer() {
  Stream* best = nullptr;
  for (const auto& stream : machine().streams) {
    if (stream->pace == Pace::Starved || !can_run(*stream)) continue;
    if (stream->pace == Pace::Rushed || one_in(4)) best = earlier(best, stream.get());
  }
  return best;
}

bool advance(const Mark& goal, int64_t steps) {
  auto& streams = machine().streams;
  std::erase_if(streams, [](const auto& stream) { return stream->destroyed && stream->queue.empty(); });
  for (; steps > 0; --steps) {
    // A pace must last for many steps, or no stream would ever get far ahead of another.
    if (!streams.empty() && one_in(48)) draw_pace(*streams[machine().random() % streams.size()]);
    Stream* next = volunteer();
    if (!next) next = Demand().follow(goal);
    if (!next) break;
    run_head(*next);
  }
  return goal.reached();
}

}  // namespace

bool Mark::reached() const { return !stream || stream->finished >= position; }

std::shared_ptr<Stream> make_stream(int device) {
  auto stream = std::make_shared<Stream>();
  stream->device = device;
  draw_pace(*stream);
  machine().streams.push_back(stream);
  return stream;
}

std::shared_ptr<Stream> open_stream(cudaStream_t handle) {
  auto stream = lookup<Stream>(handle);
  require(stream->nccl_holds == 0, Fault::Usage,
          "NCCL is still enqueuing on this stream; poll ncclCommGetAsyncError to success first");
  return stream;
}

void now_or_in_graph(const std::shared_ptr<Stream>& stream, std::function<void()> call) {
  Capture* capture = host_thread().capture.get();
  if (capture == nullptr) return call();
  require(capture->progress.contains(stream.get()), Fault::Usage, "the stream has not joined the capture");
  ++capture->progress[stream.get()][stream.get()];
  capture->calls.push_back(std::move(call));
}

Mark enqueue(const std::shared_ptr<Stream>& stream, Work work) {
  now_or_in_graph(stream, [stream, work = std::move(work)] {
    for (const auto& allocation : work.uses) {
      require(!allocation->freed, Fault::Value, "the graph uses memory that has been freed");
      ++allocation->pending_uses;
    }
    machine().counts.launches += work.run != nullptr;
    stream->queue.push_back(work);
  });
  return end_of(stream);
}

Mark end_of(const std::shared_ptr<Stream>& stream) { return {stream, stream->finished + std::ssize(stream->queue)}; }

bool poll(const Mark& goal) {
  require(!host_thread().capture, Fault::Usage, "not allowed during a capture");
  return advance(goal, one_in(4) ? static_cast<int64_t>(machine().random() % 4) : kUnlimited);
}

void block_until(const Mark& goal) {
  require(!host_thread().capture, Fault::Usage, "not allowed during a capture");
  const std::chrono::milliseconds patience(machine().settings.patience_ms);
  while (!advance(goal, kUnlimited)) {
    const bool woken = unblocked().wait_for(machine_mutex(), patience) == std::cv_status::no_timeout;
    require(woken || advance(goal, kUnlimited), Fault::Usage, "would hang: the stream is stuck behind an NCCL call");
  }
}

}  // namespace soybean::standin
