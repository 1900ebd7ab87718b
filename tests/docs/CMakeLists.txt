# Builds the op of docs/contributing/adding-an-op.md, with the model readers and the op tests as that page changes them.
set(page ${PROJECT_SOURCE_DIR}/docs/contributing/adding-an-op.md)
set(overlay ${CMAKE_CURRENT_BINARY_DIR}/overlay)
execute_process(COMMAND ${Python3_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/apply_page.py ${page} ${PROJECT_SOURCE_DIR} ${overlay}
  OUTPUT_VARIABLE changed COMMAND_ERROR_IS_FATAL ANY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page} apply_page.py)

get_target_property(sources soybean-models SOURCES)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/models/ REGEX "^[^/]")
foreach(file IN LISTS changed)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${file})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${file})
  endif()
  list(REMOVE_ITEM sources ${PROJECT_SOURCE_DIR}/${file})
  list(APPEND sources ${overlay}/${file})
  if(SOYBEAN_WITH_CUDA AND file MATCHES "_body.h$")
    file(CONFIGURE OUTPUT bodies.cu CONTENT
      "#define SOYBEAN_COMPILES_LAUNCHES\n#include \"engine/device/cuda/launch.cuh\"\n#include \"${file}\"\n")
    list(APPEND sources ${CMAKE_CURRENT_BINARY_DIR}/bodies.cu)
  endif()
endforeach()
set_source_files_properties(${PROJECT_SOURCE_DIR}/models/onnx/onnx_file.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

get_target_property(libraries soybean-models LINK_LIBRARIES)
soybean_test_program(new-op-tests LINK ${libraries} soybean-tiling TAGS ops readers)
target_sources(new-op-tests PRIVATE ${sources} new_op_test.cpp ../ops/op_test.cpp ../support/cpu_under_test.cpp)
target_include_directories(new-op-tests BEFORE PRIVATE ${overlay})
soybean_settings(new-op-tests)
target_compile_options(new-op-tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
# The linter has seen all of these but the page's, in their own targets.
set_target_properties(new-op-tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
if(SOYBEAN_WITH_CUDA)
  target_link_libraries(new-op-tests PRIVATE soybean::cuda)
endif()
