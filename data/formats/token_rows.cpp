#include "data/formats/token_rows.h"

#include <algorithm>
#include <cmath>

#include "data/fields.h"
#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {

namespace {

constexpr float kIgnoredToken = -100;

class TokenRows final : public Dataset {
 public:
  explicit TokenRows(TokenArrays arrays) : arrays_(std::move(arrays)), length_(arrays_.ids.shape[1]) {}

  int64_t size() const override { return arrays_.ids.shape[0]; }
  std::string source() const override { return arrays_.ids.source; }
  int64_t label(int64_t /*sample*/) const override { return 0; }

  std::string mark(int64_t sample) const override {
    std::vector<float> values(2 * length_);
    read_field(sample, kTokensField, std::span(values).first(length_));
    read_field(sample, kLabelsField, std::span(values).last(length_));
    return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
  }

  /// A row is cut or padded to the length that is asked for.
  void read_field(int64_t sample, const std::string& name, std::span<float> values) const override {
    const bool is_labels = name == kLabelsField;
    const int64_t first = sample * length_ + (is_labels ? 1 : 0);
    const std::span own = values.first(std::min(std::ssize(values), length_) - (is_labels ? 1 : 0));
    std::ranges::fill(values, is_labels ? kIgnoredToken : 0);
    if (name == kMaskField) return arrays_.mask ? arrays_.mask->read(first, own) : void(std::ranges::fill(own, 1.0F));
    (is_labels && arrays_.labels ? *arrays_.labels : arrays_.ids).read(first, own);
    if (!is_labels || arrays_.labels || !arrays_.mask) return;
    for (int64_t i = 0; i < std::ssize(own); ++i) own[i] = arrays_.mask->at(first + i) != 0 ? own[i] : kIgnoredToken;
  }

 private:
  TokenArrays arrays_;
  int64_t length_;
};

/// Throws unless every value of `array` in a row is a whole number below `limit`, or may be and is ignored.
void check_row(const StoredArray& array, int64_t row, const char* noun, int64_t limit, std::vector<float>& values) {
  array.read(row * std::ssize(values), values);
  const bool may_ignore = std::string_view(noun) == "label";
  const auto bad = std::ranges::find_if_not(values, [&](float value) {
    return (value >= 0 && value < static_cast<float>(limit) && value == std::floor(value)) ||
           (may_ignore && value == kIgnoredToken);
  });
  if (bad == values.end()) return;
  const int64_t position = bad - values.begin();
  throw InputError("{}: row {} has the {} {} at position {}, which must be from 0 to {}{}", array.source, row, noun,
                   static_cast<double>(array.at(row * std::ssize(values) + position)), position, limit - 1,
                   may_ignore  ? ", or -100 to be ignored"
                   : limit > 2 ? ", the model's vocabulary. Use the model's own tokenizer."
                               : "");
}

}  // namespace

std::unique_ptr<Dataset> make_token_rows(TokenArrays arrays, const DataRequest::Tokens& request, DataParts& parts) {
  const StoredArray& ids = arrays.ids;
  if (ids.shape.size() != 2 || ids.shape[0] < 1 || ids.shape[1] < 2)
    throw InputError("{} has shape {}, but must be [rows, tokens], with at least two tokens", ids.source,
                     to_string(ids.shape));
  for (const std::optional<StoredArray>* other : {&arrays.labels, &arrays.mask}) {
    if (*other && (*other)->shape != ids.shape)
      throw InputError("{} has shape {}, and {} has {}; they must be alike", (*other)->source,
                       to_string((*other)->shape), ids.source, to_string(ids.shape));
  }
  const int64_t most = request.context_is_given ? request.context : request.positions;
  std::vector<float> values(ids.shape[1]);
  for (int64_t row = 0; row < ids.shape[0]; ++row) {
    check_row(ids, row, "token", request.vocabulary, values);
    if (arrays.labels) check_row(*arrays.labels, row, "label", request.vocabulary, values);
    int64_t length = std::ssize(values);
    if (arrays.mask) {
      check_row(*arrays.mask, row, "mask", 2, values);
      parts.is_padded = parts.is_padded || std::ranges::count(values, 0.0F) > 0;
      length = values.rend() - std::find(values.rbegin(), values.rend(), 1.0F);
    }
    if (length > most) {
      throw InputError("{}: row {} has {} tokens, and {}. Cut the rows shorter.", ids.source, row, length,
                       request.context_is_given ? fmt::format("--context is {}", most)
                                                : "the model has " + plural(most, "position"));
    }
  }
  parts.row_length = std::max(parts.row_length, std::min(ids.shape[1], most));
  auto rows = std::make_unique<TokenRows>(std::move(arrays));
  bool counts = false;
  for (int64_t row = 0; row < rows->size() && !counts; ++row) {
    rows->read_field(row, kLabelsField, values);
    counts = std::ranges::max(values) >= 0;
  }
  if (!counts) parts.warnings.push_back(fmt::format("every label in {} is ignored, so its loss is 0", rows->source()));
  return rows;
}

}  // namespace soybean
