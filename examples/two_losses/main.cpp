// Usage: [mpirun -n RANKS] two_losses DEVICES STEPS CHECKPOINT
//
// Learns the class of a short video clip and, beside that, a number for it, from the clip and some readings. It trains
// up to step STEPS, going on from CHECKPOINT if that exists, and prints each step's loss. The losses are the same on
// any devices and ranks, however often it is stopped.

#include <soybean/session.h>

#include <cstdio>
#include <random>
#include <string>

using namespace soybean;

namespace {

constexpr int64_t kBatch = 7;
constexpr int64_t kClasses = 4;
constexpr int64_t kFrames = 4;
constexpr int64_t kFramePixels = int64_t{3} * 5 * 2;
constexpr int64_t kReadings = 6;
constexpr int64_t kHidden = 48;

void model(Builder& builder) {
  const Tensor clips =
      builder.input("clips", {kFrames, 3, 5, 2}, {.type = ElementType::UInt8, .roles = {IndexRole::Sequence}});
  const Tensor readings = builder.input("readings", {kReadings});

  builder.layer("frames");
  Tensor frames = scale(cast(clips, ElementType::Float32), 1.0 / 255);
  frames = tanh(add_bias(frames, builder.parameter("bias", {kFrames}, 0, -0.5)));
  builder.layer("hidden");
  const Tensor weight = builder.parameter("weight", {kHidden, kFrames * kFramePixels + kReadings}, 0.1);
  Tensor hidden = tanh(linear(concat({flatten(frames), readings}), weight));
  if (builder.training()) hidden = dropout(hidden, 0.1, "hidden");

  builder.layer("classes");
  const Tensor scores = linear(hidden, builder.parameter("weight", {kClasses, kHidden}, 0.1));
  builder.result("scores", scores);
  builder.layer("number");
  const Tensor number = linear(hidden, builder.parameter("weight", {1, kHidden}, 0.1));
  if (builder.predicting()) return;

  builder.layer("loss");
  const Tensor class_loss = softmax_cross_entropy(scores, builder.input("labels", {}, {.type = ElementType::Int32}));
  const Tensor error = add(number, scale(builder.input("targets", {1}), -1));
  builder.loss(add(scale(class_loss, 0.75), scale(mean(multiply(error, error)), 0.25)));
}

/// A clip's class is its bright frame, and its number is the first reading. Each step has its own, on every rank alike.
struct Clips {
  std::vector<uint8_t> pixels;
  std::vector<int32_t> labels;
  HostTensor readings{{kBatch, kReadings}};
  HostTensor targets{{kBatch, 1}};

  explicit Clips(int64_t step) {
    std::mt19937 random(step);
    for (float& value : readings.values) value = static_cast<float>(random() % 200) / 100 - 1;
    for (int64_t n = 0; n < kBatch; ++n) {
      labels.push_back(static_cast<int32_t>(random() % kClasses));
      targets.values[n] = readings.values[n * kReadings];
      for (int64_t i = 0; i < kFrames * kFramePixels; ++i)
        pixels.push_back(random() % 128 + (i / kFramePixels == labels.back() ? 128 : 0));
    }
  }

  Inputs inputs() const {
    return {{"clips", TensorView({kBatch, kFrames, 3, 5, 2}, pixels)},
            {"readings", readings},
            {"labels", TensorView({kBatch}, labels)},
            {"targets", targets}};
  }
};

void train(const char* devices, int64_t steps, const std::filesystem::path& checkpoint) {
  Session session(model,
                  {.recipe = {.batch = kBatch, .microbatches = 2, .clip_norm = 1, .optimizer = Sgd{.momentum = 0.9}},
                   .devices = {devices}});
  if (exists(checkpoint)) session.resume(checkpoint);
  if (!session.verify(Clips(0).inputs(), 0.05).passed()) throw RunError("the plan does not give one worker's step");
  while (session.steps() < steps) {
    const StepOutput output = session.step(Clips(session.steps()).inputs(), 0.05);
    if (session.rank() > 0) continue;
    fmt::print("step {}  loss {:.6f}  norm {:.6f}  bytes {} of {}\n", session.steps(), output.loss,
               output.grad_norm.value_or(0), output.bytes_sent, session.plan().bytes_per_step);
  }
  session.save_checkpoint(checkpoint);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw InputError("usage: two_losses DEVICES STEPS CHECKPOINT");
  train(argv[1], std::stoll(argv[2]), argv[3]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
