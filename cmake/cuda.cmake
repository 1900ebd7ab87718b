# Sets SOYBEAN_WITH_CUDA and, if it is on, enables the language and defines soybean::cuda. If it is off,
# SOYBEAN_WHY_NO_CUDA has the reason and the remedy, which the engine gives to whoever asks for a GPU.
set(SOYBEAN_WITH_CUDA OFF)
set(SOYBEAN_WITH_CUDNN_FRONTEND OFF)

macro(soybean_do_without_cuda reason remedy)
  if(SKBUILD AND NOT SOYBEAN_PREBUILT)
    # pip would otherwise keep what is installed, or take the same wheel from its cache.
    set(again "install SoyBean again with `pip install --force-reinstall --no-deps --no-cache-dir`")
  else()
    set(again "build SoyBean again")
  endif()
  set(SOYBEAN_WHY_NO_CUDA "${reason}. ${remedy}, and ${again}")
  message(STATUS "SoyBean: no GPU back end, since ${reason}. ${remedy}.")
  return()
endmacro()

if(NOT SOYBEAN_CUDA)
  soybean_do_without_cuda("SOYBEAN_CUDA was off" "Turn it on")
endif()

include(CheckLanguage)
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(SOYBEAN_NVCC nvcc HINTS ENV CUDAToolkit_ROOT ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(SOYBEAN_NVCC)
    set(ENV{CUDACXX} ${SOYBEAN_NVCC})
    # A failed look is cached, and the toolkit may have been installed since.
    unset(CMAKE_CUDA_COMPILER CACHE)
  endif()
endif()
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER AND DEFINED ENV{CUDACXX})
  soybean_do_without_cuda("$ENV{CUDACXX} could not compile a test program"
                          "Set CUDAHOSTCXX to a C++ compiler that it supports, or CUDACXX to another nvcc")
elseif(NOT CMAKE_CUDA_COMPILER)
  soybean_do_without_cuda("nvcc was not found" "Install the CUDA toolkit 12 or later, or set CUDA_HOME to its folder")
endif()
cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH nvcc_folder)
find_program(CUDAToolkit_NVCC_EXECUTABLE nvcc HINTS ${nvcc_folder})
find_package(CUDAToolkit 12 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT TARGET CUDA::cublas)
  soybean_do_without_cuda("${CMAKE_CUDA_COMPILER} was not of CUDA 12 or later, or had no cuBLAS beside it"
                          "Install such a toolkit, or set CUDA_HOME to its folder")
endif()

# The folders that pip installs into. An isolated build hides the user's, where PyTorch's libraries lie. pip does so with
# variables, which -E ignores. uv builds in an environment of its own, and puts that before the user's on PATH.
find_package(Python3 QUIET COMPONENTS Interpreter)
set(pythons ${Python3_EXECUTABLE})
if(SKBUILD)
  cmake_path(CONVERT "$ENV{PATH}" TO_CMAKE_PATH_LIST folders)
  list(TRANSFORM folders APPEND /python3)
  list(APPEND pythons ${folders})
endif()
set(site_packages "")
foreach(python IN LISTS pythons)
  foreach(flag "" -E)
    execute_process(COMMAND ${python} ${flag} -c "import sys; print(*sys.path, sep=';', end='')"
      OUTPUT_VARIABLE folders ERROR_QUIET)
    list(APPEND site_packages ${folders})
  endforeach()
endforeach()

# NVIDIA's pip packages put each library in site-packages/nvidia/<name>, under its versioned name only.
foreach(library cudnn.so.9 nccl.so.2)
  string(REGEX MATCH "^[a-z]+" name ${library})
  list(TRANSFORM site_packages APPEND /nvidia/${name} OUTPUT_VARIABLE wheels)
  set(places ${wheels} $ENV{CONDA_PREFIX} ${CUDAToolkit_LIBRARY_ROOT} ${CUDAToolkit_BIN_DIR}/..)
  find_path(SOYBEAN_${name}_INCLUDE ${name}.h HINTS ${places} PATH_SUFFIXES include)
  # Asking for the versioned name also passes over cuDNN 8.
  find_library(SOYBEAN_${name}_LIBRARY lib${library} HINTS ${SOYBEAN_${name}_INCLUDE}/.. ${places} PATH_SUFFIXES lib lib64)
  if(NOT SOYBEAN_${name}_INCLUDE OR NOT SOYBEAN_${name}_LIBRARY)
    soybean_do_without_cuda("lib${library} or ${name}.h was not found"
                            "Install PyTorch for CUDA, or run `pip install nvidia-${name}-cu${CUDAToolkit_VERSION_MAJOR}`")
  endif()
