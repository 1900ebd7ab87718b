soybean_library(soybean-ops
  activation/activation.cpp
  arithmetic/arithmetic.cpp
  batch_norm/batch_norm.cpp
  bias/bias.cpp
  blas/gemm_kernel.cpp
  conv/conv.cpp
  conv/conv_unfold.cpp
  conv/conv_winograd.cpp
  conv/winograd_plan.cpp
  dropout/dropout.cpp
  embed/embed.cpp
  epilogue.cpp
  flatten/flatten.cpp
  linear/linear.cpp
  linear/product_update.cpp
  loss/cross_entropy.cpp
  lrn/lrn.cpp
  lrn/lrn_cpu.cpp
  optimizer/optimizer.cpp
  pool/adaptive_pool.cpp
  pool/pool.cpp
  pool/pool_cpu.cpp
  relu/relu.cpp
  transpose/transpose.cpp)
target_link_libraries(soybean-ops PUBLIC soybean-engine PRIVATE Eigen3::Eigen)
target_compile_options(soybean-ops PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=fast>)
set_source_files_properties(conv/conv_winograd.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(SOYBEAN_WITH_ONEDNN)
  target_sources(soybean-ops PRIVATE blas/gemm_onednn.cpp conv/conv_onednn.cpp)
  target_compile_definitions(soybean-ops PUBLIC SOYBEAN_WITH_ONEDNN)
  target_link_libraries(soybean-ops PRIVATE DNNL::dnnl)
else()
  target_sources(soybean-ops PRIVATE blas/gemm_eigen.cpp)
endif()

if(SOYBEAN_WITH_CUDA)
  target_sources(soybean-ops PRIVATE blas/gemm_cublas.cpp conv/conv_cudnn.cpp conv/conv_pieces.cpp cuda_bodies.cu)
  target_link_libraries(soybean-ops PRIVATE soybean::cuda)
endif()
