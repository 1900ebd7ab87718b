// The builder and the ops, as Python's reader calls them.

#include "engine/graph/graph.h"
#include "models/network.h"
#include "ops/ops.h"
#include "python/native/bindings.h"

namespace soybean::python {
namespace {

ElementType element_type(bool is_integer) { return is_integer ? ElementType::Int32 : ElementType::Float32; }

void bind_builder(nb::module_& module) {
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
      .def("parameter", [](Builder& builder, const std::string& name, const Shape& shape, int settings) {
        return builder.declare({.name = name,
                                .shape = shape,
                                .learned = settings >= 0,
                                .settings = settings,
                                .may_reshape = true,
                                .always_updated = settings >= 0});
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

void bind_element_ops(nb::module_& calls) {
  calls.def("relu", relu).def("sigmoid", sigmoid).def("leaky_relu", leaky_relu).def("clip", clip).def("scale", scale);
  calls.def("tanh", static_cast<Tensor (*)(Tensor)>(tanh));
  calls.def("gelu", ops::gelu).def("gelu_tanh", ops::gelu_tanh).def("silu", ops::silu);
  calls.def("hard_swish", ops::hard_swish).def("abs", ops::abs);
  calls.def("exp", ops::exp).def("log", ops::log).def("sqrt", ops::sqrt).def("erf", ops::erf);
  calls.def("expm1", ops::expm1).def("log1p", ops::log1p).def("softplus", ops::softplus);
  calls.def("widened", [](Tensor x) { return cast(x, ElementType::Float32); }).def("before_casts", before_casts);
  calls.def("plus", ops::plus).def("minus", ops::minus).def("times", ops::times).def("divide", ops::divide);
  calls.def("power", ops::power).def("minimum", ops::minimum).def("maximum", ops::maximum).def("where", ops::where);
  calls.def("equal", ops::equal).def("less", ops::less).def("less_equal", ops::less_equal);
  calls.def("number_like", ops::number_like).def("dropout", dropout).def("detach", ops::detach);
}

void bind_movement_ops(nb::module_& calls) {
  calls.def("reshape", ops::reshape).def("permute", ops::permute).def("expand", ops::expand);
  calls.def("own_copy", ops::own_copy).def("slice", ops::slice).def("unbind", ops::unbind);
  calls.def("concat", concat).def("pad", ops::pad_dims).def("gather", ops::gather);
  calls.def("embedding", ops::embedding, nb::arg(), nb::arg(), nb::arg().none());
}

void bind_row_ops(nb::module_& calls) {
  using Optional = std::optional<Tensor>;
  const auto maybe = nb::arg().none();
  calls.def("linear", linear).def("project", ops::project).def("matmul", ops::matmul);
  calls.def("softmax", ops::softmax).def("log_softmax", ops::log_softmax).def("label_losses", ops::label_losses);
  calls.def("sum", ops::sum).def("largest", ops::largest).def("argmax", ops::argmax);
  calls.def("mean", static_cast<Tensor (*)(Tensor, const std::vector<int>&)>(ops::mean));
  calls.def("mean_of_all", static_cast<Tensor (*)(Tensor)>(mean));
  calls.def(
      "layer_norm",
      [](Tensor x, Optional weight, Optional bias, double eps) {
        return ops::layer_norm(x, weight.value_or(Tensor()), bias.value_or(Tensor()), eps);
      },
      nb::arg(), maybe, maybe, nb::arg());
  calls.def(
      "rms_norm",
      [](Tensor x, Optional weight, double eps) { return ops::rms_norm(x, weight.value_or(Tensor()), eps); }, nb::arg(),
      maybe, nb::arg());
  calls.def(
      "group_norm",
      [](Tensor x, int64_t groups, Optional weight, Optional bias, double eps) {
        return ops::group_norm(x, groups, weight.value_or(Tensor()), bias.value_or(Tensor()), eps);
      },
      nb::arg(), nb::arg(), maybe, maybe, nb::arg());
  nb::class_<ops::AttentionSettings>(calls, "AttentionSettings")
      .def(nb::init<int64_t, int64_t, bool, double, double, std::string>());
  calls.def(
      "attention",
      [](Tensor q, Tensor k, Tensor v, const ops::AttentionSettings& settings, Optional mask) {
        return ops::attention(q, k, v, settings, mask.value_or(Tensor()));
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), maybe);
}

void bind_image_ops(nb::module_& calls) {
  nb::class_<Window>(calls, "Window").def(nb::init<int64_t, int64_t, int64_t, int64_t, bool, int64_t>());
  calls.def("conv", conv).def("conv_transpose", ops::conv_transpose).def("add_bias", add_bias);
  calls.def("max_pool", max_pool).def("avg_pool", avg_pool).def("adaptive_avg_pool", adaptive_avg_pool);
  calls.def("resample", [](Tensor x, int dim, int64_t size, double step, double shift, bool is_linear) {
    using enum ops::Resampling::Mode;
    return ops::resample(x, dim, {size, step, shift, is_linear ? Linear : Floor});
  });
  // The tensors are a weight and a bias, and then any running mean and variance.
  const auto tensors_of = [](Tensors all) {
    all.resize(4);
    return BatchNormTensors{all[0], all[1], all[2], all[3]};
  };
  calls.def("batch_norm", [=](Tensor x, const Tensors& tensors, double eps, double momentum) {
    return batch_norm(x, tensors_of(tensors), eps, momentum);
  });
  calls.def("frozen_batch_norm", [=](Tensor x, const Tensors& tensors, double eps) {
    return frozen_batch_norm(x, tensors_of(tensors), eps);
  });
}

}  // namespace

void bind_graph_calls(nb::module_& module) {
  bind_builder(module);
  nb::module_ calls = module.def_submodule("ops");
  bind_element_ops(calls);
  bind_movement_ops(calls);
  bind_row_ops(calls);
  bind_image_ops(calls);
}

}  // namespace soybean::python
