#include "train/trace.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include <fmt/format.h>

#include "engine/core/file.h"
#include "engine/core/log.h"

namespace soybean {

void Trace::check(const std::filesystem::path& path, const std::optional<std::string>& out) {
  std::error_code ignored;
  const auto resolved = [&](const std::filesystem::path& file) {
    return weakly_canonical(absolute(file, ignored), ignored);
  };
  const bool in_run = out && resolved(*out / path.filename()) == resolved(path);
  if (!in_run || std::filesystem::exists(*out, ignored)) check_can_replace(path, "traceEvents", "trace");
}

void Trace::operator()(int64_t step, const StepResult& result) {
  using Json = nlohmann::ordered_json;
  const bool is_first = !latest_;
  if (std::exchange(latest_, step) != step) ++steps_;
  if (steps_ > kMostSteps) return;
  std::string events;
  const auto add = [&](const Json& event) {
    events += "," + event.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
  };
  for (size_t worker = 0; worker < result.spans.size(); ++worker) {
    if (is_first) {
      add({{"ph", "M"},
           {"name", "process_name"},
           {"pid", worker + 1},
           {"args", {{"name", fmt::format("worker {}", worker)}}}});
      for (const int lane : {1, 2}) {
        add({{"ph", "M"},
             {"name", "thread_name"},
             {"pid", worker + 1},
             {"tid", 2 * worker + lane},
             {"args", {{"name", lane == 1 ? "compute" : "transfer"}}}});
      }
    }
    const std::vector<Instruction>& instructions = result.program->devices[worker].instructions;
    for (size_t i = 0; i < instructions.size(); ++i) {
      const Instruction& instruction = instructions[i];
      const Span span = result.spans[worker][i];
      Json args = {{"step", steps_}, {"bytes_sent", instruction.bytes_sent()}};
      if (result.program->first_samples.size() > 1) args["microbatch"] = instruction.pass + 1;
      add({{"ph", "X"},
           {"name", instruction.label},
           {"cat", instruction.is_transfer() ? "transfer" : "kernel"},
           {"pid", worker + 1},
           {"tid", 2 * worker + (instruction.lane == Lane::Compute ? 1 : 2)},
           {"ts", span.begin * 1e6},
           {"dur", (span.end - span.begin) * 1e6},
           {"args", args}});
    }
  }
  const std::string end = "]}\n";
  if (is_first) return write_text_file(path_, "{\"traceEvents\":[\n" + events.substr(1) + end);
  std::fstream file(path_, std::ios::in | std::ios::out | std::ios::binary);
  if (file.seekp(-std::ssize(end), std::ios::end) << events << end << std::flush) return;
  // The run is worth more than its trace.
  log_warning(fmt::format("The trace ends early, since {} cannot be written: {}", path_.string(), last_system_error()));
  steps_ = kMostSteps + 1;
}

}  // namespace soybean
