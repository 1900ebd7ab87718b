#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tiling/search/forecast.h"
#include "train/planning.h"
#include "train/session.h"

namespace soybean {

/// A layer's part of a plan, over all of its ops.
struct LayerReport {
  /// Its first group, which gives its name, op and split.
  int group = 0;
  std::string name;
  std::string op;
  std::string split;
  /// From 0, or -1 if it spans the stages.
  int stage = 0;
  int64_t bytes = 0;
  /// What its busiest device holds for it through a step.
  int64_t memory_bytes = 0;
  double seconds = 0;
};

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
};

/// A plan beside the baselines.
struct PlanReport {
  std::string model;
  Recipe recipe;
  /// One sentence on the machine that the times are for.
  std::string machine;
  Planned planned;
  /// The plan itself, then the baselines, and last the fastest device alone.
  std::vector<Contender> contenders;
  std::vector<LayerReport> layers;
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

  /// Unless it `was_given`, the session's topology is an assumed one.
  PlanReport(const Session& session, std::string name, bool was_given);

  /// How many times as fast as data parallelism it should be.
  double speedup(const Contender& contender) const {
    return contenders[1].timeline.seconds / contender.timeline.seconds;
  }
};

/// A few lines: each run of layers that are split alike, and the bytes beside data parallelism's.
std::vector<std::string> plan_in_brief(const Session& session);

/// A sentence if one device should be faster than the session's plan, and has the memory.
std::optional<std::string> advice_on_devices(const Session& session);

/// "batch 64", or "batch 64 in 4 micro-batches".
std::string batch_in_words(const Recipe& recipe);

/// Rows that begin at `first` and come `count` times over, with `length` rows each time.
struct Repeat {
  size_t first = 0;
  size_t length = 1;
  size_t count = 1;
};

/// Covers a list of layers, with one entry for each run of blocks, such as h.0 to h.11, that are alike but for their
/// numbers, and one for each other layer. `contents` has all else that two rows must share.
std::vector<Repeat> find_repeats(const std::vector<std::string>& names, const std::vector<std::string>& contents);

/// The name of row `i` of a repeat's first block, with the range of their numbers, as in h.0-11.attn.
std::string repeated_name(const std::vector<std::string>& names, const Repeat& repeat, size_t i);

}  // namespace soybean
