soybean_library(soybean-models
  layer_keys.cpp
  layers.cpp
  model_file.cpp
  network.cpp
  onnx/arithmetic_operators.cpp
  onnx/attributes.cpp
  onnx/export.cpp
  onnx/fold.cpp
  onnx/import.cpp
  onnx/inspect.cpp
  onnx/layer_operators.cpp
  onnx/reduce_operators.cpp
  onnx/shape_operators.cpp
  onnx/shapes.cpp
  onnx/spelled_lrn.cpp
  onnx/spelled_pool.cpp
  onnx/translation.cpp
  onnx/warnings.cpp
  weights.cpp)
soybean_embed(soybean-models built_in_models ${PROJECT_SOURCE_DIR}/configs/models)
target_link_libraries(soybean-models PUBLIC soybean-engine soybean-ops)

if(SOYBEAN_WITH_ONNX)
  target_sources(soybean-models PRIVATE onnx/onnx_file.cpp)
  set_source_files_properties(onnx/onnx_file.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(soybean-models PRIVATE ${SOYBEAN_ONNX_TARGET} protobuf::libprotobuf Eigen3::Eigen)
else()
  target_sources(soybean-models PRIVATE onnx/without_onnx.cpp)
endif()
