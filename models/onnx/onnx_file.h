#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "engine/core/error.h"
#include "engine/core/shape.h"

namespace soybean {

// An ONNX file as plain values. Only onnx_file.cpp knows protobuf.

/// ONNX's numbers for element types.
inline constexpr int64_t kOnnxInt32 = 6;
inline constexpr int64_t kOnnxInt64 = 7;
inline constexpr int64_t kOnnxBool = 9;
/// Float, half, double or bfloat16.
constexpr bool is_onnx_real(int64_t type) { return type == 1 || type == 10 || type == 11 || type == 16; }

/// Row-major. Every floating-point type is read as float, and every other as an integer.
struct OnnxTensor {
  Shape shape;
  bool is_integer = false;
  std::vector<float> reals = {};
  std::vector<int64_t> integers = {};

  int64_t size() const { return std::ssize(reals) + std::ssize(integers); }
  double at(int64_t i) const { return is_integer ? static_cast<double>(integers[i]) : reals[i]; }
};

/// Null for a type that is not numbers.
using OnnxConstant = std::shared_ptr<const OnnxTensor>;

/// Empty for a graph or another kind that no supported operator has.
using OnnxAttribute =
    std::variant<std::monostate, int64_t, float, std::string, std::vector<int64_t>, std::vector<float>, OnnxConstant>;

struct OnnxNode {
  std::string op;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::map<std::string, OnnxAttribute> attributes = {};
  std::string name = {};
  std::string domain = {};
  /// The nodes of the graphs among its attributes, such as the branches of an If.
  std::vector<OnnxNode> inner = {};

  /// Nothing if it is absent. Throws InputError if it is of another kind.
  template <typename T>
  std::optional<T> get(const std::string& key) const {
    const auto found = attributes.find(key);
    if (found == attributes.end()) return std::nullopt;
    if (!std::holds_alternative<T>(found->second)) throw InputError("attribute '{}' of the wrong kind", key);
    return std::get<T>(found->second);
  }
  int64_t integer(const std::string& key, int64_t fallback) const { return get<int64_t>(key).value_or(fallback); }
  Shape integers(const std::string& key, Shape fallback = {}) const {
    return get<Shape>(key).value_or(std::move(fallback));
  }
  bool has_input(size_t i) const { return i < inputs.size() && !inputs[i].empty(); }
};

struct OnnxValue {
  std::string name;
  /// With -1 for an extent that is not fixed.
  Shape shape;
  bool is_real = true;
};

struct OnnxFile {
  /// Of the standard operators.
  int64_t opset = 0;
  std::string producer;
  std::vector<OnnxValue> inputs;
  std::vector<OnnxValue> outputs;
  std::vector<OnnxNode> nodes;
  std::map<std::string, OnnxConstant> initializers;
  std::map<std::string, std::string> metadata;
  /// The files that have its external data, from its own folder.
  std::set<std::string> data_files = {};
};

/// Whether this build has the two functions below.
bool has_onnx();

/// Reads external data too, from the file's own folder only. Throws InputError.
OnnxFile read_onnx(const std::filesystem::path& path);

/// Writes it whole or not at all. Throws InputError past protobuf's 2 GiB, and RunError where the system refuses.
void write_onnx(const std::filesystem::path& path, const OnnxFile& file);

}  // namespace soybean
