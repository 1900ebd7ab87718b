#include "ops/attention/attention_tile.h"

namespace soybean {

AttentionTile::AttentionTile(const AttentionKind& kind, const Tile& tile)
    : AttentionKind(kind),
      samples(tile.inputs[0][0]),
      queries(tile.inputs[0][1]),
      all_queries(tile.input_shapes[0][1]),
      width(tile.input_shapes[0].back() / kind.settings.heads),
      repeats(kind.settings.heads / kind.settings.kv_heads) {
  const Box& k = tile.inputs[qkv_is_one ? 0 : 1];
  keys = k.size(1);
  groups = {k[k.rank() - 1].begin / width, k[k.rank() - 1].end / width};
}

AttentionTile::Named AttentionTile::name(const Operands& operands, ElementType type) const {
  int input = 0;
  int output = 0;
  const auto next = [&](bool is_output) {
    return is_output ? operands.output(output++, type)
                     : ElementPointer(const_cast<std::byte*>(operands.input<std::byte>(input++)), type);
  };
  const auto take_three = [&](bool is_output, bool is_one, Tokens& q, Tokens& k, Tokens& v) {
    q = {next(is_output), queries.size(), query_stride(is_one)};
    k = {is_one ? q.first + heads() * width : next(is_output), keys, key_stride(is_one)};
    v = {is_one ? k.first + heads() * width : next(is_output), keys, key_stride(is_one)};
  };
  Named named;
  take_three(false, qkv_is_one, named.q, named.k, named.v);
  named.o = {next(!is_gradient), queries.size(), query_stride(false)};
  if (is_gradient) named.dy = {next(false), queries.size(), query_stride(false)};
  named.lse = next(!is_gradient).as<float>();
  if (is_gradient) take_three(true, gradients_are_one, named.dq, named.dk, named.dv);
  if (has_mask) named.mask = operands.inputs[input++];
  if (has_segments) named.segments = operands.inputs[input++];
  if (has_bias) named.bias = operands.inputs[input];
  if (trains_bias) named.dbias = operands.outputs[output];
  return named;
}

Range AttentionTile::keys_near(Range positions) const {
  return {std::clamp<int64_t>(positions.begin - behind(), 0, keys - 1), std::min(positions.end + ahead(), keys)};
}

ScoreRows AttentionTile::rows(int64_t first_sample, Range some_heads, Range positions, int64_t first_key) const {
  return {.queries = Divisor(positions.size()),
          .heads = Divisor(some_heads.size()),
          .first = {first_sample, some_heads.begin, positions.begin},
          .first_key = static_cast<int32_t>(first_key),
          .behind = static_cast<int32_t>(behind()),
          .ahead = static_cast<int32_t>(ahead()),
          .keys = keys,
          .tile_heads = heads(),
          .tile_queries = queries.size(),
          .tile_start = queries.begin};
}

ScoreBlock AttentionTile::scores(const ScoreRows& rows, int64_t label_step) const {
  const auto scale = static_cast<float>(settings.scale.value());
  // ScoreExtras scales the products itself.
  const bool is_scaled = has_bias || settings.cap > 0;
  return {rows, is_scaled ? 1 : scale, label_step, scale, settings.cap > 0 ? static_cast<float>(1 / settings.cap) : 0};
}

WeightDraws AttentionTile::draws() const {
  const int64_t area = all_queries * keys;
  return {static_cast<float>(settings.dropout),
          settings.dropout < 1 ? static_cast<float>(1 / (1 - settings.dropout)) : 0,
          Random::hash(settings.key),
          (samples.begin * settings.heads + groups.begin * repeats) * area,
          settings.heads * area,
          area};
}

int64_t AttentionTile::workspace_on_gpu(ElementType type) const {
  constexpr int64_t kBuffers = 13;
  const int64_t rows = heads() * std::min(queries.size(), kMostQueriesOnGpu);
  const int64_t padded = round_up(keys, 8);
  // The scores, the keys and the values are there in the tile's type and in float32, and a block's queries three times.
  const int64_t each = 2 * (element_bytes(type) + kElementBytes) * (rows * padded + keys * key_stride(false)) +
                       3 * rows * width * element_bytes(type) + (rows + padded) * kElementBytes;
  return std::min(samples.size() * each + kBuffers * kAlignment, kAttentionWorkspaceBytes);
}

}  // namespace soybean
