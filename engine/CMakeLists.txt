soybean_library(soybean-engine
  comm/across_ranks.cpp
  comm/job.cpp
  comm/local_network.cpp
  core/box.cpp
  core/error.cpp
  core/fields.cpp
  core/file.cpp
  core/host_tensor.cpp
  core/parallel.cpp
  core/random.cpp
  core/setting.cpp
  core/shape.cpp
  core/text.cpp
  cuda/share_gpus.cpp
  data/batch.cpp
  data/cifar_data.cpp
  data/dataset.cpp
  data/idx_data.cpp
  data/idx_file.cpp
  data/image_folder.cpp
  data/image_list.cpp
  data/loader.cpp
  data/open_data.cpp
  data/pixel_data.cpp
  data/preprocessing.cpp
  data/safetensors.cpp
  data/tensor_data.cpp
  device/box_op.cpp
  device/cpu_device.cpp
  device/cpu_stream.cpp
  device/host.cpp
  graph/autograd.cpp
  graph/graph.cpp
  graph/index_space.cpp
  graph/signature.cpp
  image/bmp.cpp
  image/exif.cpp
  image/image_file.cpp
  runtime/bound_instruction.cpp
  runtime/cpu_backend.cpp
  runtime/crew.cpp
  runtime/executor.cpp
  runtime/fuse.cpp
  runtime/memory_plan.cpp
  runtime/program.cpp
  runtime/step_reports.cpp
  runtime/worker.cpp
  train/checkpoint.cpp
  train/schedule.cpp
  train/trainer.cpp)
target_link_libraries(soybean-engine
  PUBLIC fmt::fmt Threads::Threads
  PRIVATE Eigen3::Eigen nlohmann_json::nlohmann_json yaml-cpp::yaml-cpp ZLIB::ZLIB)
# Threads come from parallel_for, within each worker's share of the cores.
target_compile_definitions(soybean-engine PUBLIC EIGEN_DONT_PARALLELIZE)
if(SOYBEAN_WITH_OPENMP)
  target_link_libraries(soybean-engine PRIVATE OpenMP::OpenMP_CXX)
endif()

set_source_files_properties(data/preprocessing.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
foreach(codec Jpeg Png Webp)
  string(TOUPPER ${codec} upper)
  string(TOLOWER ${codec} lower)
  if(SOYBEAN_WITH_${upper})
    target_sources(soybean-engine PRIVATE image/${lower}.cpp)
    # These libraries' macros would leak into their neighbours.
    set_source_files_properties(image/${lower}.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    target_link_libraries(soybean-engine PRIVATE ${SOYBEAN_${upper}_TARGET})
    target_compile_definitions(soybean-engine PRIVATE SOYBEAN_WITH_${upper})
  endif()
endforeach()

if(SOYBEAN_WITH_MPI)
  target_sources(soybean-engine PRIVATE comm/mpi_job.cpp)
  target_link_libraries(soybean-engine PRIVATE MPI::MPI_CXX)
else()
  target_sources(soybean-engine PRIVATE comm/without_mpi.cpp)
endif()

if(SOYBEAN_WITH_CUDA)
  target_sources(soybean-engine PRIVATE
    cuda/bodies.cu
    cuda/cuda_backend.cpp
    cuda/cuda_calls.cpp
    cuda/cuda_device.cpp
    cuda/cuda_stream.cpp
    cuda/nccl_network.cpp)
  target_compile_definitions(soybean-engine PUBLIC SOYBEAN_WITH_CUDA)
  target_link_libraries(soybean-engine PRIVATE soybean::cuda)
else()
  target_sources(soybean-engine PRIVATE cuda/without_cuda.cpp)
endif()
