// Ops whose kernels are Python's.

#include "ops/foreign/foreign.h"
#include "python/native/bindings.h"

namespace soybean::python {
namespace {

/// A tensor of PyTorch's on the worker's own memory, or None.
nb::object tensor_on(const ForeignCall::Operand& operand, int gpu) {
  if (operand.values == nullptr) return nb::none();
  const std::vector<size_t> shape(operand.shape.begin(), operand.shape.end());
  const nb::ndarray<nb::pytorch, float> array(
      operand.values, shape.size(), shape.data(), {}, nullptr, nb::dtype<float>(),
      gpu < 0 ? nb::device::cpu::value : nb::device::cuda::value, std::max(gpu, 0));
  return nb::cast(array, nb::rv_policy::reference);
}

auto tensors_in(std::vector<ForeignCall::Operand> ForeignCall::*operands) {
  return [operands](const ForeignCall& call) {
    nb::list tensors;
    for (const ForeignCall::Operand& operand : call.*operands) tensors.append(tensor_on(operand, call.gpu));
    return tensors;
  };
}

}  // namespace

void bind_foreign_calls(nb::module_& module) {
  nb::class_<ForeignCall>(module, "ForeignCall")
      .def_ro("is_gradient", &ForeignCall::is_gradient)
      .def_prop_ro("inputs", tensors_in(&ForeignCall::inputs))
      .def_prop_ro("outputs", tensors_in(&ForeignCall::outputs))
      .def_prop_ro("input_gradients", tensors_in(&ForeignCall::input_gradients))
      .def_prop_ro("kept", [](const ForeignCall& call) { return tensor_on(call.kept, call.gpu); })
      .def_prop_ro("samples", [](const ForeignCall& call) { return std::pair(call.samples.begin, call.samples.end); })
      .def_prop_ro("seed", [](const ForeignCall& call) { return std::pair(call.state.seed, call.state.step); })
      .def_ro("gpu", &ForeignCall::gpu)
      .def_ro("stream", &ForeignCall::stream)
      .def_ro("threads", &ForeignCall::threads);
  module.def("foreign",
             [](const Tensors& inputs, std::string name, std::vector<bool> has_samples, std::vector<Shape> outputs,
                std::tuple<int64_t, int64_t, double, double> costs, nb::callable function) {
               const auto run = [shared = shared_callable(std::move(function))](const ForeignCall& call) {
                 const nb::gil_scoped_acquire gil;
                 (*shared)(nb::cast(&call, nb::rv_policy::reference));
               };
               const auto [kept, scratch, flops, gradient_flops] = costs;
               return apply_foreign(inputs, {std::move(name), std::move(has_samples), std::move(outputs), kept, scratch,
                                             flops, gradient_flops, run});
             });
}

}  // namespace soybean::python
