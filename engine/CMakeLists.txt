if(SOYBEAN_WITH_MPI)
  set(unused without_mpi)
else()
  set(unused mpi_job)
endif()
if(SOYBEAN_WITH_CUDA)
  list(APPEND unused without_cuda)
else()
  list(APPEND unused ^device/cuda/ cuda_backend nccl_)
endif()
soybean_library(soybean-engine EXCEPT ${unused})
target_link_libraries(soybean-engine
  PUBLIC fmt::fmt Threads::Threads
  PRIVATE Eigen3::Eigen hwy::hwy nlohmann_json::nlohmann_json yaml-cpp::yaml-cpp ZLIB::ZLIB PkgConfig::UTF8PROC)
set_source_files_properties(core/instructions.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_DEFINITIONS "${SOYBEAN_HIGHWAY_SETS}")
# Threads come from parallel_for, within each worker's share of the cores.
target_compile_definitions(soybean-engine PUBLIC EIGEN_DONT_PARALLELIZE)

if(SOYBEAN_WITH_OPENMP)
  target_link_libraries(soybean-engine PRIVATE OpenMP::OpenMP_CXX)
endif()
if(SOYBEAN_WITH_MPI)
  target_include_directories(soybean-engine SYSTEM PRIVATE ${MPI_CXX_INCLUDE_DIRS})
  target_compile_definitions(soybean-engine PRIVATE ${MPI_CXX_COMPILE_DEFINITIONS} SOYBEAN_MPI_FILE="${SOYBEAN_MPI_FILE}")
  target_link_libraries(soybean-engine PRIVATE ${CMAKE_DL_LIBS})
endif()
if(SOYBEAN_WITH_CUDA)
  target_sources(soybean-engine PRIVATE device/cuda/bodies.cu device/cuda/sort.cu)
  # The tests' stand-in replaces it.
  set_source_files_properties(device/cuda/open_library.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_compile_definitions(soybean-engine PUBLIC SOYBEAN_WITH_CUDA)
  target_link_libraries(soybean-engine PRIVATE soybean::cuda)
else()
  file(CONFIGURE OUTPUT why_no_cuda.cpp CONTENT
    "namespace soybean {\nconst char* why_no_cuda() { return R\"text(@SOYBEAN_WHY_NO_CUDA@)text\"; }\n}\n" @ONLY)
  target_sources(soybean-engine PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/why_no_cuda.cpp)
  set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/why_no_cuda.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()
