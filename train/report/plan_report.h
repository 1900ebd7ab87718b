#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tiling/search/forecast.h"
#include "train/planning.h"
#include "train/report/layer_rows.h"
#include "train/session.h"

namespace soybean {

/// What is predicted of one plan.
struct Contender {
  std::string name;
  Traffic traffic;
  Timeline timeline;
  int64_t peak_memory = 0;
  int stages = 1;
  int64_t microbatches = 1;
  int devices_used = 1;
  /// Whether it keeps to the memory limits.
  bool fits = true;
  /// Whether it is so far off that its time and memory are only estimated, and its transfers not counted.
  bool is_estimate = false;
};

/// One device's part of a plan.
struct DeviceReport {
  std::string name;
  /// As in "embed_tokens to layers.11", or "idle".
  std::string layers;
  int64_t peak_memory_bytes = 0;
  /// Its size, or else its limit; 0 if it has neither.
  int64_t memory_bytes = 0;
  Usage usage = {};
};

/// Whose words advice uses: the command's flags, or Python's keywords.
enum class Front { Command, Python };

/// A plan beside the baselines.
struct PlanReport {
  std::string model;
  Front front;
  Recipe recipe;
  int64_t parameters = 0;
  int64_t trained_parameters = 0;
  /// In a step; 0 for a model that reads none.
  int64_t tokens = 0;
  /// One sentence on the machine that the times are for, and one on how far such times have been off.
  std::string machine;
  std::string accuracy;
  Planned planned;
  /// The plan itself, then the baselines, and last the fastest device alone.
  std::vector<Contender> contenders;
  /// Also those that the plan leaves idle.
  std::vector<DeviceReport> devices;
  LayerRows layers;
  /// Whether the times and memory are of the lowered programs, and not estimates.
  bool simulated = true;
  /// What our own kernels take beside the plan's arenas.
  int64_t workspace_bytes = 0;
  /// The logits of a micro-batch, which a GPU keeps if it has memory to spare.
  int64_t spare_logit_bytes = 0;
  /// What a rank takes of its host's memory beside any arenas there.
  int64_t host_bytes = 0;
  /// Sentences on the plan as a whole, and on how it compares with one device.
  std::vector<std::string> notes;

  PlanReport(const Session& session, std::string name, Front of);

  double seconds() const { return contenders.front().timeline.seconds; }
  /// The baseline that speed-ups are over: `data` if it fits, or else the fastest that does, or null.
  const Contender* yardstick() const;
  /// As in "1.25", or "-" where either does not fit.
  std::string speedup(const Contender& contender) const;
};

/// A few lines: each run of layers that are split alike, and the bytes beside data parallelism's.
std::vector<std::string> plan_in_brief(const Session& session);

/// A sentence if one device should be faster than the session's plan, and has the memory.
std::optional<std::string> advice_on_devices(const Session& session);

/// "batch 64", or "batch 64 in 4 micro-batches".
std::string batch_in_words(const Recipe& recipe);

}  // namespace soybean
