#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "engine/runtime/weight_source.h"
#include "models/builder.h"

namespace soybean::python {

namespace nb = nanobind;

// python/soybean/_native.pyi describes what these add to the module.

void bind_builder_calls(nb::module_& module);
void bind_checkpoints(nb::module_& module);
void bind_foreign_calls(nb::module_& module);
void bind_op_calls(nb::module_& module);
void bind_ranks(nb::module_& module);
/// A WeightSource, with the arrays of Python's that it reads.
struct Source {
  WeightSource read;
  std::shared_ptr<void> arrays;
  /// All the elements, if it reads them as they lie.
  std::optional<ConstElementPointer> plain = {};
};

void bind_weight_sources(nb::module_& module);
void bind_session(nb::module_& module);

/// It may be copied and destroyed without the GIL.
std::shared_ptr<nb::callable> shared_callable(nb::callable function);

/// A Python function of a Builder. It may be called, copied and destroyed without the GIL.
ModelDefinition definition_of(nb::callable function);

}  // namespace soybean::python
