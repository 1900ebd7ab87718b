find_package(Catch2 CONFIG QUIET)
if(NOT Catch2_FOUND)
  message(STATUS "SoyBean: no tests, since Catch2 was not found")
  return()
endif()

function(soybean_test_objects target)
  add_library(${target} OBJECT ${ARGN})
  soybean_settings(${target})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE Catch2::Catch2 fmt::fmt nlohmann_json::nlohmann_json)
  # Optimising Catch2's macros takes longer than it saves.
  if(SOYBEAN_SANITIZE)
    target_compile_options(${target} PRIVATE -Og)
  else()
    target_compile_options(${target} PRIVATE -O1)
  endif()
endfunction()

# A program of test objects, with one CTest test for each of its tags.
function(soybean_test_program target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "LINK;TAGS")
  add_executable(${target})
  target_link_libraries(${target} PRIVATE test-main test-support Catch2::Catch2 ${arg_LINK})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  foreach(tag IN LISTS arg_TAGS)
    add_test(NAME ${target}:${tag} COMMAND ${target} "[${tag}]" WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    # Catch2 2 passes when a tag matches nothing.
    set_tests_properties(${target}:${tag} PROPERTIES FAIL_REGULAR_EXPRESSION "No tests ran")
  endforeach()
endfunction()

soybean_test_objects(test-main support/main.cpp)
target_compile_options(test-main PRIVATE -O0 -fno-sanitize=all)
soybean_test_objects(test-support support/samples.cpp ops/conv_check.cpp ops/reference.cpp)

# These run on each back end.
soybean_test_objects(backend-tests
  ops/fused_op_test.cpp
  ops/attention_test.cpp
  ops/experts_test.cpp
  ops/general_op_test.cpp
  ops/op_cases.cpp
  ops/op_test.cpp
  ops/picking_test.cpp
  ops/scan_test.cpp
  training/fed_update_test.cpp
  training/general_model_test.cpp
  training/language_step.cpp
  training/mixed_plan_test.cpp
  training/packing_test.cpp
  training/precision_test.cpp
  training/pytorch_test.cpp
  training/recipe_test.cpp
  training/same_run_test.cpp
  training/small_run.cpp
  training/stored_weights_test.cpp
  training/transformer_test.cpp)

soybean_test_objects(host-tests
  api/session_test.cpp
  api/trainer_test.cpp
  engine/augmentation_test.cpp
  engine/checkpoint_test.cpp
  engine/core_test.cpp
  engine/executor_test.cpp
  engine/graph_test.cpp
  engine/parallel_test.cpp
  engine/preprocessing_test.cpp
  engine/ranks_test.cpp
  engine/relayed_job_test.cpp
  engine/verify_test.cpp
  fuzz/readers.cpp
  fuzz/readers_test.cpp
  ops/activation_test.cpp
  ops/fast_conv_test.cpp
  ops/gemm_test.cpp
  support/cpu_under_test.cpp
  tiling/advice_test.cpp
  tiling/machines_test.cpp
  tiling/planner_test.cpp
  tiling/search_test.cpp
  tiling/simulate_test.cpp
  tiling/traffic_test.cpp)
soybean_test_program(cpu-tests LINK host-tests backend-tests soybean-apps soybean-api
  TAGS same-run bf16 ops fast-conv pytorch transformers engine api data readers tiling search planner)
if(NOT SOYBEAN_SANITIZE) # Its 51 million parameters would take minutes.
  add_test(NAME cpu-tests:huge COMMAND cpu-tests [huge])
  # Each is a limit, so a processor that lacks one takes the next.
  foreach(set avx2 sse4 scalar)
    add_test(NAME cpu-tests:ops-${set} COMMAND cpu-tests [ops],[fast-conv] WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(cpu-tests:ops-${set} PROPERTIES ENVIRONMENT "SOYBEAN_ISA=${set};SOYBEAN_TEST_SHARE=3")
  endforeach()
endif()

# apps/test_session.py runs it.
add_executable(two_losses ${PROJECT_SOURCE_DIR}/examples/two_losses/main.cpp)
target_link_libraries(two_losses PRIVATE soybean::soybean)
set_target_properties(two_losses PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

if(SOYBEAN_WITH_CUDA)
  add_subdirectory(cuda)
endif()

if(SOYBEAN_PYTHON_TESTS AND NOT SOYBEAN_SANITIZE)
  add_test(NAME python-package COMMAND ${PROJECT_SOURCE_DIR}/scripts/test-python --build ${PROJECT_BINARY_DIR})
  # It is the longest, so it starts first. Beside the other tests, PyTorch's threads would mostly spin for each other.
  set_tests_properties(python-package PROPERTIES COST 1000 TIMEOUT 3000 ENVIRONMENT OMP_NUM_THREADS=1)
endif()

find_package(Python3 COMPONENTS Interpreter)
if(Python3_FOUND)
  set(page ${PROJECT_SOURCE_DIR}/docs/library.md)
  execute_process(COMMAND ${Python3_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/docs/documented_names.py ${page}
    OUTPUT_VARIABLE names COMMAND_ERROR_IS_FATAL ANY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page} docs/documented_names.py)
  file(CONFIGURE OUTPUT documented_names.inc CONTENT "${names}")
  add_executable(documented-program api/documented_program.cpp)
  target_include_directories(documented-program PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(documented-program PRIVATE soybean::soybean)
  set_target_properties(documented-program PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_test(NAME documented-program COMMAND documented-program)

  file(GLOB scripts CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} apps/test_*.py scripts/test_*.py)
  foreach(script IN LISTS scripts)
    add_test(NAME ${script} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/${script})
    set_tests_properties(${script} PROPERTIES ENVIRONMENT SOYBEAN_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  endforeach()
  if(NOT SOYBEAN_SANITIZE) # It would only repeat the tests of the ops.
    add_subdirectory(docs)
  endif()
endif()

# A sanitizer's preset runs the tests that have its label.
function(soybean_label label)
  foreach(test IN LISTS ARGN)
    foreach(name cpu-tests:${test} apps/test_${test}.py ${test})
      if(TEST ${name})
        set_property(TEST ${name} APPEND PROPERTY LABELS ${label})
      endif()
    endforeach()
  endforeach()
endfunction()

set(with_threads same-run bf16 ops engine api data documented-program
  bad_images damage_mid_run image_folders long_runs machines session training)
soybean_label(tsan ${with_threads} interruptions)
soybean_label(asan ${with_threads} fast-conv transformers readers tiling
  arrays bad_files cifar eval_predict files_as_found general_onnx hugging_face image_pixels label_tables layouts losses
  model_text onnx onnx_refusals plans resume run_folder stored_runs token_data)
