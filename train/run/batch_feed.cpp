#include "train/run/batch_feed.h"

#include "engine/core/host_tensor.h"
#include "engine/core/parallel.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

/// Adds `share` of a sample's targets: its own, or else its label as one number or as one among zeros.
void add_targets(const Dataset& data, int64_t sample, float share, std::vector<float>& targets) {
  if (const std::span<const float> own = data.target(sample); !own.empty()) {
    for (size_t i = 0; i < own.size(); ++i) targets[i] += share * own[i];
  } else if (targets.size() == 1) {
    targets[0] += share * static_cast<float>(data.label(sample));
  } else {
    targets[data.label(sample)] += share;
  }
}

void read_targets(const TargetRule& rule, const Batch& batch, const Box& box, float* tile) {
  Box one = box;
  one[0] = {0, 1};
  Shape shape = rule.shape;
  shape.insert(shape.begin(), 1);
  const Loss& loss = rule.loss;
  const double spread = loss.label_smoothing / static_cast<double>(shape[1]);
  parallel_for(box.size(0), volume(shape), [&](Range part) {
    HostTensor targets(shape);
    for (int64_t i = part.begin; i < part.end; ++i) {
      const Blend blend = batch.blend(box[0].begin + i);
      std::ranges::fill(targets.values, 0.0F);
      add_targets(batch.data(), blend.sample, blend.share, targets.values);
      add_targets(batch.data(), blend.partner, 1 - blend.share, targets.values);
      for (int64_t k = box[1].begin; k < box[1].end && loss.kind == Loss::Kind::CrossEntropy; ++k) {
        const double weight = loss.class_weights.empty() ? 1 : loss.class_weights[k] * rule.scale;
        targets.values[k] = static_cast<float>(weight * ((1 - loss.label_smoothing) * targets.values[k] + spread));
      }
      targets.read_tile(one, tile + i * one.volume());
    }
  });
}

}  // namespace

TargetRule::TargetRule(const Graph& graph, Loss rule) : loss(std::move(rule)) {
  for (const int id : graph.tensors_of(TensorKind::Input)) {
    const TensorInfo& input = graph.tensor(id);
    const Shape sample(input.shape.begin() + 1, input.shape.end());
    if (input.name == kTargetsInput) {
      shape = sample;
    } else if (input.name != kSamplesInput && (input.name != kLabelsInput || !sample.empty())) {
      fields[input.name] = sample;
    }
  }
  if (loss.class_weights.empty() || std::ssize(loss.class_weights) == shape.at(0)) return;
  throw InputError("train.loss.class_weights has {}, and the model {} classes; give one for each",
                   plural(std::ssize(loss.class_weights), "weight"), shape[0]);
}

TargetRule TargetRule::normalised(const Batch& batch, int64_t samples) const {
  TargetRule rule = *this;
  if (loss.class_weights.empty()) return rule;
  const auto weight_of = [&](int64_t sample) { return loss.class_weights[batch.data().label(sample)]; };
  double sum = 0;
  for (int64_t i = 0; i < samples; ++i) {
    const Blend blend = batch.blend(i);
    sum += blend.share * weight_of(blend.sample) + (1 - blend.share) * weight_of(blend.partner);
  }
  // PyTorch gives NaN for a batch whose classes all weigh nothing.
  rule.scale = sum > 0 ? static_cast<double>(samples) / sum : 0;
  return rule;
}

void BatchFeed::fill(const std::string& name, const Box& box, ElementPointer tile) const {
  if (rule_.fields.contains(name)) return batch_.batch().read_field(name, rule_.fields.at(name), box, tile);
  if (name == kLabelsInput) return batch_.batch().read_labels(box[0], tile.as<int32_t>());
  if (name == kTargetsInput) return read_targets(rule_, batch_.batch(), box, tile.as<float>());
  SOYBEAN_ASSERT(name == kSamplesInput);
  const StorageOrder loaded = unmarked_order(box.rank());
  if (box.order() == loaded) return batch_.read_samples(box, tile);
  // Images are loaded channels-last, and this tile's reader wants them row-major.
  std::vector<float> values(box.volume());
  batch_.read_samples(box.in_order(loaded), values.data());
  copy_from_tile(box.shape(), tile.as<float>(), Box(box.shape(), loaded), values.data());
}

}  // namespace soybean
