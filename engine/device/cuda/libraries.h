#pragma once

// NVIDIA's libraries are opened only when a GPU is asked for. One build then runs on machines that lack them, and a run
// on the CPU does not pay for them.

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

namespace soybean {

/// Opens cuBLAS, cuBLASLt and cuDNN, and NCCL if it is `with_nccl`. Throws InputError, with the version that is needed,
/// if one is missing or too old.
void require_cuda_libraries(bool with_nccl);

/// The libraries' versions, as in "CUDA 13.0, cuDNN 9.19, NCCL 2.28.9": those that are `installed`, or else those of
/// the build's headers, for which nothing is opened.
std::string describe_cuda_libraries(bool installed);

/// That of the installed library, as in 91900 for 9.19.0.
int64_t cudnn_version();

/// The dlopen handle of the library that has a function of this name. Throws InputError if it is missing.
void* library_with(std::string_view function);
/// The function's address; null if the library is too old to have it.
void* find_library_function(const char* name);
[[noreturn]] void throw_missing_function(const char* name);

/// dlopen, with its message in `problem` if it fails. The tests' stand-in has its own.
void* open_shared_library(const std::string& file, std::string& problem);

template <size_t N>
struct FunctionName {
  std::array<char, N> text{};

  // NOLINTNEXTLINE(google-explicit-constructor,modernize-avoid-c-arrays): a literal is the template's argument
  constexpr FunctionName(const char (&literal)[N]) { std::copy_n(literal, N, text.begin()); }
};

template <typename Function, FunctionName Name>
struct LibraryFunction;

template <typename Result, typename... Parameters, FunctionName Name>
struct LibraryFunction<Result(Parameters...), Name> {
  static Result call(Parameters... arguments) {
    static void* const found = find_library_function(Name.text.data());
    if (found == nullptr) throw_missing_function(Name.text.data());
    return reinterpret_cast<Result (*)(Parameters...)>(found)(arguments...);
  }
};

/// A function of cuBLAS, cuBLASLt, cuDNN or NCCL, which is looked up when it is first called. The second macro sees
/// the name that a header has defined it as, such as cublasCreate_v2.
#define SOYBEAN_LAZY(function) SOYBEAN_LAZY_SYMBOL(function)
#define SOYBEAN_LAZY_SYMBOL(symbol) (::soybean::LibraryFunction<decltype(symbol), #symbol>::call)

}  // namespace soybean
