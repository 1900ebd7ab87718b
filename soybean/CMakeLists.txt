soybean_library(soybean-api)
target_link_libraries(soybean-api PUBLIC soybean-train)

# One shared library, so that its users need the development files of none of our dependencies but fmt.
add_library(soybean-library SHARED)
add_library(soybean::soybean ALIAS soybean-library)
target_link_libraries(soybean-library PUBLIC fmt::fmt PRIVATE soybean-api)
target_compile_features(soybean-library PUBLIC cxx_std_20)
set_target_properties(soybean-library PROPERTIES
  OUTPUT_NAME soybean EXPORT_NAME soybean VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINKER_LANGUAGE CXX
  LINK_LIBRARY_OVERRIDE "WHOLE_ARCHIVE,soybean-api,soybean-train,soybean-models,soybean-engine,soybean-ops")
# A target needs a source of its own.
file(CONFIGURE OUTPUT library.cpp CONTENT "#include \"soybean/soybean.h\"\n")
target_sources(soybean-library PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/library.cpp)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/ops/ops.h)
file(STRINGS ${PROJECT_SOURCE_DIR}/ops/ops.h op_headers REGEX "^#include")
list(TRANSFORM op_headers REPLACE "#include \"(.*)\"" "\\1")
set(headers
  engine/core/box.h engine/core/element_type.h engine/core/error.h engine/core/function_ref.h engine/core/host_tensor.h
  engine/core/parallel.h engine/core/portable.h engine/core/reduction.h engine/core/shape.h
  engine/graph/graph.h engine/graph/index_space.h engine/graph/kernel.h engine/graph/op.h engine/graph/signature.h
  engine/graph/tensor.h engine/graph/window.h
  ops/ops.h ${op_headers} ops/kernels/sliding.h ops/optimizer/optimizer.h
  data/safetensors.h models/builder.h models/recipe.h
  train/plan_summary.h train/results.h train/session.h train/settings.h
  soybean/session.h soybean/soybean.h soybean/trainer.h)
list(TRANSFORM headers PREPEND ${PROJECT_SOURCE_DIR}/)
target_sources(soybean-library PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR} FILES ${headers})
