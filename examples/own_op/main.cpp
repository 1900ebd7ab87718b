// Trains a small network that ends in an op of our own, on one worker and then tiled over four in several ways. Every
// way must give the same loss.

#include <cmath>
#include <cstdio>
#include <random>

#include "nearness.h"

namespace {

constexpr int64_t kBatch = 16;
constexpr int64_t kFeatures = 32;
constexpr int64_t kHidden = 256;
constexpr int64_t kClasses = 8;

soybean::Tensor forward(soybean::Tensor samples, soybean::Builder& builder) {
  builder.layer("hidden");
  const soybean::Tensor hidden =
      soybean::tanh(soybean::linear(samples, builder.parameter("weight", {kHidden, kFeatures}, 0.05)));
  builder.layer("classes");
  return soybean::apply_op<Nearness>({hidden, builder.parameter("prototypes", {kClasses, kHidden}, 0.01)});
}

/// Returns the last loss. Each sample is noise, raised in the feature of its class.
double train(int workers, const char* strategy) {
  soybean::Trainer trainer(forward,
                           {.input = {kFeatures}, .batch = kBatch, .cpu_workers = workers, .strategy = strategy});
  std::mt19937 random(1);
  std::normal_distribution<float> noise(0, 0.5F);
  soybean::HostTensor samples({kBatch, kFeatures});
  std::vector<int64_t> labels(kBatch);
  soybean::StepSummary last;
  for (int step = 0; step < 50; ++step) {
    for (float& value : samples.values) value = noise(random);
    for (int64_t n = 0; n < kBatch; ++n) {
      labels[n] = static_cast<int64_t>(random() % kClasses);
      samples.values[n * kFeatures + labels[n]] += 3;
    }
    last = trainer.step(samples, labels, 0.05);
  }
  for (const auto& entry : trainer.plan().ops) {
    if (entry.op != "nearness") continue;
    std::printf("%d x %-8s  loss %.5f  %7lld bytes a step  nearness: %s\n", workers, strategy, last.loss,
                static_cast<long long>(last.bytes_sent), entry.split.c_str());
  }
  return last.loss;
}

}  // namespace

int main() {
  const double alone = train(1, "auto");
  bool good = alone < std::log(kClasses) / 4;
  for (const char* strategy : {"auto", "data", "model", "random:1"})
    good = std::abs(train(4, strategy) - alone) < 1e-4 && good;
  std::puts(good ? "Every plan learnt, and gave the loss of one worker." : "The losses differ, or did not fall.");
  return good ? 0 : 1;
}
