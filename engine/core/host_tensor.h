#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "engine/core/box.h"
#include "engine/core/element_type.h"

namespace soybean {

/// These copy the elements in `box` of a row-major tensor to a tile, and back, on the calling thread alone.
void copy_to_tile(const Shape& shape, const float* whole, const Box& box, float* tile);
void copy_from_tile(const Shape& shape, float* whole, const Box& box, const float* tile);

/// A whole tensor in host memory, row-major in its logical shape, as PyTorch and our files hold it.
struct HostTensor {
  Shape shape;
  std::vector<float> values;

  HostTensor() = default;
  /// Filled with zeros.
  explicit HostTensor(Shape extents) : shape(std::move(extents)), values(volume(shape)) {}

  /// Copies the elements in `box` to a tile.
  void read_tile(const Box& box, float* tile) const;
  std::vector<float> tile(const Box& box) const;
  /// Copies a tile over the elements in `box`.
  void write_tile(const Box& box, const float* tile);
  /// Adds a tile to the elements in `box`.
  void add_tile(const Box& box, const float* tile);
  bool is_finite() const;
};

/// A whole tensor of any element type in host memory that belongs to someone else, and must outlive the view. It is
/// row-major, and need not be aligned.
class TensorView {
 public:
  /// These two constructors throw InputError unless there is one value for each element.
  // NOLINTNEXTLINE(google-explicit-constructor): a HostTensor serves wherever a view does
  TensorView(const HostTensor& tensor) : TensorView(tensor.shape, tensor.values) {}

  template <typename T>
  TensorView(Shape shape, const std::vector<T>& values)
      : TensorView(std::move(shape), ConstElementPointer(values.data())) {
    require_count(std::ssize(values));
  }
  TensorView(Shape shape, ConstElementPointer data) : shape_(std::move(shape)), data_(data) {}

  const Shape& shape() const { return shape_; }
  ElementType type() const { return data_.type; }
  std::span<const std::byte> bytes() const;
  /// Copies the elements in `box` to a tile of the same type.
  void read_tile(const Box& box, ElementPointer tile) const;

 private:
  void require_count(int64_t values) const;

  Shape shape_;
  ConstElementPointer data_;
};

using NamedTensors = std::map<std::string, HostTensor>;

/// How far a tested tensor is from its reference.
struct Difference {
  std::string name;
  /// Their distance, less what rounding explains, over the reference's norm; infinite where a value is not finite.
  double error = 0;
  /// For a verification: how large an error, in the same measure, could have gone unseen.
  double unseen = 0;
};

/// One entry per tensor of `reference`, the worst first. `tested` must hold the same names and shapes. Rounding is
/// taken to explain `floor` times the norm of all reference tensors.
std::vector<Difference> compare(const NamedTensors& tested, const NamedTensors& reference, double floor = 1e-7);

void sort_worst_first(std::vector<Difference>& differences);

double norm(std::span<const float> values);
/// ‖a − b‖, for tensors of one shape.
double distance_between(const HostTensor& a, const HostTensor& b);

}  // namespace soybean
