#include "engine/core/error.h"
#include "engine/core/log.h"
#include "python/native/bindings.h"

namespace soybean::python {

std::shared_ptr<nb::callable> shared_callable(nb::callable function) {
  return {new nb::callable(std::move(function)), [](nb::callable* last) {
            const nb::gil_scoped_acquire gil;
            delete last;
          }};
}

ModelDefinition definition_of(nb::callable function) {
  return [shared = shared_callable(std::move(function))](Builder& builder) {
    const nb::gil_scoped_acquire gil;
    try {
      (*shared)(nb::cast(&builder, nb::rv_policy::reference));
    } catch (const nb::python_error& error) {
      // The planner tries sizes of micro-batch that a model may refuse.
      if (!error.matches(nb::module_::import_("soybean._native").attr("InputError"))) throw;
      throw InputError("{}", nb::str(error.value()).c_str());
    }
  };
}

}  // namespace soybean::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): nanobind's macro
NB_MODULE(_native, module) {
  using namespace soybean;
  namespace nb = nanobind;
  // A step that a script's globals hold outlives the interpreter's last collection.
  nb::set_leak_warnings(false);
  // The engine's few lines of information say how a GPU is used, which nothing else shows.
  set_log_sink([](LogLevel /*level*/, const std::string& line) { fmt::print(stderr, "soybean: {}\n", line); });
  module.attr("version") = SOYBEAN_VERSION;
  const nb::exception<InputError> input_error(module, "InputError", PyExc_ValueError);
  input_error.attr("__module__") = "soybean";
  nb::exception<NoRoomError>(module, "NoRoomError", input_error).attr("__module__") = "soybean._native";
  nb::exception<RunError>(module, "RunError", PyExc_RuntimeError).attr("__module__") = "soybean";
  python::bind_ranks(module);
  python::bind_builder_calls(module);
  python::bind_op_calls(module);
  python::bind_foreign_calls(module);
  python::bind_checkpoints(module);
  python::bind_weight_sources(module);
  python::bind_session(module);
}
