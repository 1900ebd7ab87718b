#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "engine/core/portable.h"

namespace soybean {

/// Float64 is for sums that must not lose digits, as a variance's; no gradient flows through it. Float16 is only
/// for frozen weights, which are stored and moved in it and never computed.
enum class ElementType : uint8_t { Float32, BFloat16, Int32, UInt8, Float64, Float16 };

/// The upper half of a float32: the same range, with 8 significant bits.
struct BFloat16 {
  uint16_t bits = 0;

  BFloat16() = default;
  /// Rounds to the nearest, and a tie to the even one. A finite value stays finite: masks are made of float32's least,
  /// and a row of infinities has no softmax.
  SOYBEAN_PORTABLE explicit BFloat16(float value) {
    uint32_t wide = 0;
    memcpy(&wide, &value, sizeof wide);
    const uint32_t size = wide & 0x7fffffffU;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    if (size - 0x7f7f8000U < 0x8000U) value = __uint_as_float(wide & 0xffff0000U);
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t rounded = size >= 0x7f7f8000U ? wide : wide + 0x7fffU + (wide >> 16U & 1U);
    bits = static_cast<uint16_t>(size > 0x7f800000U ? 0x7fc0U : rounded >> 16U);
#endif
  }
  SOYBEAN_PORTABLE explicit operator float() const {
    const uint32_t wide = uint32_t{bits} << 16U;
    float value = 0;
    memcpy(&value, &wide, sizeof value);
    return value;
  }
};

/// IEEE 754's 16-bit type. Its conversions do not depend on whether the processor flushes denormals.
struct Float16 {
  uint16_t bits = 0;

  Float16() = default;
  /// Rounds to the nearest, and a tie to the even one.
  SOYBEAN_PORTABLE explicit Float16(float value) {
    uint32_t wide = 0;
    memcpy(&wide, &value, sizeof wide);
    const uint32_t size = wide & 0x7fffffffU;
    // Beside a half, float32 has just the bits of a denormal.
    const float beside_half = (value < 0 ? -value : value) + 0.5F;
    uint32_t denormal = 0;
    memcpy(&denormal, &beside_half, sizeof denormal);
    const uint32_t rest = size > 0x7f800000U    ? 0x7e00U
                          : size >= 0x47800000U ? 0x7c00U
                          : size < 0x38800000U  ? denormal - 0x3f000000U
                                                : (size - 0x38000000U + 0xfffU + (size >> 13U & 1U)) >> 13U;
    bits = static_cast<uint16_t>(rest | (wide >> 16U & 0x8000U));
  }
  SOYBEAN_PORTABLE explicit operator float() const {
    const uint32_t size = bits & 0x7fffU;
    const uint32_t wide = (size << 13U) + (size >= 0x7c00U ? 0x70000000U : 0x38000000U);
    float normal = 0;
    memcpy(&normal, &wide, sizeof normal);
    const float value = size < 0x400U ? static_cast<float>(static_cast<int32_t>(size)) * 0x1p-24F : normal;
    return size == bits ? value : -value;
  }
};

constexpr int64_t element_bytes(ElementType type) {
  return type == ElementType::UInt8                                      ? 1
         : type == ElementType::BFloat16 || type == ElementType::Float16 ? 2
         : type == ElementType::Float64                                  ? 8
                                                                         : 4;
}
/// Whether it is one of the two types that values, gradients and weights have.
constexpr bool is_floating(ElementType type) { return type == ElementType::Float32 || type == ElementType::BFloat16; }
constexpr ElementType narrower(ElementType a, ElementType b) { return element_bytes(b) < element_bytes(a) ? b : a; }

constexpr const char* name_of(ElementType type) {
  constexpr std::array kNames = {"float32", "bfloat16", "int32", "uint8", "float64", "float16"};
  return kNames[static_cast<size_t>(type)];
}

template <typename T>
constexpr ElementType element_type_of() {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return ElementType::BFloat16;
  } else if constexpr (std::is_same_v<T, Float16>) {
    return ElementType::Float16;
  } else if constexpr (std::is_same_v<T, int32_t>) {
    return ElementType::Int32;
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    return ElementType::UInt8;
  } else if constexpr (std::is_same_v<T, double>) {
    return ElementType::Float64;
  } else {
    static_assert(std::is_same_v<T, float>, "an element is a float, double, BFloat16, Float16, int32_t or uint8_t");
    return ElementType::Float32;
  }
}

/// Returns `visit(T())`, where T is the C++ type of `type`.
template <typename Visit>
auto with_element_type(ElementType type, Visit visit) {
  if (type == ElementType::BFloat16) return visit(BFloat16());
  if (type == ElementType::Float16) return visit(Float16());
  if (type == ElementType::Int32) return visit(int32_t());
  if (type == ElementType::UInt8) return visit(uint8_t());
  if (type == ElementType::Float64) return visit(double());
  return visit(float());
}

/// As `with_element_type`, for a type that `is_floating`.
template <typename Visit>
auto with_floating_type(ElementType type, Visit visit) {
  return type == ElementType::BFloat16 ? visit(BFloat16()) : visit(float());
}

/// The same for those and for Float16.
template <typename Visit>
auto with_weight_type(ElementType type, Visit visit) {
  return type == ElementType::Float16 ? visit(Float16()) : with_floating_type(type, visit);
}

/// A pointer to elements whose type is known only at run time. Adding to it moves it by whole elements.
template <typename Byte>
struct BasicElementPointer {
  Byte* bytes = nullptr;
  ElementType type = ElementType::Float32;

  BasicElementPointer() = default;
  BasicElementPointer(Byte* first, ElementType element) : bytes(first), type(element) {}
  // NOLINTBEGIN(google-explicit-constructor): it converts as a plain pointer does
  BasicElementPointer(std::nullptr_t) {}
  template <typename T>
  BasicElementPointer(T* first)
      : bytes(reinterpret_cast<Byte*>(first)), type(element_type_of<std::remove_const_t<T>>()) {}
  template <typename Other>
  BasicElementPointer(BasicElementPointer<Other> other) : bytes(other.bytes), type(other.type) {}
  // NOLINTEND(google-explicit-constructor)

  template <typename T>
  auto* as() const {
    return reinterpret_cast<std::conditional_t<std::is_const_v<Byte>, const T, T>*>(bytes);
  }
  BasicElementPointer operator+(int64_t elements) const { return {bytes + elements * element_bytes(type), type}; }
};
using ElementPointer = BasicElementPointer<std::byte>;
using ConstElementPointer = BasicElementPointer<const std::byte>;

}  // namespace soybean
