#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "data/safetensors.h"
#include "engine/runtime/state_store.h"

namespace soybean {

/// A run whose loss, gradients or weights are no longer finite.
class Diverged : public RunError {
 public:
  using RunError::RunError;
};

struct SavedTensors {
  /// Its `shapes` are of the store's tensors, and may have other extents of 1. Only the leader's `raw` is written.
  SafetensorsContents contents;
  /// The store's tensor for each name that is not its own.
  std::map<std::string, std::string> sources = {};
  /// Those that may be infinite, as a mask is.
  std::set<std::string> constants = {};
  /// The end of the message about any other that is not finite.
  std::string if_diverged = "no weights were saved. Lower --lr.";
};

/// Writes tensors of a state store as safetensors, for weights and checkpoints alike. Every rank makes the same calls.
/// Whatever fails, and whichever rank is killed, `path` leads either to all that it did before, or to all that is new.
class StateWriter {
 public:
  enum class Layout {
    /// The leader gathers one tensor at a time, and writes them all. No other rank needs the folder.
    OneFile,
    /// Each rank writes its own pieces, as checkpoint_parts.h describes, and no values pass between ranks.
    Parts,
  };

  /// For Parts, throws InputError as `begin_parts` does. `store` may be null if there are no `shapes`.
  StateWriter(std::filesystem::path path, Layout layout, SavedTensors tensors, StateStore* store, Job& job);

  /// For Parts: copies this rank's pieces, and returns true, if every host has memory to spare for that. The store is
  /// then free to change or go, and `write` may run on any thread, beside steps but not beside another `write`.
  /// It takes over any memory that an `earlier` writer, which has ended, has kept for that.
  bool copy_values(StateWriter* earlier = nullptr);
  /// Returns when all ranks' files are on disk and in place. Throws RunError on every rank if the system refuses any,
  /// or a value is not finite.
  void write();

 private:
  /// An entry of this rank's file: one of its pieces of a tensor.
  struct Item {
    std::string name;
    size_t piece = 0;
  };

  std::string source_of(const std::string& name) const;
  /// Fills in `items_`, and returns what this rank's file has.
  SafetensorsContents own_contents();
  HostTensor take(const Item& item);
  /// On the leader: waits for all other ranks, and returns the first of their faults.
  std::string hear_others();
  std::string pass_fault(MessageRequest::Way way, int rank, const std::string& fault = "");

  std::filesystem::path path_;
  Layout layout_;
  SavedTensors tensors_;
  StateStore* store_;
  Job& job_;
  std::string id_;
  /// By tensor, this rank's pieces, and the values of those that have been read and are yet to be written.
  std::map<std::string, std::vector<Box>> boxes_;
  std::map<std::string, std::vector<HostTensor>> values_;
  std::map<std::string, Item> items_;
  /// For OneFile, the tensors that the leader has yet to gather.
  std::set<std::string> ungathered_;
  bool is_reading_ = false;
  /// Whether the values stay when they have been written, for the next writer to copy over.
  bool keeps_values_ = false;
};

}  // namespace soybean
