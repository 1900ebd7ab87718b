#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "models/network.h"
#include "models/onnx/onnx_file.h"
#include "ops/kernels/form.h"

namespace soybean {

/// An initialiser in its place would train, once the file is read again.
OnnxNode constant_node(const std::string& name, OnnxTensor tensor);

/// Writes the ops of a graph that predicts as nodes of opset 17, for a batch of any size. The network and the file must
/// outlive it.
class Writing {
 public:
  using Attributes = std::map<std::string, OnnxAttribute>;
  using Names = std::vector<std::string>;

  /// `samples` is the file's name for the graph's input. Parameters go by their own names.
  Writing(const Network& network, OnnxFile& file, std::string samples);

  /// Adds the nodes of a group, after those of the groups before it. Throws InputError, naming an op that has none.
  void write(const Group& group);
  std::string name_of(Tensor x);

  // The rest is for the rule of the op that is being written.

  Tensor output() const { return output_; }
  Tensor input(size_t i = 0) const { return input_of(output_, i); }
  std::string input_name(size_t i = 0) { return name_of(input(i)); }
  Names input_names();
  const Form& form() const { return form_; }
  float setting(size_t i) const { return static_cast<float>(form_.settings.at(i)); }
  const Parameter* parameter_of(Tensor x) const;
  /// Whether x depends on the samples, and so has them in its first dimension.
  bool varies(Tensor x) const { return varying_.contains(x.id()); }
  /// The node that has just been added, if it computes x and no other op reads that.
  OnnxNode* sole_writer_of(Tensor x);

  // Each of these adds a node, and returns the name of its output.
  std::string node(const std::string& op, Names inputs, Attributes attributes = {});
  std::string constant(OnnxTensor tensor);
  std::string number(double value) { return constant({{}, false, {static_cast<float>(value)}}); }
  std::string integers(const Shape& values) { return constant({{std::ssize(values)}, true, {}, values}); }

 private:
  std::string fresh_name(const std::string& wanted);

  const Network& network_;
  OnnxFile& file_;
  std::map<int, std::string> names_;
  std::map<int, int> readers_;
  std::set<int> varying_;
  std::set<std::string> taken_ = {"input", "scores", "channel axis", "channels first"};
  std::string layer_;
  Tensor output_;
  Form form_;
};

/// Adds the nodes of the current op, and returns the name of its output.
using WritingRule = std::function<std::string(Writing&)>;

/// The rules by the names of ops.
const std::map<std::string, WritingRule>& writing_rules();

}  // namespace soybean
