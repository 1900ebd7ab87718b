#include "engine/runtime/crew.h"

#include <algorithm>
#include <string>

#include "engine/core/error.h"

namespace soybean {

Crew::Crew(Backend& backend)
    : backend_(backend), workers_(backend.workers()), threads_(local(), [this] { backend_.abort(); }) {}

void Crew::open(std::optional<Stopwatch> clock) {
  threads_.run([&](int worker) { workers_[worker] = std::make_unique<Worker>(backend_, worker, clock); });
}

void Crew::close(FunctionRef<void(Worker&)> release) {
  // No worker frees its memory until none can still be reading it.
  threads_.run([&](int worker) {
    if (workers_[worker]) workers_[worker]->halt();
  });
  threads_.run([&](int worker) {
    if (workers_[worker]) release(*workers_[worker]);
    workers_[worker].reset();
  });
}

void Crew::run(FunctionRef<void(Worker&)> task) {
  threads_.run([&](int worker) { task(*workers_[worker]); });
}

void Crew::attempt(FunctionRef<void(Worker&)> task) {
  std::vector<std::string> problems(workers_.size());
  run([&](Worker& worker) {
    try {
      task(worker);
    } catch (const InputError& error) {
      problems[worker.index()] = error.what();
    }
  });
  const std::string problem = std::ranges::max(job().all_gather(std::ranges::max(problems), "preparing a run"));
  if (!problem.empty()) throw InputError("{}", problem);
}

void Crew::access(int worker, ElementPointer tile, int64_t count, bool writes, FunctionRef<void(float*)> access) {
  if (is_on_host()) return workers_[worker]->access_tile(tile, count, writes, access);
  run([&](Worker& member) {
    if (member.index() == worker) member.access_tile(tile, count, writes, access);
  });
}

void Crew::collect(int worker, ElementPointer tile, int64_t count, std::string_view name,
                   FunctionRef<void(float*)> read) {
  const int rank = rank_of(worker);
  if (count == 0 || (job().rank() != rank && !job().leads())) return;
  if (rank == 0) return access(worker, tile, count, false, read);
  const auto pass = [&](MessageRequest::Way way, int peer, float* values) {
    job().pass({way, peer, 0, values, count * kElementBytes}, fmt::format("collecting '{}'", name));
  };
  if (!job().leads())
    return access(worker, tile, count, false, [&](float* values) { pass(MessageRequest::Way::Out, 0, values); });
  std::vector<float> values(count);
  pass(MessageRequest::Way::In, rank, values.data());
  read(values.data());
}

void Crew::hand_out(int worker, ElementPointer tile, int64_t count, std::string_view name,
                    FunctionRef<void(float*)> write) {
  const int rank = rank_of(worker);
  if (count == 0 || (job().rank() != rank && !job().leads())) return;
  if (rank == 0) return access(worker, tile, count, true, write);
  const auto pass = [&](MessageRequest::Way way, int peer, float* values) {
    job().pass({way, peer, 0, values, count * kElementBytes}, fmt::format("handing out '{}'", name));
  };
  if (!job().leads())
    return access(worker, tile, count, true, [&](float* values) { pass(MessageRequest::Way::In, 0, values); });
  std::vector<float> values(count);
  write(values.data());
  pass(MessageRequest::Way::Out, rank, values.data());
}

}  // namespace soybean
