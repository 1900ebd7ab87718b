#pragma once

#include <oneapi/dnnl/dnnl.hpp>
#include <string_view>

namespace soybean {

/// Describes a primitive. oneDNN 2 takes the operation as a separate `desc`, and oneDNN 3 takes its fields directly.
/// `hint` is the forward description that a backward primitive needs, and otherwise absent.
template <typename Primitive, typename... Fields, typename... Hint>
typename Primitive::primitive_desc describe_primitive(const dnnl::engine& engine,
                                                      const dnnl::primitive_attr& attributes,
                                                      const std::tuple<Fields...>& fields, const Hint&... hint) {
#if DNNL_VERSION_MAJOR >= 3
  return std::apply(
      [&](const auto&... field) { return typename Primitive::primitive_desc(engine, field..., hint..., attributes); },
      fields);
#else
  return {std::make_from_tuple<typename Primitive::desc>(fields), attributes, engine, hint...};
#endif
}

/// Whether the processor multiplies bfloat16 itself. oneDNN emulates that on others, 3 to 4 times slower than float32.
inline bool multiplies_bfloat16() {
  constexpr auto kNeeded = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & kNeeded) == kNeeded;
}

/// Whether oneDNN has only its plain loops for a primitive, which are far slower than any other way.
inline bool is_reference(const dnnl::primitive_desc& description) {
  return std::string_view(description.impl_info_str()).starts_with("ref");
}

}  // namespace soybean
