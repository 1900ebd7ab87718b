#include "data/formats/array.h"

#include <Eigen/Core>
#include <algorithm>
#include <cstring>

#include <utility>
#include "engine/core/error.h"

namespace soybean {
namespace {

template <typename Use>
auto with_stored_type(const StoredArray& array, Use use) {
  const std::string& type = array.type;
  if (type == "F32") return use(float());
  if (type == "F64") return use(double());
  if (type == "F16") return use(Eigen::half());
  if (type == "BF16") return use(Eigen::bfloat16());
  if (type == "U8" || type == "BOOL") return use(uint8_t());
  if (type == "I8") return use(int8_t());
  if (type == "U16") return use(uint16_t());
  if (type == "I16") return use(int16_t());
  if (type == "U32") return use(uint32_t());
  if (type == "I32") return use(int32_t());
  if (type == "U64") return use(uint64_t());
  if (type == "I64") return use(int64_t());
  throw InputError("{} has type {}; save it as float32 or as whole numbers", array.source, type);
}

template <typename T>
auto load_number(const std::byte* data, int64_t i) {
  T value{};
  std::memcpy(static_cast<void*>(&value), data + i * sizeof value, sizeof value);
  return static_cast<std::conditional_t<std::is_arithmetic_v<T>, T, float>>(value);
}

}  // namespace

int64_t StoredArray::element_bytes() const {
  return with_stored_type(*this, [](auto value) { return int64_t{sizeof value}; });
}

void StoredArray::read(int64_t first, std::span<float> values) const {
  with_stored_type(*this, [&]<typename T>(T) {
    for (int64_t i = 0; i < std::ssize(values); ++i)
      values[i] = static_cast<float>(load_number<T>(data.get(), first + i));
  });
}

long double StoredArray::at(int64_t i) const {
  return with_stored_type(*this,
                          [&]<typename T>(T) { return static_cast<long double>(load_number<T>(data.get(), i)); });
}

void StoredArray::assign(std::vector<std::byte> bytes, bool big_endian, bool column_major) {
  const int64_t size = element_bytes();
  const int64_t count = volume(shape);
  for (int64_t i = 0; i < count && big_endian && size > 1; ++i)
    std::reverse(bytes.begin() + i * size, bytes.begin() + (i + 1) * size);
  if (column_major) {
    const std::vector<std::byte> columns = bytes;
    for (int64_t i = 0; i < count; ++i) {
      int64_t place = 0;
      int64_t rest = i;
      for (const int64_t extent : shape) place = place * extent + std::exchange(rest, rest / extent) % extent;
      std::copy_n(&columns[i * size], size, &bytes[place * size]);
    }
  }
  const auto owner = std::make_shared<std::vector<std::byte>>(std::move(bytes));
  data = {owner, owner->data()};
}

}  // namespace soybean
