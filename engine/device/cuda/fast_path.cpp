#include "engine/device/cuda/fast_path.h"

#include <cmath>
#include <span>

#include "engine/core/box_op.h"
#include "engine/core/error.h"
#include "engine/core/log.h"
#include "engine/device/cuda/cuda_stream.h"
#include "engine/device/cuda/proof_body.h"

namespace soybean {
namespace {

constexpr int64_t kDistanceColumns = 4096;
constexpr int kTimedRuns = 3;
/// Time enough for the host to queue the timed runs of any library.
constexpr int64_t kPauseNanoseconds = 500'000;

bool needs_float32(const ProductTile& tile) { return tile.type == ElementType::Float32 && !tile.allows_tf32; }

/// The tile's element type and chain, as text.
std::string describe_epilogue(const ProductTile& tile) {
  std::string words = name_of(tile.type);
  for (int i = 0; i < tile.chain.length; ++i) {
    const ChainStep step = tile.chain.steps[i];
    words += fmt::format(", {} {} {}", static_cast<int>(step.kind), step.least, step.most);
  }
  return words;
}

/// Operands of a tile's sizes, on which kernels are tried.
class Trial {
 public:
  Trial(const ProductTile& tile, CudaContext& context)
      : tile_(tile), context_(context), outputs_{{tile.output.elements(), tile.type}} {
    outputs_.insert(outputs_.end(), tile.more_outputs.begin(), tile.more_outputs.end());
    args_.stream = &context.stream();
    int input = 0;
    add_input(input++, tile.inputs[0], tile.type, 1);
    // These values lie about halfway between two numbers of TF32, so an engine that rounds them is over the limit.
    add_input(input++, tile.inputs[1], tile.type, needs_float32(tile) ? 1 + 0x1.5p-12F : 1);
    for (int i = 0; i < tile.chain.length; ++i) {
      const ChainStep step = tile.chain.steps[i];
      const bool is_bias = step.kind == ChainStep::Kind::Bias;
      // Beside a sum of thousands of terms, a wrong operand of their size would go unseen.
      if (step.has_operand())
        add_input(input++, is_bias ? tile.output.columns : tile.output.elements(),
                  is_bias ? ElementType::Float32 : tile.type, 32);
    }
    for (const auto& [elements, type] : tile.more_inputs) add_input(input++, elements, type, 1);
    for (size_t i = 0; i < outputs_.size(); ++i) {
      for (Outputs* outputs : {&reference_, &tested_})
        (*outputs)[i] = allocate(outputs_[i].elements * element_bytes(outputs_[i].type));
      sums_.resize(std::max<size_t>(sums_.size(), divide_up(outputs_[i].elements, kDistanceColumns)));
    }
    sums_on_gpu_ = allocate(std::ssize(sums_) * int64_t{sizeof(DistanceBody::Sum)});
  }

  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial() { cudaStreamSynchronize(native_stream(context_.stream())); }

  void take_reference(Kernel& plain) {
    plain_keeps_nan_ = keeps_nan(plain);
    run(plain, reference_);
  }

  bool loses_nan(Kernel& kernel) { return plain_keeps_nan_ && !keeps_nan(kernel); }

  /// The largest ‖tested − reference‖ / ‖reference‖ among the outputs, or NaN.
  double distance(Kernel& kernel) {
    for (size_t i = 0; i < outputs_.size(); ++i) fill(tested_[i], outputs_[i].elements, outputs_[i].type, NAN);
    run(kernel, tested_);
    float most = 0;
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const auto [gap, whole] = squares(tested_[i], reference_[i], outputs_[i]);
      most = larger(most, gap == 0 ? 0 : static_cast<float>(std::sqrt(gap / whole)));
    }
    return most;
  }

  /// Times a kernel that has run before.
  float milliseconds(Kernel& kernel) {
    Stream& stream = context_.stream();
    CudaEvent begin(true);
    CudaEvent end(true);
    // The GPU is busy while the timed runs are queued, so that the host's time does not count.
    launch_elementwise(PauseBody{kPauseNanoseconds}, Launch{{1, 1}, ElementType::Float32, {}, args_.stream});
    stream.record(begin);
    for (int i = 0; i < kTimedRuns; ++i) run(kernel, tested_);
    stream.record(end);
    synchronize();
    float elapsed = 0;
    SOYBEAN_CUDA(cudaEventElapsedTime, &elapsed, begin.get(), end.get());
    return elapsed;
  }

 private:
  using Outputs = std::array<float*, kMaxOperands>;

  float* allocate(int64_t bytes) {
    return reinterpret_cast<float*>(memory_.emplace_back(allocate_on_gpu(bytes)).get());
  }
  void synchronize() const { SOYBEAN_CUDA(cudaStreamSynchronize, native_stream(context_.stream())); }

  void fill(const float* values, int64_t count, ElementType type, float scale, int seed = 0) const {
    launch_elementwise(NoiseBody{Random(seed), scale},
                       Launch{{1, count}, type, {{}, {const_cast<float*>(values)}}, args_.stream});
  }

  void add_input(int input, int64_t count, ElementType type, float scale) {
    args_.inputs[input] = allocate(count * element_bytes(type));
    fill(args_.inputs[input], count, type, scale, input);
  }

  void run(Kernel& kernel, const Outputs& outputs) {
    if (kernel.workspace_bytes() > workspace_bytes_) {
      synchronize();
      workspace_.reset();
      workspace_bytes_ = 0;
      workspace_ = allocate_on_gpu(kernel.workspace_bytes());
      workspace_bytes_ = kernel.workspace_bytes();
    }
    args_.workspace = workspace_.get();
    args_.outputs = outputs;
    kernel.run(args_);
  }

