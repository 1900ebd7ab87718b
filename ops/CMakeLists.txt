# A file that needs a library ends in that library's name.
if(NOT SOYBEAN_WITH_ONEDNN)
  set(unused _onednn.cpp)
endif()
if(NOT SOYBEAN_WITH_CUDA)
  list(APPEND unused _cublas.cpp _cudnn.cpp)
endif()
soybean_library(soybean-ops EXCEPT ${unused} _frontend.cpp)
target_link_libraries(soybean-ops PUBLIC soybean-engine PRIVATE Eigen3::Eigen hwy::hwy)
target_compile_options(soybean-ops PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=fast>)
# Highway reads each of these once for every instruction set.
file(GLOB simd CONFIGURE_DEPENDS */*_simd.cpp)
set_source_files_properties(${simd} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_DEFINITIONS "${SOYBEAN_HIGHWAY_SETS}")
if(SOYBEAN_SANITIZE MATCHES address)
  # Each vector is a local whose address is taken, and checking all of those takes minutes to compile. Every access to
  # a tensor is still checked against its bounds.
  set_source_files_properties(${simd} PROPERTIES
    COMPILE_OPTIONS "-fno-sanitize=null,alignment,object-size,pointer-overflow;-fno-sanitize-address-use-after-scope")
endif()

if(SOYBEAN_WITH_ONEDNN)
  target_compile_definitions(soybean-ops PUBLIC SOYBEAN_WITH_ONEDNN)
  target_link_libraries(soybean-ops PRIVATE DNNL::dnnl)
endif()

# Writes a file that includes all those that match a pattern.
function(soybean_include_all output pattern)
  file(GLOB files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${pattern})
  list(TRANSFORM files REPLACE ".+" "#include \"\\0\"\n")
  string(JOIN "" includes ${files})
  file(CONFIGURE OUTPUT ${output} CONTENT "${includes}")
endfunction()

if(SOYBEAN_WITH_CUDA)
  soybean_include_all(bodies.h */*_body.h)
  target_include_directories(soybean-ops PRIVATE ${PROJECT_BINARY_DIR})
  target_sources(soybean-ops PRIVATE kernels/cuda_bodies.cu)
  target_link_libraries(soybean-ops PRIVATE soybean::cuda)
endif()
if(SOYBEAN_WITH_CUDNN_FRONTEND)
  target_compile_definitions(soybean-ops PUBLIC SOYBEAN_WITH_CUDNN_FRONTEND)
  target_include_directories(soybean-ops SYSTEM PRIVATE ${SOYBEAN_CUDNN_FRONTEND_INCLUDE})
  # The headers are large and only describe work, so they are compiled once, and barely optimised. Their symbols are
  # hidden, since PyTorch has its own copy of them.
  soybean_include_all(frontend.cpp */*_frontend.cpp)
  target_sources(soybean-ops PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/frontend.cpp)
  set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/frontend.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
    COMPILE_DEFINITIONS "NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING;CUDNN_FRONTEND_SKIP_JSON_LIB"
    COMPILE_OPTIONS "-Og;-fvisibility=hidden;-fno-sanitize=all")
endif()
