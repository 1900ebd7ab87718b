#include "tests/support/samples.h"

#include <cmath>
#include <limits>
#include <numeric>
#include <set>

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "engine/runtime/weight_source.h"
#include "models/yaml/model_file.h"

namespace soybean {

HostTensor gaussian(const Shape& shape, uint64_t seed) {
  HostTensor tensor(shape);
  Random(seed).fill_normal(tensor.values);
  return tensor;
}

StoredSample::StoredSample(const Shape& shape, ElementType type, uint64_t seed)
    : form(type == ElementType::Int32 ? StoredForm::nf4(std::gcd(shape[1], 64)) : StoredForm{type}),
      stored(form.is_nf4() ? Shape{shape[0], shape[1] / form.block(), form.block_words()} : shape),
      values(gaussian(shape, seed)) {
  for (float& value : values.values) value /= std::sqrt(static_cast<float>(shape[1]));
  const WeightSource source =
      form.is_nf4() ? quantised_weights(values.values.data(), false, form) : plain_weights(values.values.data());
  source(stored.shape, Box(stored.shape), {reinterpret_cast<std::byte*>(stored.values.data()), type});
  for (int64_t i = 0; i < volume(shape); ++i) values.values[i] = form.value(stored.values.data(), i);
}

double relative_error(const std::vector<float>& found, const std::vector<double>& expected) {
  SOYBEAN_ASSERT(found.size() == expected.size());
  double gap = 0;
  double size = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    gap += (found[i] - expected[i]) * (found[i] - expected[i]);
    size += expected[i] * expected[i];
  }
  if (std::isnan(gap)) return std::numeric_limits<double>::infinity();
  return gap == 0 ? 0 : std::sqrt(gap / size);
}

Model model_from(const std::string& yaml) { return read_model(parse_yaml(yaml, "net.yaml")); }

Model built_in_model(const std::string& name) { return read_model(open_model_file(name)); }

Model random_model(uint64_t seed, int depth) {
  const Random random(seed);
  uint64_t draws = 0;
  const auto from = [&](int64_t least, int64_t most) { return least + random.below(draws++, most - least + 1); };
  const int64_t image_layers = from(0, depth - 1);
  std::string yaml = fmt::format("train: {{batch: {}}}\n", from(1, 9));
  if (image_layers == 0) {
    yaml += fmt::format("input: [{}]\nlayers:\n", from(1, 40));
  } else {
    const std::array<int64_t, 3> input = {from(1, 6), from(3, 12), from(3, 12)};
    yaml += fmt::format("input: [{}, {}, {}]\nlayers:\n", input[0], input[1], input[2]);
  }
  for (int64_t layer = 0; layer < depth; ++layer) {
    const std::array<int64_t, 4> pick = {from(0, 3), from(1, 12), from(0, 2), from(1, 2)};
    const std::string window = fmt::format("kernel: {}, padding: {}, stride: {}", 2 * pick[2] + 1, pick[2], pick[3]);
    if (layer >= image_layers) {
      if (layer > 0 && layer == image_layers) yaml += "- {type: flatten}\n";
      yaml += fmt::format("- {{type: linear, out: {}, bias: {}}}\n", 3 * pick[1], pick[0] == 0);
    } else if (layer == 0 || pick[0] < 2) {
      yaml += fmt::format("- {{type: conv, out: {}, {}, bias: {}}}\n", pick[1], window, pick[0] == 0);
    } else {
      yaml += pick[0] == 2 ? fmt::format("- {{type: avg_pool, {}}}\n", window) : "- {type: lrn, size: 3}\n";
    }
  }
  return model_from(yaml);
}

Model random_branched_model(uint64_t seed, int depth) {
  const Random random = Random(seed).fork("branches");
  uint64_t draws = 0;
  const auto below = [&](int64_t count) { return random.below(draws++, count); };
  const std::array<int64_t, 4> size = {2 + below(5), 1 + below(5), 2 + below(5), 2 + below(5)};
  const std::string conv = fmt::format("type: conv, out: {}, bias: false, kernel: ", size[1]);
  // A batch norm cancels a filter of one weight, whose gradient is then only rounding. So the input has several
  // channels.
  std::string yaml = fmt::format("train: {{batch: {}}}\ninit: kaiming\ninput: [{}, {}, {}]\nlayers:\n- {{{} 1}}\n",
                                 size[0], size[1] + 1, size[2], size[3], conv);
  const std::array<std::string, 6> kinds = {"type: add",        "type: multiply", conv + "3, padding: 1",
                                            "type: batch_norm", "type: relu",     "type: tanh"};
  std::set<std::string> unread = {"0"};
  for (int layer = 1; layer < depth; ++layer) {
    const int64_t kind = below(std::ssize(kinds));
    std::vector<std::string> from;
    while (std::ssize(from) < (kind < 2 ? 2 : 1))
      unread.erase(from.emplace_back(std::to_string(below(2) == 0 ? layer - 1 : below(layer))));
    yaml += fmt::format("- {{{}, from: [{}]}}\n", kinds[kind], fmt::join(from, ", "));
    unread.insert(std::to_string(layer));
  }
  if (unread.size() > 1) yaml += fmt::format("- {{type: concat, from: [{}]}}\n", fmt::join(unread, ", "));
  return model_from(yaml + "- {type: flatten}\n");
}

std::unique_ptr<Dataset> gaussian_data(const Shape& sample, int64_t classes, int64_t size, float noise) {
  class FirstSamples final : public Dataset {
   public:
    FirstSamples(std::unique_ptr<Dataset> all, int64_t count, float jitter)
        : all_(std::move(all)), count_(count), jitter_(jitter) {}
    int64_t size() const override { return count_; }
    std::string source() const override { return all_->source(); }
    int64_t label(int64_t index) const override { return all_->label(index); }
    void read(int64_t index, const Box& box, const std::optional<Random>& augmentation, float* tile) const override {
      all_->read(index, box, augmentation, tile);
      for (int64_t i = 0; i < box.volume(); ++i) tile[i] += jitter_ * (2 * Random(index).uniform(i) - 1);
    }

   private:
    std::unique_ptr<Dataset> all_;
    int64_t count_;
    float jitter_;
  };
  return std::make_unique<FirstSamples>(make_synthetic_data(sample, classes, 5), size, noise);
}

}  // namespace soybean
