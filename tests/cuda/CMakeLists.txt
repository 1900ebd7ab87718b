# The stand-in is linked as objects, so its functions take the place of those in NVIDIA's libraries and in the .cu
# files. All else in the program is the production back end.
file(GLOB standin_sources CONFIGURE_DEPENDS ../standin/*.cpp)
list(FILTER standin_sources EXCLUDE REGEX "_test\\.cpp$")
soybean_test_objects(standin ${standin_sources} standin_launch.cpp)
soybean_test_objects(standin-only-tests
  ../standin/nccl_strictness_test.cpp ../standin/strictness_test.cpp attention_test.cpp backend_test.cpp
  conv_pieces_test.cpp fast_path_test.cpp foreign_test.cpp ranks_test.cpp self_test_test.cpp state_test.cpp
  strict_backend.cpp topology_test.cpp widening_test.cpp)
soybean_test_objects(real-library-tests descriptor_test.cpp gpu_under_test.cpp nccl_start_test.cpp)
foreach(target standin standin-only-tests real-library-tests)
  target_compile_definitions(${target} PRIVATE SOYBEAN_WITH_CUDA)
  target_link_libraries(${target} PRIVATE soybean::cuda)
endforeach()
if(SOYBEAN_WITH_CUDNN_FRONTEND)
  target_sources(real-library-tests PRIVATE engines_test.cpp)
endif()
target_compile_options(standin PRIVATE -O2)
target_include_directories(standin PRIVATE ${PROJECT_BINARY_DIR})
set_source_files_properties(standin_launch.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

soybean_test_program(standin-tests LINK standin standin-only-tests backend-tests soybean-apps TAGS same-run bf16 ops pytorch transformers cuda standin)
set_target_properties(standin-tests PROPERTIES ENABLE_EXPORTS ON)
add_test(NAME standin-tests:shared-gpus COMMAND standin-tests "every strategy on*,random plans that mix*,devices that a plan*,large tied*"
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(standin-tests:shared-gpus PROPERTIES ENVIRONMENT SOYBEAN_TEST_SHARED_GPUS=1
  FAIL_REGULAR_EXPRESSION "No test cases matched")
# The CPU's tests try every seed of these. The stand-in is slower, and lowers the same plans.
set_property(TEST standin-tests:same-run standin-tests:ops standin-tests:transformers standin-tests:pytorch
  standin-tests:shared-gpus APPEND PROPERTY ENVIRONMENT SOYBEAN_TEST_SHARE=4)
set_tests_properties(standin-tests:same-run standin-tests:bf16 standin-tests:ops standin-tests:cuda standin-tests:standin
  PROPERTIES LABELS asan)

# Its other tags need a GPU; scripts/gpu-check runs those.
soybean_test_program(gpu-tests LINK real-library-tests backend-tests soybean-apps TAGS cudnn)
find_file(SOYBEAN_DRIVER_STUB libcuda.so HINTS ${CUDAToolkit_LIBRARY_DIR}/stubs NO_DEFAULT_PATH)
if(SOYBEAN_WITH_CUDNN_FRONTEND AND SOYBEAN_DRIVER_STUB)
  # cuDNN opens the driver by this name, and with the toolkit's stub gets as far as loading what it has compiled.
  set(stub ${CMAKE_CURRENT_BINARY_DIR}/stub-driver)
  file(MAKE_DIRECTORY ${stub})
  file(CREATE_LINK ${SOYBEAN_DRIVER_STUB} ${stub}/libcuda.so.1 SYMBOLIC)
  add_test(NAME gpu-tests:engines COMMAND gpu-tests [engines])
  set_tests_properties(gpu-tests:engines PROPERTIES ENVIRONMENT SOYBEAN_TEST_SHARE=50
    ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${stub} FAIL_REGULAR_EXPRESSION "No tests ran")
endif()
if(SOYBEAN_WITH_MPI)
  add_test(NAME gpu-tests:mpirun COMMAND ${MPIEXEC_EXECUTABLE} -n 3 $<TARGET_FILE:gpu-tests> [mpirun])
  set(open_mpi OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
      PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo)
  set_tests_properties(gpu-tests:mpirun PROPERTIES ENVIRONMENT "${open_mpi}" FAIL_REGULAR_EXPRESSION "No tests ran")
endif()
