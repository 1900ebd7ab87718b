#include "engine/runtime/step_reports.h"

#include <algorithm>
#include <cstring>

namespace soybean {
namespace {

int64_t result_elements(const DeviceProgram& program) {
  int64_t count = 0;
  for (const Placement& result : program.results) count += result.count();
  return count;
}

}  // namespace

void StepReports::clear_result(const Program& program, bool timed) {
  result_.program = &program;
  result_.bytes_sent = 0;
  result_.feed_seconds = 0;
  result_.stop = false;
  result_.spans.resize(program.devices.size());
  for (size_t worker = 0; worker < program.devices.size(); ++worker)
    result_.spans[worker].resize(timed ? program.devices[worker].instructions.size() : 0);

  for (; !result_.results.empty(); result_.results.pop_back()) spare_.push_back(std::move(result_.results.back()));
  for (const Placement& placement : program.devices[0].results) {
    if (spare_.empty()) spare_.emplace_back();
    HostTensor& result = result_.results.emplace_back(std::move(spare_.back()));
    spare_.pop_back();
    result.shape = placement.shape;
    result.values.assign(volume(placement.shape), 0);
  }
}

void StepReports::share_records(Job& job, bool stop) {
  const auto sent_by = [&](size_t worker) {
    return job.size() > 1 ? result_elements(result_.program->devices[worker]) : 0;
  };
  stride_ = 0;
  for (size_t worker = 0; worker < outcomes_.size(); ++worker)
    stride_ = std::max(stride_, Rest + 2 * std::ssize(result_.spans[worker]) + divide_up(sent_by(worker), 2));
  records_.resize(stride_ * outcomes_.size());
  for (size_t worker = 0; worker < outcomes_.size(); ++worker) {
    const StepOutcome* outcome = outcomes_[worker];
    if (outcome == nullptr) continue;
    double* next = &records_[worker * stride_];
    next[Bytes] = static_cast<double>(outcome->bytes_moved);
    next[FeedSeconds] = outcome->feed_seconds;
    next[Stop] = stop ? 1 : 0;
    next += Rest;
    for (const Span& span : outcome->spans) {
      *next++ = span.begin;
      *next++ = span.end;
    }
    if (sent_by(worker) > 0) std::memcpy(next, outcome->results, sent_by(worker) * sizeof(float));
  }
  job.all_gather(std::as_writable_bytes(std::span(records_)), "sharing a step's results");
}

const StepResult& StepReports::combine(const Program& program, bool timed, Job& job, bool stop) {
  clear_result(program, timed);
  share_records(job, stop);
  for (size_t worker = 0; worker < outcomes_.size(); ++worker) {
    const double* record = &records_[worker * stride_];
    result_.bytes_sent += static_cast<int64_t>(record[Bytes]);
    result_.feed_seconds = std::max(result_.feed_seconds, record[FeedSeconds]);
    result_.stop = result_.stop || record[Stop] != 0;
    record += Rest;
    for (Span& span : result_.spans[worker]) {
      span = {record[0], record[1]};
      record += 2;
    }
    const DeviceProgram& device = program.devices[worker];
    if (outcomes_[worker] == nullptr && result_elements(device) > 0) {
      tiles_.resize(result_elements(device));
      std::memcpy(tiles_.data(), record, tiles_.size() * sizeof(float));
    }
    const float* next = outcomes_[worker] != nullptr ? outcomes_[worker]->results : tiles_.data();
    for (size_t i = 0; i < device.results.size(); next += device.results[i++].count()) {
      if (device.results[i].count() > 0) result_.results[i].add_tile(device.results[i].box, next);
    }
  }
  return result_;
}

}  // namespace soybean
