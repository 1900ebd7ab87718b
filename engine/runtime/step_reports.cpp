#include "engine/runtime/step_reports.h"

#include <algorithm>

namespace soybean {
namespace {

int64_t result_elements(const DeviceProgram& program) {
  int64_t count = 0;
  for (const Placement& result : program.results) count += result.count();
  return count;
}

}  // namespace

StepReports::StepReports(const Program& program, bool timed) {
  result_.program = &program;
  for (const Placement& result : program.devices[0].results) result_.results.emplace_back(result.shape);
  for (const DeviceProgram& device : program.devices) {
    const int64_t spans = std::ssize(result_.spans.emplace_back(timed ? device.instructions.size() : 0));
    stride_ = std::max(stride_, Rest + result_elements(device) + 2 * spans);
  }
  records_.resize(stride_ * program.devices.size());
  tile_.resize(stride_);
}

void StepReports::add(int worker, const StepOutcome& outcome) {
  double* record = &records_[worker * stride_];
  record[Bytes] = static_cast<double>(outcome.bytes_moved);
  record[FeedSeconds] = outcome.feed_seconds;
  double* next = std::copy_n(outcome.results, result_elements(result_.program->devices[worker]), record + Rest);
  for (const Span& span : outcome.spans) {
    *next++ = span.begin;
    *next++ = span.end;
  }
}

const StepResult& StepReports::combine(Job& job, bool stop) {
  for (size_t worker = 0; worker < result_.spans.size(); ++worker) records_[worker * stride_ + Stop] = stop ? 1 : 0;
  job.all_gather(std::as_writable_bytes(std::span(records_)), "sharing a step's results");
  for (HostTensor& result : result_.results) std::fill(result.values.begin(), result.values.end(), 0.0F);
  result_.bytes_sent = 0;
  result_.feed_seconds = 0;
  result_.stop = false;
  for (size_t worker = 0; worker < result_.spans.size(); ++worker) {
    const double* record = &records_[worker * stride_];
    result_.bytes_sent += static_cast<int64_t>(record[Bytes]);
    result_.feed_seconds = std::max(result_.feed_seconds, record[FeedSeconds]);
    result_.stop = result_.stop || record[Stop] != 0;
    const double* next = record + Rest;
    const std::vector<Placement>& placements = result_.program->devices[worker].results;
    for (size_t i = 0; i < placements.size(); next += placements[i++].count()) {
      if (placements[i].count() == 0) continue;
      std::copy_n(next, placements[i].count(), tile_.begin());
      result_.results[i].add_tile(placements[i].box, tile_.data());
    }
    for (Span& span : result_.spans[worker]) {
      span = {next[0], next[1]};
      next += 2;
    }
  }
  return result_;
}

}  // namespace soybean
