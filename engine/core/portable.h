#pragma once

/// Marks a function that runs on both the host and a GPU.
#ifdef __CUDACC__
#define SOYBEAN_PORTABLE __host__ __device__
#else
#define SOYBEAN_PORTABLE
#endif

/// Goes before a loop of a fixed length, so that a GPU keeps the arrays that it indexes in registers.
#ifdef __CUDA_ARCH__
#define SOYBEAN_UNROLL _Pragma("unroll")
#else
#define SOYBEAN_UNROLL
#endif
