#pragma once

#include "train/run/run_folder.h"

namespace soybean {

/// Where a run stands, the same on every rank.
struct ResumePoint {
  /// The last step that is done; 0 for a fresh start.
  int64_t step = 0;
  uint64_t seed = 0;
  bool shuffle = true;
  /// Whether that step's evaluation, and its weights, were written.
  bool evaluated = false;
  bool has_weights = false;
  bool has_checkpoint = false;
  std::vector<std::string> classes = {};
  /// The scores of that evaluation.
  double val_loss = 0;
  double val_accuracy = 0;
  /// The checkpoint's metadata.
  Metadata notes = {};
};

/// Takes the point from the folder's checkpoint if there is one. A seed or an order that is not given is that run's.
ResumePoint find_resume_point(const RunChoice& choice, const RunFolder& folder, Job& job);

/// A line for each setting of a resumed run that is not what it was, with both values. Beside the model's, those are
/// `flags`, which its checkpoints have as notes.
std::vector<std::string> changed_settings(const RunFolder& folder, const Model& model, const Metadata& flags);

}  // namespace soybean
