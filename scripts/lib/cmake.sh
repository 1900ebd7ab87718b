# shellcheck shell=bash
# Configures and builds CMake presets. Needs project.sh and packages.sh.

# shellcheck disable=SC2034  # read by the scripts that source this file
readonly BUILD_PACKAGES=(
  g++ cmake ninja-build ccache
  # oneDNN's CMake package stops with an error without OpenCL's headers, which Debian only recommends.
  libdnnl-dev ocl-icd-opencl-dev
  libeigen3-dev libcli11-dev libspdlog-dev libfmt-dev libyaml-cpp-dev nlohmann-json3-dev zlib1g-dev
  libopenmpi-dev openmpi-bin libjpeg-dev libpng-dev libwebp-dev pkg-config libonnx-dev libprotobuf-dev
  libtiff-dev libgif-dev libzip-dev libutf8proc-dev libhwy-dev
)

# Prints how many compilers to run at once: one per core, as far as memory allows 1.5 GiB for each.
build_jobs() {
  local cores bytes limit_file limit jobs
  # nproc obeys OpenMP's variables, which are meant for training and not for the compiler.
  cores=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)
  bytes=$(($(awk '$1 == "MemAvailable:" { print $2 }' /proc/meminfo) * 1024))
  # In a container, /proc/meminfo describes the host.
  for limit_file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    if [[ -r $limit_file ]] && read -r limit <"$limit_file" && [[ $limit =~ ^[0-9]+$ ]] && ((limit < bytes)); then
      bytes=$limit
    fi
  done
  jobs=$((bytes / (1536 * 1024 * 1024)))
  echo $((jobs < 1 ? 1 : jobs < cores ? jobs : cores))
}

# build_preset PRESET [ARGUMENT...] configures PRESET, then passes the arguments to `cmake --build`.
build_preset() (
  local preset=$1 options=()
  shift
  read -rd '' -a options <<<"${SOYBEAN_CMAKE_ARGS:-}" || true
  if in_conda_environment; then
    options=("-DCMAKE_PREFIX_PATH=$CONDA_PREFIX" "${options[@]}")
  fi
  cd "$ROOT" &&
    cmake --preset "$preset" "${options[@]}" &&
    cmake --build --preset "$preset" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(build_jobs)}" "$@"
)