endforeach()

file(STRINGS ${SOYBEAN_nccl_INCLUDE}/nccl.h nccl_version REGEX "^#define NCCL_VERSION_CODE [0-9]+")
string(REGEX MATCH "[0-9]+" nccl_version "${nccl_version}")
if(nccl_version LESS 22200)
  soybean_do_without_cuda("${SOYBEAN_nccl_LIBRARY} was older than NCCL 2.22" "Install a newer NCCL")
endif()

# Machine code for Turing to Blackwell, and PTX that other GPUs compile when they load it. The PTX is Hopper's, since a
# GPU cannot use that of a later architecture than its own, and some lie between Blackwell's two.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(architectures 75-real 80-real 86-real 89-real 90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 100-real 120-real)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "GPU architectures")
endif()
enable_language(CUDA)
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION) # before CMake 3.25.2
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
# The kernels would otherwise be two thirds of each program.
string(APPEND CMAKE_CUDA_FLAGS " -Xfatbin=-compress-all")
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  string(APPEND CMAKE_CUDA_FLAGS " --compress-mode=size")
endif()

# Only CUDA's static runtime is linked. The driver and the libraries are opened when a GPU is asked for, and the run path
# has the folders where they were found here.
add_library(soybean::cuda INTERFACE IMPORTED)
target_include_directories(soybean::cuda INTERFACE ${SOYBEAN_cudnn_INCLUDE} ${SOYBEAN_nccl_INCLUDE})
target_link_libraries(soybean::cuda INTERFACE CUDA::cudart_static ${CMAKE_DL_LIBS})
foreach(library ${CUDA_cublas_LIBRARY} ${SOYBEAN_cudnn_LIBRARY} ${SOYBEAN_nccl_LIBRARY})
  cmake_path(GET library PARENT_PATH folder)
  list(APPEND CMAKE_BUILD_RPATH ${folder})
  list(APPEND CMAKE_INSTALL_RPATH ${folder})
endforeach()

# Other packages install older versions, which must not hide one that will do.
function(soybean_check_cudnn_frontend result folder)
  file(STRINGS ${folder}/cudnn_frontend_version.h version REGEX "_(MAJOR|MINOR)_VERSION [0-9]+$")
  list(TRANSFORM version REPLACE ".* " "")
  list(JOIN version . version)
  if(NOT version VERSION_GREATER_EQUAL 1.35)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()
find_path(SOYBEAN_CUDNN_FRONTEND_INCLUDE cudnn_frontend_version.h VALIDATOR soybean_check_cudnn_frontend
  HINTS ENV CUDNN_FRONTEND_PATH ${site_packages} ${SOYBEAN_cudnn_INCLUDE} PATH_SUFFIXES include)
if(SOYBEAN_CUDNN_FRONTEND_INCLUDE)
  set(SOYBEAN_WITH_CUDNN_FRONTEND ON)
  message(STATUS "SoyBean: attention and convolutions use cudnn-frontend, from ${SOYBEAN_CUDNN_FRONTEND_INCLUDE}")
else()
  message(STATUS "SoyBean: no fused attention or convolutions, since cudnn-frontend 1.35 or later was not "
                 "found; try: pip install --no-deps nvidia-cudnn-frontend")
endif()

set(SOYBEAN_WITH_CUDA ON)
message(STATUS "SoyBean: GPU back end with CUDA ${CUDAToolkit_VERSION}, ${SOYBEAN_cudnn_LIBRARY} and ${SOYBEAN_nccl_LIBRARY}")
