#include "models/onnx/onnx_file.h"

#include <onnx/onnx_pb.h>

#include <Eigen/Core>
#include <algorithm>
#include <cstring>
#include <fstream>
#include <span>

#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/file_kind.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

namespace fs = std::filesystem;
using Proto = onnx::TensorProto;

/// Protobuf's own limit. Larger models keep their weights in other files.
constexpr int64_t kMaxOnnxBytes = (int64_t{1} << 31) - 1;
/// The first with opset 17, which is what we write.
constexpr int64_t kWrittenIrVersion = 8;

std::string read_external(const Proto& proto, const fs::path& model_path, int64_t bytes) {
  std::map<std::string, std::string> keys;
  for (const auto& entry : proto.external_data()) keys[entry.key()] = entry.value();
  const fs::path location = keys["location"];
  // Links are followed first, so that none leads out. In a hub's cache, the model is itself a link, to a file that lies
  // with its data.
  std::error_code error;
  const fs::path path = fs::weakly_canonical(model_path.parent_path() / location, error);
  const fs::path inside = path.lexically_relative(fs::canonical(model_path.parent_path()));
  const bool is_beside = path.parent_path() == fs::canonical(model_path).parent_path();
  if (location.is_absolute() || error || inside.empty() || (*inside.begin() == ".." && !is_beside)) {
    throw InputError("its data is in '{}', which is outside the model's folder; put the file itself beside the model",
                     location.string());
  }
  const auto size = static_cast<int64_t>(fs::file_size(path, error));
  if (error) throw InputError("its data is in {}, which cannot be read: {}", path.string(), error.message());
  const int64_t offset = keys.contains("offset") ? parse_integer(keys["offset"]).value_or(-1) : 0;
  if (offset < 0 || offset > size - bytes || (keys.contains("length") && parse_integer(keys["length"]) != bytes)) {
    refuse_known_kind(path, "a model's data");
    throw InputError("its data is in {}, which is truncated or belongs to another model", path.string());
  }
  std::string data(bytes, '\0');
  if (!std::ifstream(path, std::ios::binary).seekg(offset).read(data.data(), bytes)) {
    throw InputError("its data is in {}, which cannot be read: {}", path.string(), last_system_error());
  }
  return data;
}

/// The values are raw bytes of `Stored`, here or in another file, or else are in `field`.
template <typename Stored, typename Value, typename Field>
std::vector<Value> read_values(const Proto& proto, const Field& field, int64_t count, const fs::path& model_path) {
  const auto bytes = count * static_cast<int64_t>(sizeof(Stored));
  const bool external = proto.data_location() == Proto::EXTERNAL;
  const std::string loaded = external ? read_external(proto, model_path, bytes) : "";
  const std::string& raw = external ? loaded : proto.raw_data();
  const bool is_raw = external || proto.has_raw_data();
  if (is_raw ? std::ssize(raw) != bytes : field.size() != count) throw InputError("its data does not fit its shape");
  std::vector<Value> values(count);
  for (int64_t i = 0; i < count; ++i) {
    // A narrower type's bits are the low ones of the field's.
    Stored value{};
    std::memcpy(static_cast<void*>(&value),
                is_raw ? static_cast<const void*>(&raw[i * sizeof value]) : field.data() + i, sizeof value);
    values[i] = static_cast<Value>(value);
  }
  return values;
}

OnnxConstant read_tensor(const Proto& proto, const fs::path& model_path) {
  OnnxTensor tensor{{proto.dims().begin(), proto.dims().end()}};
  try {
    if (std::ranges::any_of(tensor.shape, [](int64_t extent) { return extent < 0; }))
      throw InputError("its shape is negative");
    const int64_t count = volume(tensor.shape);
    const int type = proto.data_type();
    tensor.is_integer = type == Proto::INT64 || type == Proto::INT32 || type == Proto::BOOL;
    switch (type) {
      case Proto::FLOAT:
        tensor.reals = read_values<float, float>(proto, proto.float_data(), count, model_path);
        break;
      case Proto::DOUBLE:
        tensor.reals = read_values<double, float>(proto, proto.double_data(), count, model_path);
        break;
      case Proto::FLOAT16:
        tensor.reals = read_values<Eigen::half, float>(proto, proto.int32_data(), count, model_path);
        break;
      case Proto::BFLOAT16:
        tensor.reals = read_values<Eigen::bfloat16, float>(proto, proto.int32_data(), count, model_path);
        break;
      case Proto::INT64:
        tensor.integers = read_values<int64_t, int64_t>(proto, proto.int64_data(), count, model_path);
        break;
      case Proto::INT32:
        tensor.integers = read_values<int32_t, int64_t>(proto, proto.int32_data(), count, model_path);
        break;
      case Proto::BOOL:
        tensor.integers = read_values<uint8_t, int64_t>(proto, proto.int32_data(), count, model_path);
        break;
      default:
        return nullptr;
    }
  } catch (const InputError& error) {
    throw InputError("tensor '{}': {}", proto.name(), error.what());
  }
  return std::make_shared<OnnxTensor>(std::move(tensor));
}

