#include "apps/commands.h"
#include "apps/json_output.h"
#include "data/image/image_file.h"
#include "engine/comm/launcher.h"
#include "engine/core/text.h"
#include "engine/device/host.h"
#include "engine/runtime/cuda_backend.h"
#include "models/onnx/onnx_file.h"
#include "ops/kernels/gemm.h"
#include "tiling/plan/cards.h"
#include "train/report/table.h"

namespace soybean {
namespace {

void list_cards(const Options& options) {
  const auto tflops = [](double flops) { return flops > 0 ? fmt::format("{:.0f}", flops / 1e12) : "-"; };
  Table table({"card", "usual link", "memory", "fp32", "tf32", "bf16", "GB/s"}, 2);
  Json all = Json::array();
  for (const auto& [own, link, endings] : cards()) {
    table.add({own.name, link.name, format_bytes(own.memory), tflops(own.flops), tflops(own.tf32_flops),
               tflops(own.bf16_flops), fmt::format("{:.0f}", own.memory_bandwidth / 1e9)});
    all.push_back({{"name", own.name},
                   {"memory_bytes", own.memory},
                   {"flops", {{"fp32", own.flops}, {"tf32", own.tf32_flops}, {"bf16", own.bf16_flops}}},
                   {"memory_bandwidth", own.memory_bandwidth},
                   {"link", {{"name", link.name}, {"bandwidth", link.bandwidth}, {"latency", link.latency}}}});
  }
  if (options.json) return print_json({{"cards", all}});
  fmt::print("{}These are the TFLOP/s and GB/s that a card is expected to reach, and not its data sheet's.\n",
             table.format());
}

}  // namespace

void run_devices(const Options& options) {
  if (options.cards) return list_cards(options);
  const GpuSurvey survey = survey_gpus(true);
  const bool built = !survey.libraries.empty();
  if (options.json) {
    Json cuda = {{"built", built}, {"libraries", survey.libraries}, {"gpus", Json::array()}};
    for (const Gpu& gpu : survey.gpus) {
      cuda["gpus"].push_back({{"name", gpu.name}, {"memory_bytes", gpu.memory_bytes}, {"capability", gpu.capability}});
    }
    if (survey.gpus.empty()) cuda["problem"] = survey.problem;
    return print_json(
        {{"cpu", {{"cores", available_cores()}, {"memory_bytes", available_memory()}, {"kernels", cpu_library()}}},
         {"cuda", cuda},
         {"images", image_formats()},
         {"onnx", has_onnx()},
         {"mpi", {{"built", !mpi_library().empty()}, {"library", mpi_library()}, {"ranks", options.job->size()}}}});
  }
  fmt::print("CPU:  {}, {} available; kernels from {}\n", plural(available_cores(), "core"),
             format_bytes(available_memory()), cpu_library());
  fmt::print("MPI:  {}{}\n", mpi_library().empty() ? "not built in" : mpi_library(), options.job->in_words());
  fmt::print("Images: {}\n", fmt::join(image_formats(), ", "));
  fmt::print("ONNX: {}\n", has_onnx() ? "built in" : "not built in");
  if (built) fmt::print("CUDA: built in, with {}\n", survey.libraries);
  if (survey.gpus.empty()) fmt::print("GPUs: none, since {}\n", survey.problem);
  for (size_t i = 0; i < survey.gpus.size(); ++i) {
    const Gpu& gpu = survey.gpus[i];
    fmt::print("cuda:{}  {}, {}, compute capability {}\n", i, gpu.name, format_bytes(gpu.memory_bytes), gpu.capability);
  }
}

}  // namespace soybean
