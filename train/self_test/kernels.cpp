#include <algorithm>

#include "engine/core/random.h"
#include "engine/core/text.h"
#include "engine/runtime/weight_source.h"
#include "ops/ops.h"
#include "tiling/plan/baselines.h"
#include "train/host_inputs.h"
#include "train/self_test/checks.h"
#include "train/session.h"
#include "train/verification.h"

namespace soybean {
namespace {

constexpr int64_t kSamples = 2;
constexpr int64_t kImageSize = 12;
constexpr int64_t kClasses = 10;
/// These two are no multiples of 8, so that the last few elements of a row take their own paths. The positions fill
/// more than one of attention's blocks.
constexpr int64_t kPositions = 261;
constexpr int64_t kWords = 67;
constexpr int64_t kFeatures = 32;

void small_convolutional_network(Builder& builder) {
  Tensor x = builder.input("images", {3, kImageSize, kImageSize}, {.order = StorageOrder::ChannelsLast});
  builder.layer("stem");
  x = conv(x, builder.parameter("weight", {16, 3, 3, 3}, 0.2), {{{3, 1, 1}, {3, 1, 1}}});
  x = max_pool(relu(add_bias(x, builder.parameter("bias", {16}, 0.1))), {{{3, 2, 1}, {3, 2, 1}}});
  builder.layer("block");
  const Tensor inner = conv(x, builder.parameter("weight", {16, 8, 3, 3}, 0.1), {{{3, 1, 1}, {3, 1, 1}}}, 2);
  const BatchNormTensors norm{builder.parameter("scale", {16}, 0.1, 1), builder.parameter("shift", {16}, 0.1),
                              builder.statistic("mean", {16}, 0), builder.statistic("variance", {16}, 1)};
  x = relu(add(x, batch_norm(inner, norm, 1e-5, 0.1)));
  builder.layer("head");
  x = dropout(flatten(avg_pool(x, {{{2, 2}, {2, 2}}})), 0.25, "head");
  x = linear(x, builder.parameter("weight", {kClasses, x.shape()[1]}, 0.1));
  builder.layer("loss");
  builder.loss(softmax_cross_entropy(x, builder.input("classes", {}, {.type = ElementType::Int32})));
}

/// A block like GPT-2's with padding, and then one like Llama's with packed documents and a window.
void small_transformer(Builder& builder) {
  const auto tokens = [&](const char* name) { return builder.input(name, {kPositions}, {.type = ElementType::Int32}); };
  const auto matrix = [&](const char* name, const Shape& shape) { return builder.parameter(name, shape, 0.15); };
  const auto gain = [&](const char* name) { return builder.parameter(name, {kFeatures}, 0.1, 1); };
  builder.layer("words");
  const Tensor table = matrix("table", {kWords, kFeatures});
  Tensor x = ops::embedding(tokens("ids"), table);

  builder.layer("first");
  Tensor normal = ops::layer_norm(x, gain("gain"), matrix("shift", {kFeatures}), 1e-5);
  const Tensors qkv = ops::unbind(ops::project(normal, matrix("qkv", {kFeatures, 3, kFeatures})), 2);
  const Tensor seen = ops::attention(qkv[0], qkv[1], qkv[2], {2, 2, true, {}, 0.1, "weights"}, tokens("mask"));
  x = add(x, dropout(linear(seen, matrix("out", {kFeatures, kFeatures})), 0.1, "branch"));
  normal = ops::layer_norm(x, gain("second_gain"), {}, 1e-5);
  const Tensor wide = ops::plus(linear(normal, matrix("up", {64, kFeatures})), matrix("bias", {64}));
  x = add(x, linear(ops::gelu_tanh(wide), matrix("down", {kFeatures, 64})));

  builder.layer("second");
  normal = ops::rms_norm(x, gain("gain"), 1e-5);
  const auto heads = [&](const char* name, int64_t count) {
    return linear(normal, matrix(name, {8 * count, kFeatures}));
  };
  const std::vector<double> frequencies = {1, 0.1, 0.01, 0.001};
  const Tensor q = ops::rotary(heads("q", 4), frequencies);
  const Tensor k = ops::rotary(heads("k", 2), frequencies);
  const Tensor v = heads("v", 2);
  x = add(x, ops::attention(q, k, v, {.heads = 4, .kv_heads = 2, .causal = true, .window = 6}, {}, tokens("segments")));
  x = ops::times(ops::silu(heads("gate", 4)), x);

  builder.layer("loss");
  const Tensor labels = tokens("labels");
  builder.loss(ops::head_losses(x, table, labels), labels);
}

/// Frozen weights in each of the forms that are widened as they are used.
void small_frozen_model(Builder& builder) {
  const auto tokens = [&](const char* name) { return builder.input(name, {kPositions}, {.type = ElementType::Int32}); };
  const auto frozen = [&](const char* name, int64_t rows, ElementType type) {
    return builder.declare(
        {.name = name, .shape = {rows, kFeatures}, .deviation = 0.15, .learned = false, .stored = type});
  };
  const StoredForm form = StoredForm::nf4(16);
  const Shape shape = {kFeatures, kFeatures / form.block(), form.block_words()};
  HostTensor matrix(Shape{kFeatures, kFeatures});
  Random(2).fill_normal(matrix.values, 0.15F);
  const auto words = std::make_shared<HostTensor>(shape);
  quantised_weights(matrix.values.data(), false, form)(shape, Box(shape),
                                                       {reinterpret_cast<std::byte*>(words->values.data()), form.type});

  builder.layer("model");
  const Tensor table = frozen("table", kWords, ElementType::Float16);
  Tensor x = linear(ops::embedding(tokens("ids"), table), builder.parameter("trained", {kFeatures, kFeatures}, 0.15));
  x = linear(x, frozen("halves", kFeatures, ElementType::BFloat16));
  const Tensor codes =
      builder.declare({.name = "codes", .shape = shape, .learned = false, .value = words, .stored = form.type});
  const Tensor labels = tokens("labels");
  builder.loss(ops::head_losses(linear(x, ops::from_nf4(codes, form.block())), table, labels), labels);
}

template <typename Value>
std::vector<int32_t> tabulate(int64_t count, Value value) {
  std::vector<int32_t> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<int32_t>(value(i));
  return values;
}

void check_model(const char* name, const ModelDefinition& model, const Recipe& recipe, const Inputs& inputs, int gpu,
                 const CudaSettings& settings, KernelFindings& findings) {
  constexpr size_t kMostLines = 4;
  const bool is_narrow = settings.precision == Precision::Bf16;
  const std::string subject = fmt::format("GPU {}, {} in {}", gpu, name, is_narrow ? "bf16" : "fp32");
  const ModelGraphs graphs(model, recipe, Mode::Training, is_narrow ? ElementType::BFloat16 : ElementType::Float32);
  Job alone;
  const HostInputs feed(inputs, graphs, Mode::Training, alone);
  try {
    const Verification found =
        verify_step(graphs, data_parallel_plan(*graphs.planned().graph, {}), make_cuda_backend({gpu}, settings),
                    {graphs.planned(), 1}, feed, kSamples, {1, 1, 0.01});
    for (size_t i = 0;
         i < std::min(kMostLines, found.differences.size()) && found.differences[i].error > found.tolerance; ++i) {
      findings.faults.push_back(fmt::format("{}: {} differs from the CPU's by {:.2g}, where {:.2g} is allowed", subject,
                                            found.differences[i].name, found.differences[i].error, found.tolerance));
    }
  } catch (const InputError& error) {
    findings.refusals.push_back(subject + ": " + error.what());
  } catch (const RunError& error) {
    findings.faults.push_back(subject + ": " + error.what());
  }
}

}  // namespace

KernelFindings check_kernels(int gpu, const CudaSettings& settings) {
  KernelFindings findings;
  const Random random(1);
  HostTensor images(Shape{kSamples, 3, kImageSize, kImageSize});
  random.fill_normal(images.values);
  const std::vector<int32_t> classes = tabulate(kSamples, [&](int64_t i) { return random.below(i, kClasses); });
  check_model("the convolutional network", small_convolutional_network, {.batch = kSamples},
              {{"images", images}, {"classes", {{kSamples}, classes}}}, gpu, settings, findings);

  const Shape rows = {kSamples, kPositions};
  // Half are one word, whose gradient is a long sum.
  const auto ids = tabulate(volume(rows), [&](int64_t i) { return i % 2 * random.below(i, kWords); });
  const auto labels = tabulate(volume(rows), [&](int64_t i) { return i % 5 == 0 ? -100 : (7 * i) % kWords; });
  const auto mask = tabulate(volume(rows), [](int64_t i) { return i % 500 >= 5; });
  const auto segments = tabulate(volume(rows), [](int64_t i) { return i / 9; });
  check_model(
      "the transformer", small_transformer, {.batch = kSamples, .clip_norm = 0.1, .optimizer = AdamW()},
      {{"ids", {rows, ids}}, {"labels", {rows, labels}}, {"mask", {rows, mask}}, {"segments", {rows, segments}}}, gpu,
      settings, findings);
  check_model("the model of frozen weights", small_frozen_model, {.batch = kSamples},
              {{"ids", {rows, ids}}, {"labels", {rows, labels}}}, gpu, settings, findings);
  return findings;
}

}  // namespace soybean
