#pragma once

#include <string_view>

namespace soybean {

/// What the CPU's kernels are compiled for. `Basic` is the build's own, which on 64-bit Arm has NEON.
enum class InstructionSet { Scalar, Basic, Avx2, Avx512 };

/// The best set that the processor has, or that the environment's SOYBEAN_ISA allows. From the first call on, Highway
/// dispatches to the same. That call throws InputError for an unknown name.
InstructionSet instruction_set();

/// Whether that set is AVX-512 with the instruction that sums products of pairs of bfloat16s.
bool multiplies_bfloat16_pairs();

/// The set's name, as in "AVX-512".
std::string_view instruction_set_name();

}  // namespace soybean
