#include "engine/device/cuda/trial.h"

#include <cmath>
#include <span>

#include "engine/core/box_op.h"
#include "engine/core/parallel.h"
#include "engine/device/cpu/cpu_device.h"
#include "engine/device/cuda/cuda_stream.h"

namespace soybean {
namespace {

constexpr int64_t kDistanceColumns = 4096;
constexpr int kTimedRuns = 3;
/// Time enough for the host to queue the timed runs of any library.
constexpr int64_t kPauseNanoseconds = 500'000;

int64_t bytes_of(TrialTile::Operand operand) { return operand.elements * element_bytes(operand.type); }

}  // namespace

Trial::Trial(const TrialTile& tile, CudaContext& context) : tile_(tile) {
  args_.stream = &context.stream();
  for (int i = 0; i < std::ssize(tile.inputs); ++i) {
    args_.inputs[i] = allocate(bytes_of(tile.inputs[i]));
    fill(args_.inputs[i], tile.inputs[i], i);
  }
  for (size_t i = 0; i < tile.outputs.size(); ++i) {
    for (Outputs* outputs : {&reference_, &tested_}) (*outputs)[i] = allocate(bytes_of(tile.outputs[i]));
    sums_.resize(std::max<size_t>(sums_.size(), divide_up(tile.outputs[i].elements, kDistanceColumns)));
  }
  sums_on_gpu_ = allocate(std::ssize(sums_) * int64_t{sizeof(DistanceBody::Sum)});
  const PassState pass{args_.state};
  float* on_gpu = allocate(sizeof pass);
  args_.stream->copy(on_gpu, &pass, sizeof pass);
  args_.on_device = reinterpret_cast<const PassState*>(on_gpu);
  synchronize();
}

Trial::~Trial() { cudaStreamSynchronize(native_stream(*args_.stream)); }

void Trial::take_reference(Kernel& plain) {
  plain_keeps_nan_ = keeps_nan(plain);
  plain_stays_finite_ = !tile_.extreme_inputs.empty() && stays_finite(plain);
  run(plain, reference_);
}

double Trial::distance(Kernel& kernel) {
  const std::vector<TrialTile::Operand>& outputs = tile_.outputs;
  for (size_t i = 0; i < outputs.size(); ++i) fill(tested_[i], {outputs[i].elements, outputs[i].type, NAN});
  run(kernel, tested_);
  float most = 0;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto [gap, whole] = squares(tested_[i], reference_[i], outputs[i]);
    most = larger(most, gap == 0 ? 0 : static_cast<float>(std::sqrt(gap / whole)));
  }
  return most;
}

float Trial::milliseconds(Kernel& kernel) {
  CudaEvent begin(true);
  CudaEvent end(true);
  // The GPU is busy while the timed runs are queued, so that the host's time does not count.
  launch_elementwise(PauseBody{kPauseNanoseconds}, Launch{{1, 1}, ElementType::Float32, {}, args_.stream});
  args_.stream->record(begin);
  for (int i = 0; i < kTimedRuns; ++i) run(kernel, tested_);
  args_.stream->record(end);
  synchronize();
  float elapsed = 0;
  SOYBEAN_CUDA(cudaEventElapsedTime, &elapsed, begin.get(), end.get());
  return elapsed;
}

float* Trial::allocate(int64_t bytes) {
  return reinterpret_cast<float*>(memory_.emplace_back(allocate_on_gpu(bytes)).get());
}

void Trial::synchronize() const { SOYBEAN_CUDA(cudaStreamSynchronize, native_stream(*args_.stream)); }

void Trial::fill(const float* values, TrialTile::Operand operand, int seed) const {
  const Launch launch{{1, operand.elements}, operand.type, {{}, {const_cast<float*>(values)}}, args_.stream};
  operand.type == ElementType::Int32
      ? launch_elementwise(RunsBody{seed}, launch)
      : launch_elementwise(NoiseBody{Random(seed), operand.scale, operand.shift, operand.shift_run}, launch);
}

void Trial::run(Kernel& kernel, const Outputs& outputs) {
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

// A ReLU that made NaN into zero would hide a run that has diverged.
bool Trial::keeps_nan(Kernel& kernel) {
  const TrialTile::Operand first = tile_.inputs[0];
  fill(args_.inputs[0], {first.elements, first.type, NAN});
  run(kernel, tested_);
  fill(args_.inputs[0], first);
  return std::isnan(squares(tested_[0], tested_[0], tile_.outputs[0]).second);
}

bool Trial::stays_finite(Kernel& kernel) {
  const auto fill_all = [&](const std::vector<TrialTile::Operand>& inputs) {
    for (int i = 0; i < std::ssize(inputs); ++i) fill(args_.inputs[i], inputs[i], i);
  };
  fill_all(tile_.extreme_inputs);
  run(kernel, tested_);
  fill_all(tile_.inputs);
  // The distance of a value from itself is NaN unless it is finite.
  for (size_t i = 0; i < tile_.outputs.size(); ++i) {
    if (squares(tested_[i], tested_[i], tile_.outputs[i]).first != 0) return false;
  }
  return true;
}

std::pair<double, double> Trial::squares(const float* a, const float* b, TrialTile::Operand operand) {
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

std::unique_ptr<Kernel> through_host(std::shared_ptr<Kernel> on_cpu, const TrialTile& tile) {
  return make_kernel([kernel = std::move(on_cpu), tile](const KernelArgs& args) {
    const std::unique_ptr<Device> cpu = make_cpu_device(thread_count());
    std::vector<Memory> memory;
    const auto allocate = [&](int64_t bytes) { return memory.emplace_back(cpu->allocate(bytes)).get(); };
    KernelArgs own;
    own.state = args.state;
    own.stream = &cpu->stream(Lane::Compute);
    own.workspace = allocate(kernel->workspace_bytes());
    for (size_t i = 0; i < tile.inputs.size(); ++i) {
      std::byte* input = allocate(bytes_of(tile.inputs[i]));
      args.stream->copy(input, args.inputs[i], bytes_of(tile.inputs[i]));
      own.inputs[i] = reinterpret_cast<float*>(input);
    }
    for (size_t i = 0; i < tile.outputs.size(); ++i)
      own.outputs[i] = reinterpret_cast<float*>(allocate(bytes_of(tile.outputs[i])));
    SOYBEAN_CUDA(cudaStreamSynchronize, native_stream(*args.stream));
    kernel->run(own);
    for (size_t i = 0; i < tile.outputs.size(); ++i)
      args.stream->copy(args.outputs[i], own.outputs[i], bytes_of(tile.outputs[i]));
    SOYBEAN_CUDA(cudaStreamSynchronize, native_stream(*args.stream));
  });
}

}  // namespace soybean
