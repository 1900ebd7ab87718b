#include "data/fields.h"

#include <algorithm>

namespace soybean {

namespace {

class RandomFields final : public DataView {
 public:
  RandomFields(std::unique_ptr<Dataset> data, std::vector<Field> fields, uint64_t seed)
      : DataView(std::move(data)), fields_(std::move(fields)), random_(Random(seed).fork("fields")) {}

  void read_field(int64_t sample, const std::string& name, std::span<float> values) const override {
    const Field& field = fields_.at(std::ranges::find(fields_, name, &Field::name) - fields_.begin());
    const Random random = random_.fork(name).fork(sample);
    if (!field.is_whole) return random.fill_normal(values);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = field.limit > 0 ? static_cast<float>(random.below(i, field.limit)) : 1;
  }

 private:
  std::vector<Field> fields_;
  Random random_;
};

}  // namespace

std::unique_ptr<Dataset> with_random_fields(std::unique_ptr<Dataset> data, std::vector<Field> fields, uint64_t seed) {
  return std::make_unique<RandomFields>(std::move(data), std::move(fields), seed);
}

}  // namespace soybean
