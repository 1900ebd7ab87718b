# Builds the op of docs/contributing/adding-an-op.md. Only the files that the page adds or changes are compiled, and
# the linker takes them in place of the libraries' own.
set(page ${PROJECT_SOURCE_DIR}/docs/contributing/adding-an-op.md)
set(overlay ${CMAKE_CURRENT_BINARY_DIR}/overlay)
execute_process(COMMAND ${Python3_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/apply_page.py ${page} ${PROJECT_SOURCE_DIR} ${overlay}
  OUTPUT_VARIABLE changed COMMAND_ERROR_IS_FATAL ANY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page} apply_page.py)
if(NOT changed)
  return()
endif()
soybean_list_op_functions(${overlay}/op_functions.inc ${overlay} ${PROJECT_SOURCE_DIR})

foreach(file IN LISTS changed)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${file})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${file})
  endif()
  if(file MATCHES "^models/")
    # The linker can leave out only a whole object.
    set_source_files_properties(${PROJECT_SOURCE_DIR}/${file} TARGET_DIRECTORY soybean-models
      PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  endif()
  if(file MATCHES "\\.cpp$")
    list(APPEND sources ${overlay}/${file})
  elseif(SOYBEAN_WITH_CUDA AND file MATCHES "_body.h$")
    file(CONFIGURE OUTPUT bodies.cu CONTENT
      "#define SOYBEAN_COMPILES_LAUNCHES\n#include \"engine/device/cuda/launch.cuh\"\n#include \"${file}\"\n")
    list(APPEND sources ${CMAKE_CURRENT_BINARY_DIR}/bodies.cu)
  endif()
endforeach()

soybean_test_program(new-op-tests LINK soybean-models soybean-tiling TAGS new-op)
target_sources(new-op-tests PRIVATE ${sources} new_op_test.cpp ../ops/op_test.cpp ../support/cpu_under_test.cpp)
target_include_directories(new-op-tests BEFORE PRIVATE ${overlay})
soybean_settings(new-op-tests)
target_compile_options(new-op-tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
# The linter has seen all of these but the page's, in their own targets.
set_target_properties(new-op-tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
if(SOYBEAN_WITH_CUDA)
  target_link_libraries(new-op-tests PRIVATE soybean::cuda)
endif()
