#include "engine/core/instructions.h"

#include <array>
#include <cstdlib>
#include <map>
#include <optional>
#include <string>

#include <hwy/targets.h>

#include "engine/core/error.h"

namespace soybean {
namespace {

/// Highway's target for the set `name`, where a lower bit is a better set. Nothing if SOYBEAN_ISA names no set.
std::optional<int64_t> choose_target(std::string_view name) {
  const std::map<std::string_view, int64_t> limits = {
      {"avx512", HWY_AVX3}, {"avx2", HWY_AVX2}, {"sse4", HWY_SSE4}, {"scalar", HWY_EMU128}};
  if (!name.empty()) {
    if (!limits.contains(name)) return std::nullopt;
    hwy::DisableTargets(limits.at(name) - 1);
  }
  const int64_t usable = hwy::SupportedTargets() & HWY_TARGETS;
  // Asking has made Highway 1.0 choose the processor's best, disabled or not.
  hwy::GetChosenTarget().Update(usable);
  return usable & -usable;
}

int64_t best_target() {
  // No initialiser throws: under ThreadSanitizer, the threads that wait for one that does are never woken.
  static const std::string name = [] {
    const char* text = std::getenv("SOYBEAN_ISA");
    return text == nullptr ? "" : text;
  }();
  static const std::optional<int64_t> best = choose_target(name);
  if (!best) throw InputError("SOYBEAN_ISA must be avx512, avx2, sse4 or scalar, not '{}'", name);
  return *best;
}

}  // namespace

InstructionSet instruction_set() {
  const int64_t best = best_target();
  if (best == 0 || best >= HWY_EMU128) return InstructionSet::Scalar;
  return best <= HWY_AVX3 ? InstructionSet::Avx512 : best == HWY_AVX2 ? InstructionSet::Avx2 : InstructionSet::Basic;
}

bool multiplies_bfloat16_pairs() {
#if HWY_ARCH_X86
  return instruction_set() == InstructionSet::Avx512 && static_cast<bool>(__builtin_cpu_supports("avx512bf16"));
#else
  return false;
#endif
}

std::string_view instruction_set_name() {
  constexpr std::array kNames = {"scalar", HWY_ARCH_X86 ? "SSE4" : "128-bit", "AVX2", "AVX-512"};
  return kNames[static_cast<size_t>(instruction_set())];
}

}  // namespace soybean
