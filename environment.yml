# Everything needed to build and test SoyBean without root:
#
#   conda env create -f environment.yml && conda activate soybean
name: soybean
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Tools
  - cxx-compiler
  - cmake
  - ninja
  - ccache
  - pkg-config
  # Libraries
  - onednn
  - eigen
  - libhwy
  - cli11
  - spdlog >=1.15  # older builds carry their own fmt, which clashes with the one below
  - fmt
  - yaml-cpp
  - nlohmann_json
  - zlib
  - openmpi
  - libjpeg-turbo
  - libpng
  - libwebp
  - libtiff
  - giflib
  - libzip
  - libutf8proc
  - libonnx
  - libprotobuf
  # Tests and scripts
  - catch2
  - python
  - curl
