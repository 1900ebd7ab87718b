// The builder, as Python's reader calls it.

#include "engine/graph/graph.h"
#include "models/network.h"
#include "python/native/bindings.h"

namespace soybean::python {
namespace {

ElementType element_type(bool is_integer) { return is_integer ? ElementType::Int32 : ElementType::Float32; }

}  // namespace

void bind_builder_calls(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def_prop_ro("shape", &Tensor::shape)
      .def_prop_ro("id", &Tensor::id)
      .def_prop_ro("is_computed", [](Tensor x) { return x.graph().tensor(x.id()).kind == TensorKind::Value; });

  using Floats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
  nb::class_<Builder>(module, "Builder")
      .def("variant", &Builder::variant)
      .def("samples", &Builder::samples)
      .def("layer", &Builder::layer)
      .def("constant", &Builder::constant)
      .def("keep_batch_whole", &Builder::keep_batch_whole)
      .def("find_patterns", &Builder::find_patterns)
      .def("loss", nb::overload_cast<Tensor>(&Builder::loss))
      .def("result", nb::overload_cast<const std::string&, Tensor, bool>(&Builder::result))
      .def("split_step",
           [](Builder& builder, std::set<std::string> updated, int moments, bool only_updates) {
             builder.split_step({std::move(updated), moments, only_updates});
           })
      .def("adopt", &Builder::adopt)
      .def("input",
           [](Builder& builder, const std::string& name, const Shape& sample, bool is_integer) {
             const bool is_image = sample.size() == 3 && !is_integer;
             return builder.input(
                 name, sample,
                 {element_type(is_integer), is_image ? StorageOrder::ChannelsLast : StorageOrder::RowMajor});
           })
      .def("whole_input", [](Builder& builder, const std::string& name, const Shape& shape,
                             bool is_integer) { return builder.whole_input(name, shape, element_type(is_integer)); })
      .def("fixed_input",
           [](Builder& builder, const std::string& name, const Floats& given) {
             auto value = std::make_shared<HostTensor>(Shape(given.shape_ptr(), given.shape_ptr() + given.ndim()));
             std::copy_n(given.data(), given.size(), value->values.begin());
             return builder.whole_input(name, value->shape, ElementType::Float32, value);
           })
      .def("parameter",
           [](Builder& builder, const std::string& name, const Shape& shape, int settings, ElementType stored) {
             return builder.declare({.name = name,
                                     .shape = shape,
                                     .learned = settings >= 0,
                                     .settings = settings,
                                     .may_reshape = stored != ElementType::Int32,
                                     .always_updated = settings >= 0,
                                     .stored = stored});
           });

  nb::class_<Builder::State>(module, "Draft")
      .def("__init__", [](Builder::State* self, const nb::callable& function, int64_t samples, bool in_bf16) {
        const ElementType precision = in_bf16 ? ElementType::BFloat16 : ElementType::Float32;
        Builder::State state{{Mode::Evaluation, samples}, {}, {std::make_unique<Graph>(precision)}};
        Builder builder(state);
        function(nb::cast(&builder, nb::rv_policy::reference));
        new (self) Builder::State(std::move(state));
      });
}

}  // namespace soybean::python
