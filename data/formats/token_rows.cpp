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
  explicit TokenRows(std::vector<TokenArrays> shards) : shards_(std::move(shards)) {
    for (const TokenArrays& shard : shards_) firsts_.push_back(firsts_.back() + shard.rows());
  }

  int64_t size() const override { return firsts_.back(); }
  std::string source() const override { return shards_.front().ids.source; }
  int64_t label(int64_t /*sample*/) const override { return 0; }

  std::string mark(int64_t sample) const override {
    const int64_t length = find(sample).second.size();
    std::vector<float> values(2 * length);
    read_field(sample, kTokensField, std::span(values).first(length));
    read_field(sample, kLabelsField, std::span(values).last(length));
    return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
  }

  /// A row is cut or padded to the length that is asked for.
  void read_field(int64_t sample, const std::string& name, std::span<float> values) const override {
    const auto [arrays, row] = find(sample);
    const bool is_labels = name == kLabelsField;
    const int64_t first = row.begin + (is_labels ? 1 : 0);
    const std::span own = values.first(std::min(std::ssize(values), row.size()) - (is_labels ? 1 : 0));
    std::ranges::fill(values, is_labels ? kIgnoredToken : 0);
    if (name == kMaskField) return arrays.mask ? arrays.mask->read(first, own) : void(std::ranges::fill(own, 1.0F));
    (is_labels && arrays.labels ? *arrays.labels : arrays.ids).read(first, own);
    if (!is_labels || arrays.labels || !arrays.mask) return;
    for (int64_t i = 0; i < std::ssize(own); ++i) own[i] = arrays.mask->at(first + i) != 0 ? own[i] : kIgnoredToken;
  }

 private:
  /// A sample's shard, and its elements there.
  std::pair<const TokenArrays&, Range> find(int64_t sample) const {
    const auto shard = std::ranges::upper_bound(firsts_, sample) - firsts_.begin() - 1;
    return {shards_[shard], shards_[shard].row(sample - firsts_[shard])};
  }

  std::vector<TokenArrays> shards_;
  /// Each shard's first sample, and then the count of all.
  std::vector<int64_t> firsts_ = {0};
};

/// Reads a row of `array` from element `first`, and throws unless each value is a whole number below `limit`, or is an
/// ignored label.
void check_row(const StoredArray& array, int64_t row, int64_t first, const char* noun, int64_t limit,
               std::vector<float>& values) {
  array.read(first, values);
  const bool may_ignore = std::string_view(noun) == "label";
  const auto bad = std::ranges::find_if_not(values, [&](float value) {
    return (value >= 0 && value < static_cast<float>(limit) && value == std::floor(value)) ||
           (may_ignore && value == kIgnoredToken);
  });
  if (bad == values.end()) return;
  const int64_t position = bad - values.begin();
  throw InputError("{}: row {} has the {} {} at position {}, which must be from 0 to {}{}", array.source, row, noun,
                   static_cast<double>(array.at(first + position)), position, limit - 1,
                   may_ignore  ? ", or -100 to be ignored"
                   : limit > 2 ? ", the model's vocabulary. Use the model's own tokenizer."
                               : "");
}

void check_shard(const TokenArrays& arrays, const DataRequest::Tokens& request, DataParts& parts) {
  const StoredArray& ids = arrays.ids;
  if (arrays.starts.empty() && (ids.shape.size() != 2 || ids.shape[0] < 1 || ids.shape[1] < 2))
    throw InputError("{} has shape {}, but must be [rows, tokens], with at least two tokens", ids.source,
                     to_string(ids.shape));
  for (const std::optional<StoredArray>* other : {&arrays.labels, &arrays.mask}) {
    if (*other && (*other)->shape != ids.shape)
      throw InputError("{} has shape {}, and {} has {}; they must be alike", (*other)->source,
                       to_string((*other)->shape), ids.source, to_string(ids.shape));
  }
  const int64_t most = request.context_is_given ? request.context : request.positions;
  std::vector<float> values;
  for (int64_t row = 0; row < arrays.rows(); ++row) {
    const Range elements = arrays.row(row);
    values.resize(elements.size());
    check_row(ids, row, elements.begin, "token", request.vocabulary, values);
    if (arrays.labels) check_row(*arrays.labels, row, elements.begin, "label", request.vocabulary, values);
    int64_t length = elements.size();
    if (arrays.mask) {
      check_row(*arrays.mask, row, elements.begin, "mask", 2, values);
      parts.is_padded = parts.is_padded || std::ranges::count(values, 0.0F) > 0;
      length = values.rend() - std::find(values.rbegin(), values.rend(), 1.0F);
    }
    if (length > most) {
      throw InputError("{}: row {} has {} tokens, and {}. Cut the rows shorter.", ids.source, row, length,
                       request.context_is_given ? fmt::format("--context is {}", most)
                                                : "the model has " + plural(most, "position"));
    }
    parts.row_length = std::max({parts.row_length, std::min(elements.size(), most), int64_t{2}});
  }
}

}  // namespace

std::unique_ptr<Dataset> make_token_rows(std::vector<TokenArrays> shards, const DataRequest::Tokens& request,
                                         DataParts& parts) {
  for (const TokenArrays& shard : shards) check_shard(shard, request, parts);
  auto rows = std::make_unique<TokenRows>(std::move(shards));
  std::vector<float> labels(parts.row_length);
  bool counts = false;
  for (int64_t row = 0; row < rows->size() && !counts; ++row) {
    rows->read_field(row, kLabelsField, labels);
    counts = std::ranges::max(labels) >= 0;
  }
  if (!counts) parts.warnings.push_back(fmt::format("every label in {} is ignored, so its loss is 0", rows->source()));
  return rows;
}

}  // namespace soybean
