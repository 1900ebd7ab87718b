#include "engine/device/cuda/fast_path.h"

#include <cmath>

#include "engine/core/error.h"
#include "engine/core/log.h"
#include "engine/device/cuda/trial.h"

namespace soybean {
namespace {

bool needs_float32(const TrialTile& tile) { return tile.type == ElementType::Float32 && !tile.allows_tf32; }

/// Rounding a result to bfloat16 moves it by about 0.002, and Winograd's algorithm in TF32 by as much. The limit allows
/// for a few of those, and one wrong row of pixels among thousands is still over it.
double most_distance(const TrialTile& tile) { return needs_float32(tile) ? 2e-4 : 8e-3; }

class Contest {
 public:
  /// Unless the `reference` `competes`, any kernel that agrees with it wins against it.
  Contest(const TrialTile& tile, Kernel& reference, bool competes, CudaContext& context)
      : tile_(tile), context_(context), trial_(tile, context) {
    trial_.take_reference(reference);
    if (competes && !context.settings().deterministic) best_time_ = trial_.milliseconds(reference);
  }

  /// The best fast kernel; or null, and why.
  ProvenKernel hold(const std::vector<FastPath>& fast) && {
    for (const FastPath& path : fast) {
      if (!context_.settings().deterministic || !best_.kernel) enter(path);
    }
    if (best_.kernel) best_.why_plain.clear();
    return std::move(best_);
  }

 private:
  void enter(const FastPath& path) {
    const std::string kind = path.name + ", " + name_of(tile_.type) + tile_.variant;
    Kernels kernels;
    best_.why_plain = path.name + " turns NaN into a number";
    if (!context_.barred().contains(kind)) attempt(path, [&] { kernels = path.build(); });
    for (std::unique_ptr<Kernel>& kernel : kernels) {
      if ((context_.settings().deterministic && best_.kernel) || context_.barred().contains(kind)) return;
      attempt(path, [&] { judge(path, kind, kernel); });
    }
  }

  void attempt(const FastPath& path, FunctionRef<void()> work) {
    try {
      work();
    } catch (const std::exception& error) {
      cudaGetLastError();
      best_.why_plain = path.name + " failed";
      if (context_.notices().is_news(path.name))
        log_info(fmt::format("Dropped the fast path '{}' for {}, and any tile that it fails for too: {}", path.name,
                             tile_.description, error.what()));
    }
  }

  void judge(const FastPath& path, const std::string& kind, std::unique_ptr<Kernel>& kernel) {
    if (const double distance = trial_.distance(*kernel); !(distance <= most_distance(tile_))) {
      best_.why_plain = path.name + " gave other results";
      return log_warning(fmt::format("Dropped the fast path '{}' for {}: it differs from the plain path by {:.2g}.",
                                     path.name, tile_.description, distance));
    }
    if (trial_.loses_nan(*kernel)) {
      // That is the epilogue's doing, whatever the tile, and compiling one is slow.
      context_.barred().insert(kind);
      throw RunError("it turns NaN into a number");
    }
    if (trial_.overflows(*kernel)) throw RunError("it overflows where the plain path does not");
    const float time = context_.settings().deterministic ? 0 : trial_.milliseconds(*kernel);
    best_.why_plain = path.name + " was slower";
    if (time > best_time_ || (best_.kernel && time == best_time_)) return;
    best_time_ = time;
    best_.kernel = std::move(kernel);
  }

  const TrialTile& tile_;
  CudaContext& context_;
  Trial trial_;
  ProvenKernel best_;
  float best_time_ = INFINITY;
};

/// The fast paths count on the alignment that they were tried with. `plain` may be null.
std::unique_ptr<Kernel> where_aligned(const std::shared_ptr<Kernel>& fast, const std::shared_ptr<Kernel>& plain) {
  const auto body = [fast, plain](const KernelArgs& args) {
    uintptr_t addresses = 0;
    for (const float* input : args.inputs) addresses |= reinterpret_cast<uintptr_t>(input);
    for (const float* output : args.outputs) addresses |= reinterpret_cast<uintptr_t>(output);
    if (addresses % 16 != 0 && !plain) throw RunError("the only kernel for a tile needs operands that are aligned");
    (addresses % 16 == 0 ? fast : plain)->run(args);
  };
  return make_kernel(body, std::max(fast->workspace_bytes(), plain ? plain->workspace_bytes() : 0));
}

bool may_try(const std::vector<FastPath>& fast, const CudaContext& context) {
  return !fast.empty() && context.settings().fast_paths && context.settings().tries_kernels;
}

}  // namespace

TrialTile TrialTile::of_product(std::string description, ElementType type, std::array<int64_t, 2> inputs, Grid output,
                                const Chain& chain, bool allows_tf32) {
  TrialTile tile{std::move(description), type, "", {}, {{output.elements(), type}}, allows_tf32};
  // These values lie about halfway between two numbers of TF32, so an engine that rounds them is over the limit.
  tile.inputs = {{inputs[0], type}, {inputs[1], type, needs_float32(tile) ? 1 + 0x1.5p-12F : 1}};
  for (int i = 0; i < chain.length; ++i) {
    const ChainStep step = chain.steps[i];
    tile.variant += fmt::format(", {} {} {}", static_cast<int>(step.kind), step.least, step.most);
    // Beside a sum of thousands of terms, a wrong operand of their size would go unseen.
    if (step.kind == ChainStep::Kind::Bias) {
      tile.inputs.push_back({output.columns, ElementType::Float32, 32});
    } else if (step.has_operand()) {
      tile.inputs.push_back({output.elements(), type, 32});
    }
  }
  return tile;
}

const ProvenKernel& prove(const TrialTile& tile, MakePlain plain, const std::vector<FastPath>& fast,
                          CudaContext& context) {
  ProvenKernel& chosen = context.proven()[tile.key()];
  if (chosen.kernel) return chosen;
  const std::shared_ptr<Kernel> reference = plain();
  if (!may_try(fast, context)) return chosen = {reference, "the fast paths are off"};
  chosen = Contest(tile, *reference, true, context).hold(fast);
  chosen.kernel = chosen.kernel ? where_aligned(chosen.kernel, reference) : reference;
  return chosen;
}

const ProvenKernel& prove_against_cpu(const TrialTile& tile, MakePlain on_cpu, const std::vector<FastPath>& fast,
                                      CudaContext& context) {
  ProvenKernel& chosen = context.proven()[tile.key()];
  if (chosen.kernel || !may_try(fast, context)) return chosen;
  chosen = Contest(tile, *through_host(on_cpu(), tile), false, context).hold(fast);
  if (chosen.kernel) chosen.kernel = where_aligned(chosen.kernel, nullptr);
  return chosen;
}

}  // namespace soybean