OnnxAttribute read_attribute(const onnx::AttributeProto& proto, const fs::path& model_path) {
  switch (proto.type()) {
    case onnx::AttributeProto::INT:
      return int64_t{proto.i()};
    case onnx::AttributeProto::FLOAT:
      return proto.f();
    case onnx::AttributeProto::STRING:
      return proto.s();
    case onnx::AttributeProto::INTS:
      return Shape(proto.ints().begin(), proto.ints().end());
    case onnx::AttributeProto::FLOATS:
      return std::vector<float>(proto.floats().begin(), proto.floats().end());
    case onnx::AttributeProto::TENSOR:
      return read_tensor(proto.t(), model_path);
    default:
      return {};
  }
}

OnnxNode read_node(const onnx::NodeProto& proto, const fs::path& model_path) {
  OnnxNode node{proto.op_type(),
                {proto.input().begin(), proto.input().end()},
                {proto.output().begin(), proto.output().end()},
                {},
                proto.name(),
                proto.domain() == "ai.onnx" ? "" : proto.domain()};
  for (const auto& attribute : proto.attribute()) {
    node.attributes[attribute.name()] = read_attribute(attribute, model_path);
    for (const onnx::NodeProto& inner : attribute.g().node()) node.inner.push_back(read_node(inner, model_path));
  }
  return node;
}

OnnxValue read_value(const onnx::ValueInfoProto& proto) {
  OnnxValue value{proto.name(), {}, is_onnx_real(proto.type().tensor_type().elem_type())};
  for (const auto& dim : proto.type().tensor_type().shape().dim())
    value.shape.push_back(dim.dim_value() > 0 ? dim.dim_value() : -1);
  return value;
}

OnnxFile read_model_proto(onnx::ModelProto& model, const fs::path& model_path) {
  OnnxFile file;
  file.producer = model.producer_name();
  for (const auto& opset : model.opset_import()) {
    if (opset.domain().empty() || opset.domain() == "ai.onnx") file.opset = opset.version();
  }
  for (const auto& entry : model.metadata_props()) file.metadata[entry.key()] = entry.value();
  onnx::GraphProto& graph = *model.mutable_graph();
  const auto note_file = [&](const Proto& tensor) {
    for (const auto& entry : tensor.external_data()) {
      if (entry.key() == "location") file.data_files.insert(entry.value());
    }
  };
  for (const onnx::NodeProto& node : graph.node()) {
    for (const auto& attribute : node.attribute()) note_file(attribute.t());
  }
  for (Proto& initializer : *graph.mutable_initializer()) {
    note_file(initializer);
    file.initializers[initializer.name()] = read_tensor(initializer, model_path);
    std::string().swap(*initializer.mutable_raw_data());
  }
  for (const auto& input : graph.input()) {
    // Old files list their initialisers as inputs too.
    if (!file.initializers.contains(input.name())) file.inputs.push_back(read_value(input));
  }
  for (const auto& output : graph.output()) file.outputs.push_back(read_value(output));
  for (const onnx::NodeProto& proto : graph.node()) file.nodes.push_back(read_node(proto, model_path));
  return file;
}

void write_value(const OnnxValue& value, onnx::ValueInfoProto& proto) {
  proto.set_name(value.name);
  onnx::TypeProto::Tensor& type = *proto.mutable_type()->mutable_tensor_type();
  type.set_elem_type(Proto::FLOAT);
  for (const int64_t extent : value.shape) {
    auto& dim = *type.mutable_shape()->add_dim();
    extent < 0 ? dim.set_dim_param("batch") : dim.set_dim_value(extent);
  }
}

