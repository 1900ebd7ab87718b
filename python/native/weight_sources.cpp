// Where the engine reads a frozen weight from.

#include <sys/mman.h>

#include "engine/core/parallel.h"
#include "engine/device/host.h"
#include "python/native/bindings.h"

namespace soybean::python {
namespace {

using Bytes = nb::ndarray<const uint8_t, nb::c_contig, nb::device::cpu>;
using Scales = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using Matrix = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

ConstElementPointer elements_in(const Bytes& bytes, ElementType type) {
  return {reinterpret_cast<const std::byte*>(bytes.data()), type};
}

/// The source keeps the arrays alive.
template <typename... Arrays>
Source holding(WeightSource source, Arrays... arrays) {
  return {std::move(source), std::make_shared<std::tuple<Arrays...>>(std::move(arrays)...)};
}

void widen_nf4(const Source& source, int64_t block, const Matrix& values) {
  const StoredForm form = StoredForm::nf4(block);
  const auto columns = static_cast<int64_t>(values.shape(1));
  const Shape shape = {static_cast<int64_t>(values.shape(0)), columns / block, form.block_words()};
  parallel_for(shape[0], columns, [&](Range rows) {
    std::vector<int32_t> words(shape[1] * shape[2]);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      source.read(shape, Box{{row, row + 1}, {0, shape[1]}, {0, shape[2]}}, words.data());
      for (int64_t i = 0; i < columns; ++i) values.data()[row * columns + i] = form.value(words.data(), i);
    }
  });
}

}  // namespace

void bind_weight_sources(nb::module_& module) {
  nb::class_<Source>(module, "Source")
      .def_static("plain",
                  [](const Bytes& bytes, ElementType type) {
                    Source source = holding(plain_weights(elements_in(bytes, type)), bytes);
                    source.plain = elements_in(bytes, type);
                    return source;
                  })
      .def_static("quantised",
                  [](const Bytes& bytes, ElementType type, bool is_transposed, int64_t block) {
                    return holding(quantised_weights(elements_in(bytes, type), is_transposed, StoredForm::nf4(block)),
                                   bytes);
                  })
      .def_static("repacked",
                  [](const Bytes& codes, const Scales& scales, int64_t run, int64_t block) {
                    return holding(repacked_weights(codes.data(), scales.data(), run, StoredForm::nf4(block)), codes,
                                   scales);
                  })
      .def("widen_nf4", widen_nf4, nb::call_guard<nb::gil_scoped_release>());
  module.def("unmap_pages", [](uintptr_t first, size_t bytes) {
    madvise(reinterpret_cast<void*>(first), bytes, MADV_DONTNEED);  // NOLINT(performance-no-int-to-ptr): from Python
  });
  module.def("available_memory", available_memory);
}

}  // namespace soybean::python
