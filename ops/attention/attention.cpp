#include "ops/attention/attention.h"

#include <cmath>

#include "engine/core/error.h"
#include "engine/program/fuse.h"
#include "ops/attention/extras.h"

namespace soybean::ops {

namespace {

/// Whether `kernel` has that form along the last dimension but one of `whole`, which has three parts there.
bool has_three_parts(const Compute& kernel, Form::Kind kind, const Box& whole) {
  const auto* op = dynamic_cast<const FormedOp*>(kernel.op.get());
  return op != nullptr && op->form().kind == kind && whole.rank() == 4 && op->form().dims == std::vector{2} &&
         whole.size(2) == 3;
}

template <typename T>
bool starts_with(const std::vector<T>& all, const std::vector<T>& first) {
  return all.size() >= first.size() && std::equal(first.begin(), first.end(), all.begin());
}

class Attention final : public AttentionOp, public JoiningOp {
 public:
  /// `seen` is the share of the scores that is computed.
  Attention(AttentionKind kind, double seen) : kind_(std::move(kind)), seen_(seen) {}

  const AttentionKind& kind() const override { return kind_; }
  std::string name() const override { return kind_.is_gradient ? "attention gradients" : "attention"; }

  Signature signature() const override {
    Signature signature(fmt::format(
        "q[n,t,(g,r,d)], k[n,s,(g,d)], v[n,s,(g,d)]{}{}{}{}{} -> {}{}",
        kind_.is_gradient ? ", o[n,t,(g,r,d)], do[n,t,(g,r,d)], lse[n,(g,r),t]" : "",
        kind_.has_mask ? ", mask[n,s]" : "", kind_.has_segments ? ", segments[n,s]" : "",
        kind_.has_bias ? ", bias[n,(g,r),t,s]" : "", kind_.has_sinks ? ", sinks[(g,r)]" : "",
        kind_.is_gradient ? "dq[n,t,(g,r,d)], dk[n,s,(g,d)], dv[n,s,(g,d)]" : "o[n,t,(g,r,d)], lse[n,(g,r),t]",
        kind_.trains_bias ? ", dbias[n,(g,r),t,s]" : ""));
    if (kind_.has_bias) signature.type("bias", ElementType::Float32).order("bias", StorageOrder::RowMajor);
    if (kind_.trains_bias) signature.type("dbias", ElementType::Float32).order("dbias", StorageOrder::RowMajor);
    if (kind_.has_sinks) signature.type("sinks", ElementType::Float32);
    if (kind_.has_mask) signature.type("mask", ElementType::Int32);
    if (kind_.has_segments) signature.type("segments", ElementType::Int32);
    const AttentionSettings& settings = kind_.settings;
    signature.extent("g", settings.kv_heads).extent("r", settings.heads / settings.kv_heads).whole("s");
    signature.role("t", IndexRole::Sequence).role("g", IndexRole::Head);
    const double products = kind_.is_gradient ? 5 : 2;
    return signature.type("lse", ElementType::Float32).product().flops(2 * products * seen_);
  }

  Tensors gradient(const GradientArgs& args) const override {
    const auto [q, k, v] = args.inputs<3>();
    Tensors inputs = {q, k, v, args.output(0), args.dy(0), args.output(1)};
    const size_t own = signature().inputs().size() - (kind_.has_sinks ? 1 : 0);
    for (size_t i = 3; i < own; ++i) inputs.push_back(input_of(args.output(), i));
    AttentionKind kind = kind_;
    kind.is_gradient = true;
    kind.has_sinks = false;
    kind.trains_bias = kind.has_bias && args.wants(3);
    Tensors gradients = q.graph().apply(std::make_shared<Attention>(kind, seen_), inputs);
    gradients.resize(own);
    if (!kind_.has_sinks) return gradients;
    const Tensor sinks = input_of(args.output(), own);
    gradients.push_back(args.wants(own) ? sink_gradient(args.output(0), args.output(1), sinks, args.dy(0)) : Tensor());
    return gradients;
  }

  Work work(const Tile& tile, double flops, DeviceKind kind) const override {
    Work own = Op::work(tile, flops, kind);
    own.workspace = kind == DeviceKind::Gpu ? AttentionTile(kind_, tile).workspace_on_gpu(tile.type) : 0;
    return own.of_kind(Work::Kind::Attention);
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    std::unique_ptr<Kernel> plain =
        through_float32(attention_on_cpu({kind_, tile}), tile, kind_.typed_inputs(), kind_.typed_outputs());
    return kind_.has_sinks ? with_sinks(std::move(plain), {kind_, tile}, tile, Loops()) : std::move(plain);
  }

#ifdef SOYBEAN_WITH_CUDA
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& context) const override {
    if (!kind_.has_sinks) return attention_on_gpu({kind_, tile}, tile, context);
    Tile plain = tile;
    plain.inputs.pop_back();
    return with_sinks(attention_on_gpu({kind_, plain}, plain, context), {kind_, tile}, tile, Loops(&context));
  }
#endif