void write_tensor(const OnnxTensor& tensor, Proto& proto) {
  proto.set_data_type(tensor.is_integer ? Proto::INT64 : Proto::FLOAT);
  for (const int64_t extent : tensor.shape) proto.add_dims(extent);
  const auto bytes =
      tensor.is_integer ? std::as_bytes(std::span(tensor.integers)) : std::as_bytes(std::span(tensor.reals));
  proto.set_raw_data(bytes.data(), bytes.size());
}

void write_attribute(const std::string& name, const OnnxAttribute& attribute, onnx::AttributeProto& proto) {
  proto.set_name(name);
  if (const auto* integer = std::get_if<int64_t>(&attribute)) {
    proto.set_type(onnx::AttributeProto::INT);
    proto.set_i(*integer);
  } else if (const auto* real = std::get_if<float>(&attribute)) {
    proto.set_type(onnx::AttributeProto::FLOAT);
    proto.set_f(*real);
  } else if (const auto* text = std::get_if<std::string>(&attribute)) {
    proto.set_type(onnx::AttributeProto::STRING);
    proto.set_s(*text);
  } else if (const auto* tensor = std::get_if<OnnxConstant>(&attribute)) {
    proto.set_type(onnx::AttributeProto::TENSOR);
    write_tensor(**tensor, *proto.mutable_t());
  } else {
    proto.set_type(onnx::AttributeProto::INTS);
    for (const int64_t item : std::get<Shape>(attribute)) proto.add_ints(item);
  }
}

void write_graph(const OnnxFile& file, onnx::GraphProto& graph) {
  graph.set_name("model");
  for (const OnnxValue& input : file.inputs) write_value(input, *graph.add_input());
  for (const OnnxValue& output : file.outputs) write_value(output, *graph.add_output());
  for (const auto& [name, tensor] : file.initializers) {
    Proto& proto = *graph.add_initializer();
    proto.set_name(name);
    write_tensor(*tensor, proto);
  }
  for (const OnnxNode& node : file.nodes) {
    onnx::NodeProto& proto = *graph.add_node();
    proto.set_name(node.name);
    proto.set_op_type(node.op);
    for (const std::string& input : node.inputs) proto.add_input(input);
    for (const std::string& output : node.outputs) proto.add_output(output);
    for (const auto& [name, attribute] : node.attributes) write_attribute(name, attribute, *proto.add_attribute());
  }
}

}  // namespace

bool has_onnx() { return true; }

OnnxFile read_onnx(const fs::path& path) {
  std::error_code error;
  const auto size = static_cast<int64_t>(fs::file_size(path, error));
  if (error) throw InputError("cannot read {}: {}", path.string(), error.message());
  if (size > kMaxOnnxBytes)
    throw InputError("{} is larger than 2 GiB, the limit for ONNX; export it with external data", path.string());
  std::ifstream stream(path, std::ios::binary);
  if (!stream) throw InputError("cannot read {}: {}", path.string(), last_system_error());
  onnx::ModelProto model;
  if (!model.ParseFromIstream(&stream) || !model.has_graph()) {
    refuse_known_kind(path, "an ONNX model");
    throw InputError("{} is not an ONNX model, or is truncated. Export or copy it again.", path.string());
  }
  try {
    return read_model_proto(model, fs::absolute(path));
  } catch (const InputError& fault) {
    throw InputError("{}: {}", path.string(), fault.what());
  }
}

void write_onnx(const fs::path& path, const OnnxFile& file) {
  onnx::ModelProto model;
  model.set_ir_version(kWrittenIrVersion);
  model.set_producer_name(file.producer);
  model.add_opset_import()->set_version(file.opset);
  for (const auto& [key, value] : file.metadata) {
    onnx::StringStringEntryProto& entry = *model.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value);
  }
  write_graph(file, *model.mutable_graph());
  if (const auto bytes = static_cast<int64_t>(model.ByteSizeLong()); bytes > kMaxOnnxBytes) {
    throw InputError("cannot write {}: the model takes {}, and one ONNX file holds 2 GiB", path.string(),
                     format_bytes(bytes));
  }
  write_text_file(path, model.SerializeAsString());
}

}  // namespace soybean
