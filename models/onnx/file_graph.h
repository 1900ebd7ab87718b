#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "models/onnx/inspect.h"
#include "models/onnx/plain.h"
#include "models/onnx/spelled_out.h"

namespace soybean {

/// Adds an ONNX file's nodes to any number of graphs.
class FileGraph {
 public:
  /// `source` names the file in messages. `images` is how the file sees our samples, if it takes those.
  FileGraph(OnnxFile file, std::string source, std::optional<OnnxInput> images);
  FileGraph(const FileGraph&) = delete;
  FileGraph& operator=(const FileGraph&) = delete;
  ~FileGraph() = default;

  /// Returns the scores, from a head for so many `classes` if those are given. Throws InputError, listing every node
  /// that is not supported.
  ///
  /// The first graph is only a survey, and must be thrown away: it finds spelled-out pools, and whether the file is
  /// plain.
  Tensor build(const Tensors& inputs, Builder& builder, std::optional<int64_t> classes);

  // These are known after the survey.

  bool is_plain() const { return is_plain_; }
  /// "Softmax" or "LogSoftmax" if the file ends in one, which the graphs leave out.
  std::string last_softmax() const { return softmax_ != nullptr ? softmax_->op : ""; }
  /// What a checkpoint knows the file by.
  std::string words() const;

 private:
  void leave_out_last_softmax();
  void settle(bool is_plain);
  Term input_term(Tensor x) const;
  std::set<const OnnxNode*> head_nodes() const;
  /// Whether the first of these nodes is part of a spelled-out pool, which it adds where that starts.
  bool read_as_pool(Reading& reading, std::span<const OnnxNode* const> nodes);
  /// Returns false for a node after one that failed, of which only the operator and the attributes can be checked.
  bool visit(Reading& reading, const OnnxNode& node, const std::set<std::string>& unknown);
  Tensor scores_of(Reading& reading) const;

  OnnxFile file_;
  std::string source_;
  std::optional<OnnxInput> images_;
  std::vector<const OnnxNode*> nodes_;
  std::string output_;
  /// The file's batch; or 2 if it is free, so that it can be followed.
  int64_t batch_;
  bool has_plain_operators_;
  /// Present only during the survey.
  std::optional<PlainCheck> survey_;
  bool is_plain_ = false;
  const OnnxNode* softmax_ = nullptr;

  FileConstants constants_;
  std::set<const OnnxNode*> folded_;
  PoolFinder pool_finder_;
  /// The pools by the nodes where they start, and all the nodes that they stand for.
  std::map<const OnnxNode*, SpelledPool> pools_;
  std::set<const OnnxNode*> pooled_;
};

}  // namespace soybean
