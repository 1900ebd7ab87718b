#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>

#include <vector>
#include "engine/core/function_ref.h"
#include "engine/core/shape.h"

namespace soybean {

/// Numbers of any type from a file, row-major and in the host's byte order.
struct StoredArray {
  /// For messages, as in "data.npz: x".
  std::string source;
  /// As safetensors names it: "F32", "U8", "BOOL".
  std::string type;
  Shape shape;
  /// Perhaps unaligned. It keeps its file or buffer alive.
  std::shared_ptr<const std::byte> data = {};

  /// These throw InputError for a type that cannot be read.
  int64_t element_bytes() const;
  void read(int64_t first, std::span<float> values) const;
  /// Exact for every type.
  long double at(int64_t i) const;

  bool is_real() const { return type.starts_with('F') || type == "BF16"; }
  /// Of one element along its first dimension.
  Shape sample_shape() const { return {shape.begin() + (shape.empty() ? 0 : 1), shape.end()}; }

  /// Those of one such, as they are stored.
  std::string bytes_of(int64_t sample) const {
    const int64_t bytes = volume(sample_shape()) * element_bytes();
    return {reinterpret_cast<const char*>(data.get()) + sample * bytes, static_cast<size_t>(bytes)};
  }

  /// Takes elements that may be big-endian, or in Fortran's order.
  void assign(std::vector<std::byte> bytes, bool big_endian, bool column_major = false);
};

using StoredArrays = std::map<std::string, StoredArray>;

// Each throws InputError.
StoredArray read_npy(const std::filesystem::path& path);
/// By their names without ".npy". It leaves out those that are not `wanted`.
StoredArrays read_npz(const std::filesystem::path& path, FunctionRef<bool(const std::string&)> wanted);

/// All those of a safetensors or .npz file.
StoredArrays read_arrays(const std::filesystem::path& path);

}  // namespace soybean
