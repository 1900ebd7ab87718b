#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "data/preprocessing.h"
#include "engine/core/host_tensor.h"
#include "engine/core/yaml.h"
#include "engine/graph/tensor.h"
#include "models/lr_schedule.h"
#include "ops/optimizer/optimizer.h"

namespace soybean {

/// What a layer can ask of the network that it is being added to.
class LayerContext {
 public:
  virtual ~LayerContext() = default;
  virtual bool training() const = 0;
  /// Adds `<layer>.<role>`, which starts as N(mean, deviation²).
  virtual Tensor parameter(const std::string& role, const Shape& shape, double deviation, double mean = 0) = 0;
  /// The same for a tensor that is stored with the parameters, but that no gradient trains.
  virtual Tensor statistic(const std::string& role, const Shape& shape, double value) = 0;
  virtual bool is_frozen(Tensor parameter) const = 0;
};

/// Adds a layer's ops and returns its output. Throws InputError where the inputs do not fit.
using LayerBuilder = std::function<Tensor(const Tensors& inputs, LayerContext&)>;

/// What `from` calls the model's input, unless a layer has that name.
inline constexpr std::string_view kInputName = "input";

struct Layer {
  /// Unique in its model. An unnamed layer goes by its position from 0, as in PyTorch's Sequential.
  std::string name;
  std::string type;
  /// "net.yaml:7"
  std::string origin;
  LayerBuilder build;
  /// What the model file fixes it to split: one word for all cuts, one for each, or none.
  std::vector<std::string> split;
  /// The positions of the layers that it reads; -1 is the model's input.
  std::vector<int> inputs = {};
  /// Its keys, as a model file has them.
  YamlNode keys = {};
  /// By role, the parameters that do not go by `<layer>.<role>`.
  std::map<std::string, std::string> names = {};
  /// The roles whose values are part of an imported model: they neither train nor go into a weights file.
  std::set<std::string> constants = {};

  std::string name_of(const std::string& role) const {
    return names.contains(role) ? names.at(role) : name.empty() ? role : name + "." + role;
  }
};

/// What an ONNX file gives.
struct ImportedModel {
  Shape input;
  /// One sample as the file takes it, and whether that is [h, w, c].
  Shape own_input;
  bool channels_last = false;
  std::vector<Layer> layers = {};
  NamedTensors weights = {};
  /// The file's shape for each of those that is a vector, which may have extents of 1 around it.
  std::map<std::string, Shape> vector_shapes = {};
  /// A file that we exported has its classes' names, and its `data:` section as YAML.
  std::vector<std::string> classes = {};
  std::string data = {};
  /// The ways in which training it will differ from training the model that it was made from.
  std::vector<std::string> warnings = {};
};

/// A checked model file: layers, each reading earlier ones, and how to train them.
struct Model {
  std::string name;
  /// One sample's: [c, h, w] or [features].
  Shape input;
  std::vector<Layer> layers;

  int64_t batch = 32;
  int64_t epochs = 1;
  double lr = 1e-3;
  std::variant<Sgd, AdamW> optimizer;
  LrSchedule schedule;
  /// Shell patterns of the parameters that are not trained.
  std::vector<std::string> frozen;

  Preprocessing preprocessing;

  /// The file that it was read from, with every override applied.
  YamlNode file;
  /// Null unless that names an ONNX file.
  std::shared_ptr<const ImportedModel> imported;
};

}  // namespace soybean
