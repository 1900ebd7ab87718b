// The real cuDNN chooses and compiles engines for our graphs, with no GPU. With SOYBEAN_TEST_SHARE=n it tries about one
// in n; scripts/check-engines tries them all.

#include <set>

#include <nlohmann/json.hpp>

#include "engine/runtime/cuda_backend.h"
#include "ops/attention/attention_cudnn.h"
#include "ops/conv/conv_frontend.h"
#include "ops/kernels/chain.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/support/share.h"
#include "tests/training/language_step.h"
#include "tiling/lower/lower.h"

namespace soybean {
namespace {

/// From the table of compute capabilities in CUDA's programming guide, and the cards' data sheets.
struct Card {
  const char* name;
  int capability;
  int multiprocessors;
  int threads_per_multiprocessor;
  int blocks_per_multiprocessor;
  int shared_kib_per_block;
  int cache_mib;

  CudnnTarget target(Precision precision, bool deterministic) const {
    return {capability, {precision, deterministic}, kMostWorkspaceBytes};
  }

  std::string properties() const {
    return nlohmann::json{{"deviceName", name},
                          {"deviceVer", 10 * capability},
                          {"driverVer", CUDART_VERSION},
                          {"multiProcessorCount", multiprocessors},
                          {"maxThreadsPerSM", threads_per_multiprocessor},
                          {"maxCtasPerSM", blocks_per_multiprocessor},
                          {"maxSharedMemoryPerBlockOptin", shared_kib_per_block << 10},
                          {"maxSharedMemoryPerBlock", 48 << 10},
                          {"reservedSharedMemoryPerBlock", capability < 80 ? 0 : 1024},
                          {"l2CacheSize", cache_mib << 20},
                          {"totalGlobalMem", int64_t{16} << 30},
                          {"maxGridSize", {INT32_MAX, 65535, 65535}},
                          {"maxBlockSize", {1024, 1024, 64}},
                          {"maxThreadsPerBlock", 1024},
                          {"regsPerBlock", 65536},
                          {"maxRegistersPerSM", 65536},
                          {"warpSize", 32},
                          {"smClockRateKHz", 1'600'000},
                          {"memClockRateKHz", 2'000'000},
                          {"supportCoopLaunch", 1},
                          {"isTccDriver", 0},
                          {"pciDeviceId", 0},
                          {"cudaDeviceId", 0}}
        .dump();
  }
};

constexpr std::array kCards = {Card{"T4", 75, 40, 1024, 16, 64, 4},       Card{"A100", 80, 108, 2048, 32, 163, 40},
                               Card{"RTX 3090", 86, 82, 1536, 16, 99, 6}, Card{"RTX 4090", 89, 128, 1536, 24, 99, 72},
                               Card{"H100", 90, 132, 2048, 32, 227, 50},  Card{"RTX 5090", 120, 170, 1536, 24, 99, 96}};

bool is_tried() {
  static uint64_t next = 0;
  return is_in_share(next++);
}

/// Those of the last device.
std::vector<Compute> kernels_of(const ModelGraphs& graphs, int devices, Strategy::Kind strategy) {
  const Program program = lower(*graphs.planned().graph, plan_freely(graphs, devices, {strategy}));
  std::vector<Compute> kernels;
  for (const Instruction& instruction : program.devices.back().instructions)
    kernels.insert(kernels.end(), instruction.kernels().begin(), instruction.kernels().end());
  return kernels;
}

void check_attention(const LanguageBlock& block, int devices, Strategy::Kind strategy, bool deterministic) {
  const ModelGraphs graphs = block.graphs(8, ElementType::BFloat16);
  int found = 0;
  for (const Compute& kernel : kernels_of(graphs, devices, strategy)) {
    const auto* op = dynamic_cast<const AttentionOp*>(kernel.op.get());
    if (op == nullptr) continue;
    ++found;
    // Being deterministic changes only the backward pass's graph.
    if (deterministic && !op->kind().is_gradient) continue;
    CHECK(op->kind().qkv_is_one == block.joins_qkv);
    for (const Card& card : kCards) {
      CAPTURE(card.name, op->name(), to_string(kernel.tile.inputs[0]));
      const CudnnTarget target = card.target(Precision::Bf16, deterministic);
      const CudnnAttention fused({op->kind(), kernel.tile}, ElementType::BFloat16, target);
      REQUIRE(fused.obstacle.empty() == (card.capability >= 80));
      if (card.capability >= 80 && is_tried())
        CHECK_NOTHROW(attention_graph(fused, target)->compile_without_gpu(card.properties()));
    }
  }
  CHECK(found == 2);
}

struct Family {
  const char* name;
  LanguageBlock block;
};

void check_family(const Family& family) {
  using enum Strategy::Kind;
  for (const double dropout : {0.0, 0.1}) {
    for (const auto& [is_padded, is_packed] : {std::pair(false, false), {true, false}, {false, true}}) {
      LanguageBlock block = family.block;
      block.attention.dropout = dropout;
      block.is_padded = is_padded;
      block.is_packed = is_packed;
      CAPTURE(family.name, dropout, is_padded, is_packed);
      for (const auto& [devices, strategy] : {std::pair(1, Data), {2, Data}, {2, Tensor}})
        check_attention(block, devices, strategy, false);
      check_attention(block, 1, Data, true);
    }
  }
}

TEST_CASE("cuDNN compiles GPT-2's attention", "[engines]") {
  check_family({"GPT-2", {{12, 12, true}, 1024, 64, true}});
}
TEST_CASE("cuDNN compiles Llama's attention", "[engines]") { check_family({"Llama 3 8B", {{32, 8, true}, 1000, 128}}); }
TEST_CASE("cuDNN compiles BERT's attention", "[engines]") { check_family({"BERT", {{12, 12}, 128, 64}}); }
TEST_CASE("cuDNN compiles ViT's attention", "[engines]") { check_family({"ViT-B/16", {{12, 12}, 197, 64, true}}); }

TEST_CASE("cuDNN compiles attention in a window, and on rows that are both packed and padded", "[engines]") {
  for (const bool causal : {true, false}) {
    for (const bool is_packed : {false, true}) {
      CAPTURE(causal, is_packed);
      check_attention({{8, 2, causal, {}, 0, "", 256}, 1024, 64, false, is_packed, is_packed}, 1, Strategy::Kind::Data,
                      false);
    }
  }
}

TEST_CASE("cuDNN finds an engine for each convolution of AlexNet, VGG-16 and ResNet-50", "[engines]") {
  for (const Precision precision : {Precision::Default, Precision::Fp32, Precision::Bf16}) {
    std::set<std::string> seen;
    for (const char* name : {"alexnet", "vgg16", "resnet50"}) {
      const ModelGraphs graphs =
          graphs_of(built_in_model(name))
              .in_precision(precision == Precision::Bf16 ? ElementType::BFloat16 : ElementType::Float32);
      for (const Compute& kernel : kernels_of(graphs, 1, Strategy::Kind::Data)) {
        const auto* op = dynamic_cast<const ConvOp*>(Unchained(*kernel.op).host);
        const std::string tile = op == nullptr
                                     ? ""
                                     : fmt::format("{} of {} and {}", kernel.op->name(),
                                                   to_string(kernel.tile.inputs[0]), to_string(kernel.tile.inputs[1]));
        if (op == nullptr || !seen.insert(tile).second) continue;
        for (const Card& card : kCards) {
          if ((precision == Precision::Bf16 && card.capability < 80) || !is_tried()) continue;
          CAPTURE(name, tile, card.name, precision);
          CHECK_NOTHROW(conv_graph(op->shape(kernel.tile), {}, card.target(precision, false))
                            ->compile_without_gpu(card.properties()));
          // cuDNN fuses steps only into kernels for tensor cores.
          if (const Chain chain = Unchained(*kernel.op).chain; !chain.empty() && precision == Precision::Bf16) {
            CHECK_NOTHROW(conv_graph(op->shape(kernel.tile), chain, card.target(precision, false))
                              ->compile_without_gpu(card.properties()));
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace soybean
