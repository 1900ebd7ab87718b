# shellcheck shell=bash
# Gets cudnn-frontend's headers. Needs project.sh and packages.sh.

readonly CUDNN_FRONTEND_VERSION=1.35.1

# Where there is a CUDA compiler, unpacks the headers under build/ and tells CMake of them, unless CUDNN_FRONTEND_PATH
# already does. Exits if it cannot.
provide_cudnn_frontend() {
  local folder=$ROOT/build/cudnn-frontend-$CUDNN_FRONTEND_VERSION
  [[ -z ${CUDNN_FRONTEND_PATH:-} ]] || return 0
  [[ -n ${CUDACXX:-} || -x ${CUDA_HOME:-/usr/local/cuda}/bin/nvcc ]] || command -v nvcc >/dev/null || return 0
  if [[ ! -f $folder/include/cudnn_frontend.h ]]; then
    python3 -m pip --version >/dev/null 2>&1 || require_packages python3-pip
    python3 -m pip install --quiet --no-deps --upgrade --root-user-action ignore --target "$folder" \
      "nvidia-cudnn-frontend==$CUDNN_FRONTEND_VERSION" >&2 ||
      die 1 "could not get cudnn-frontend's headers. Set CUDNN_FRONTEND_PATH to a folder that has them in include/."
  fi
  export CUDNN_FRONTEND_PATH=$folder
}