  /// q, k and v are read where one product left them.
  std::optional<Compute> bypass(const Compute& earlier, const Compute& later) const override {
    if (later.op.get() != this || !has_three_parts(earlier, Form::Kind::Unbind, earlier.tile.inputs[0]) ||
        !starts_with(later.inputs, earlier.outputs) || !starts_with(later.tile.inputs, earlier.tile.outputs))
      return std::nullopt;
    Compute direct = later;
    direct.op = with(&AttentionKind::qkv_is_one);
    const auto replace_three = [](auto& list, const auto& one) {
      list.erase(list.begin(), list.begin() + 2);
      list.front() = one.front();
    };
    replace_three(direct.inputs, earlier.inputs);
    replace_three(direct.tile.inputs, earlier.tile.inputs);
    replace_three(direct.tile.input_shapes, earlier.tile.input_shapes);
    return direct;
  }

  /// Their gradients are written where that product's gradients read them.
  std::optional<Compute> join(const Compute& earlier, const Compute& later, bool only_reader) const override {
    if (earlier.op.get() != this || !only_reader || !kind_.is_gradient ||
        !has_three_parts(later, Form::Kind::Stack, later.tile.outputs[0]) || later.inputs != earlier.outputs ||
        later.tile.inputs != earlier.tile.outputs)
      return std::nullopt;
    Compute both = earlier;
    both.op = with(&AttentionKind::gradients_are_one);
    both.outputs = later.outputs;
    both.tile.outputs = later.tile.outputs;
    both.in_place.clear();
    return both;
  }

 private:
  std::shared_ptr<const Op> with(bool AttentionKind::*flag) const {
    AttentionKind kind = kind_;
    kind.*flag = true;
    return std::make_shared<Attention>(kind, seen_);
  }

  AttentionKind kind_;
  double seen_;
};

}  // namespace

Tensor attention(Tensor q, Tensor k, Tensor v, const AttentionSettings& settings, Tensor mask, Tensor segments,
                 Tensor bias, Tensor sinks) {
  AttentionSettings own = settings;
  if (own.kv_heads == 0) own.kv_heads = own.heads;
  const Shape shape = q.shape();
  if (shape.size() != 3 || k.shape().size() != 3 || own.heads < 1 || own.kv_heads < 1 ||
      own.heads % own.kv_heads != 0 || shape[2] % own.heads != 0)
    throw InputError("attention: queries of shape {} and keys of shape {} cannot have {} heads, with {} for the keys",
                     to_string(shape), to_string(k.shape()), own.heads, own.kv_heads);
  if (!(own.dropout >= 0 && own.dropout <= 1))
    throw InputError("attention: its dropout must be from 0 to 1, not {}", own.dropout);
  if (own.window < 0) throw InputError("attention: its window must be positive, or 0 for none, not {}", own.window);
  const int64_t keys = k.shape()[1];
  if (segments && shape[1] != keys)
    throw InputError("attention: segments need as many queries as keys, but there are {} and {}", shape[1], keys);
  if (!own.scale) own.scale = std::sqrt(static_cast<double>(own.heads) / static_cast<double>(shape[2]));
  if (!(own.cap >= 0)) throw InputError("attention: its cap must be positive, or 0 for none, not {}", own.cap);
  if (bias && (mask || segments || sinks || own.cap > 0 || *own.scale == 0))
    throw InputError("attention: a bias goes with no mask, segments, sinks or cap, and with no scale of 0");

  Tensors inputs = {q, k, v};
  for (const Tensor more : {mask, segments, bias, sinks}) {
    if (more) inputs.push_back(more);
  }
  const double near =
      own.window > 0 ? std::min(2 * static_cast<double>(own.window) / static_cast<double>(keys), 1.0) : 1;
  const AttentionKind kind{own,
                           false,
                           static_cast<bool>(mask),
                           static_cast<bool>(segments),
                           static_cast<bool>(bias),
                           static_cast<bool>(sinks)};
  return q.graph().apply(std::make_shared<Attention>(kind, own.causal ? near / 2 : near), inputs).front();
}

}  // namespace soybean::ops
