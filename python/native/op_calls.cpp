// The functions of ops/ops.h, under their own names. The build lists them, so an op needs no binding of its own.

#include <type_traits>

#include "ops/ops.h"
#include "python/native/bindings.h"

namespace soybean::python {
namespace {

/// How Python passes a parameter: None stands for a tensor that is left out.
template <typename Parameter>
struct FromPython {
  using Type = Parameter;
  static std::remove_cvref_t<Parameter> value(Type given) { return given; }
};

template <>
struct FromPython<Tensor> {
  using Type = std::optional<Tensor>;
  static Tensor value(Type given) { return given.value_or(Tensor()); }
};

template <typename Parameter>
auto argument_for() {
  return nb::arg().none();
}

/// Python gives every argument, by position.
template <typename Result, typename First, typename... Others>
void bind_op(nb::module_& calls, const char* name, Result (*op)(First, Others...)) {
  const auto call = [op](First first, typename FromPython<Others>::Type... others) {
    return op(first, FromPython<Others>::value(others)...);
  };
  calls.def(name, call, nb::arg(), argument_for<Others>()...);
}

/// The structures that ops take their settings in.
void bind_op_settings(nb::module_& calls) {
  nb::enum_<ElementType>(calls, "ElementType")
      .value("FLOAT32", ElementType::Float32)
      .value("BFLOAT16", ElementType::BFloat16)
      .value("FLOAT16", ElementType::Float16)
      .value("INT32", ElementType::Int32);
  nb::class_<Window>(calls, "Window").def(nb::init<int64_t, int64_t, int64_t, int64_t, bool, int64_t>());
  nb::class_<ops::AttentionSettings>(calls, "AttentionSettings")
      .def(nb::init<int64_t, int64_t, bool, double, double, std::string, int64_t, double>());
  using Experts = ops::ExpertsSettings;
  nb::enum_<Experts::Pairs>(calls, "Pairs")
      .value("NONE", Experts::Pairs::None)
      .value("HALVES", Experts::Pairs::Halves)
      .value("INTERLEAVED", Experts::Pairs::Interleaved);
  nb::enum_<Experts::Activation>(calls, "Activation")
      .value("SELF_GATE", Experts::Activation::SelfGate)
      .value("GELU", Experts::Activation::Gelu)
      .value("RELU", Experts::Activation::Relu)
      .value("SQUARED_RELU", Experts::Activation::SquaredRelu);
  nb::class_<Experts>(calls, "ExpertsSettings")
      .def(
          nb::init<int64_t, Experts::Pairs, Experts::Activation, float, float, float, float, bool, int64_t, int64_t>());
  nb::class_<ops::ExpertsAdapter>(calls, "ExpertsAdapter").def(nb::init<>()).def(nb::init<Tensor, Tensor>());
  calls.attr("most_ranked") = ops::kMostRanked;
  nb::class_<ops::Resampling>(calls, "Resampling")
      .def("__init__", [](ops::Resampling* self, int64_t size, double step, double shift, bool is_linear) {
        using enum ops::Resampling::Mode;
        new (self) ops::Resampling{size, step, shift, is_linear ? Linear : Floor};
      });
  nb::class_<BatchNormTensors>(calls, "BatchNormTensors")
      .def(nb::init<Tensor, Tensor>())
      .def(nb::init<Tensor, Tensor, Tensor, Tensor>());
}

}  // namespace

void bind_op_calls(nb::module_& module) {
  nb::module_ calls = module.def_submodule("ops");
  bind_op_settings(calls);
  using namespace ops;  // NOLINT(google-build-using-namespace): the rows do not say which namespace a function is in
#define SOYBEAN_OP(name, Result, ...) bind_op(calls, #name, static_cast<Result (*)(__VA_ARGS__)>(name))
#include "op_functions.inc"
#undef SOYBEAN_OP
}

}  // namespace soybean::python