  /// A ReLU that made NaN into zero would hide a run that has diverged.
  bool keeps_nan(Kernel& kernel) {
    fill(args_.inputs[0], tile_.inputs[0], tile_.type, NAN);
    run(kernel, tested_);
    fill(args_.inputs[0], tile_.inputs[0], tile_.type, 1);
    return std::isnan(squares(tested_[0], tested_[0], outputs_[0]).second);
  }

  /// The sums of the squares of a − b, and of b.
  std::pair<double, double> squares(const float* a, const float* b, ProductTile::Operand operand) {
    const int64_t rows = divide_up(operand.elements, kDistanceColumns);
    launch_row_reduction(DistanceBody(),
                         Launch{{rows, kDistanceColumns}, operand.type, {{a, b}, {sums_on_gpu_}}, args_.stream},
                         operand.elements);
    args_.stream->copy(sums_.data(), sums_on_gpu_, rows * int64_t{sizeof(DistanceBody::Sum)});
    synchronize();
    std::pair<double, double> total;
    for (const DistanceBody::Sum sum : std::span(sums_).first(rows))
      total = {total.first + sum.gap, total.second + sum.whole};
    return total;
  }

  const ProductTile& tile_;
  CudaContext& context_;
  std::vector<ProductTile::Operand> outputs_;
  std::vector<DistanceBody::Sum> sums_;
  std::vector<Memory> memory_;
  Memory workspace_;
  int64_t workspace_bytes_ = 0;
  KernelArgs args_;
  Outputs reference_{};
  Outputs tested_{};
  float* sums_on_gpu_ = nullptr;
  bool plain_keeps_nan_ = true;
};

/// Rounding a result to bfloat16 moves it by about 0.002, and Winograd's algorithm in TF32 by as much. The limit allows
/// for a few of those, and one wrong row of pixels among thousands is still over it.
double most_distance(const ProductTile& tile) { return needs_float32(tile) ? 2e-4 : 8e-3; }

/// The best kernel so far, if that is not the plain one.
class Contest {
 public:
  Contest(const ProductTile& tile, Kernel& plain, CudaContext& context)
      : tile_(tile), context_(context), trial_(tile, context) {
    trial_.take_reference(plain);
    if (!context.settings().deterministic) best_time_ = trial_.milliseconds(plain);
  }

  void enter(const FastPath& path) {
    const std::string kind = path.name + ", " + describe_epilogue(tile_);
    Kernels kernels;
    if (!context_.barred().contains(kind)) attempt(path, [&] { kernels = path.build(); });
    for (std::unique_ptr<Kernel>& kernel : kernels) {
      if ((context_.settings().deterministic && best) || context_.barred().contains(kind)) return;
      attempt(path, [&] { judge(path, kind, kernel); });
    }
  }

  std::unique_ptr<Kernel> best;

 private:
  void attempt(const FastPath& path, FunctionRef<void()> work) {
    try {
      work();
    } catch (const std::exception& error) {
      cudaGetLastError();
      if (context_.is_news(path.name))
        log_info(fmt::format("Dropped the fast path '{}' for {}, and any tile that it fails for too: {}", path.name,
                             tile_.description, error.what()));
    }
  }

  void judge(const FastPath& path, const std::string& kind, std::unique_ptr<Kernel>& kernel) {
    if (const double distance = trial_.distance(*kernel); !(distance <= most_distance(tile_))) {
      return log_warning(fmt::format("Dropped the fast path '{}' for {}: it differs from the plain path by {:.2g}.",
                                     path.name, tile_.description, distance));
    }
    if (trial_.loses_nan(*kernel)) {
      // That is the epilogue's doing, whatever the tile, and compiling one is slow.
      context_.barred().insert(kind);
      throw RunError("it turns NaN into a number");
    }
    const float time = context_.settings().deterministic ? 0 : trial_.milliseconds(*kernel);
    if (time > best_time_ || (best && time == best_time_)) return;
    best_time_ = time;
    best = std::move(kernel);
  }

  const ProductTile& tile_;
  CudaContext& context_;
  Trial trial_;
  float best_time_ = 0;
};

/// The fast paths count on the alignment that they were tried with.
std::unique_ptr<Kernel> where_aligned(const std::shared_ptr<Kernel>& fast, const std::shared_ptr<Kernel>& plain) {
  const auto body = [fast, plain](const KernelArgs& args) {
    auto addresses = reinterpret_cast<uintptr_t>(args.outputs[0]);
    for (const float* input : args.inputs) addresses |= reinterpret_cast<uintptr_t>(input);
    (addresses % 16 == 0 ? fast : plain)->run(args);
  };
  return make_kernel(body, std::max(fast->workspace_bytes(), plain->workspace_bytes()));
}

std::unique_ptr<Kernel> hold_contest(const ProductTile& tile, std::unique_ptr<Kernel> plain,
                                     const std::vector<FastPath>& fast, CudaContext& context) {
  if (fast.empty() || !context.settings().fast_paths) return plain;
  Contest contest(tile, *plain, context);
  for (const FastPath& path : fast) {
    if (!context.settings().deterministic || !contest.best) contest.enter(path);
  }
  return contest.best ? where_aligned(std::move(contest.best), std::move(plain)) : std::move(plain);
}

}  // namespace

std::unique_ptr<Kernel> choose_proven(const ProductTile& tile, FunctionRef<std::unique_ptr<Kernel>()> plain,
                                      const std::vector<FastPath>& fast, CudaContext& context) {
  std::shared_ptr<Kernel>& chosen = context.tuned()[tile.description + " " + describe_epilogue(tile)];
  if (!chosen) chosen = hold_contest(tile, plain(), fast, context);
  return make_kernel([kernel = chosen](const KernelArgs& args) { kernel->run(args); }, chosen->workspace_bytes());
}

}  // namespace soybean
