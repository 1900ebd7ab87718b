#include "ops/experts/experts.h"

#include <numeric>

#include "engine/core/error.h"
#include "engine/graph/host_bound.h"
#include "ops/experts/experts_kernel.h"
#include "ops/kernels/form.h"
#include "ops/kernels/indexed.h"

namespace soybean::ops {
namespace {

/// The index `h` counts groups of hidden units, so that every operand splits where the others do.
class Experts final : public Op, public HostBound {
 public:
  Experts(const ExpertsKind& kind, const Tensors& inputs)
      : kind_(kind), rows_(plain_indices(inputs[0].shape().size() - 1)) {
    const ExpertsSettings& settings = kind.settings;
    const Graph& graph = inputs[0].graph();
    const Tensor up = inputs[kind.chosen_input() + 2];
    const Tensor down = inputs[kind.chosen_input() + 3];
    const Shape slots = inputs[kind.chosen_input()].shape();
    experts_ = down.shape()[0];
    reads_stored_ = graph.tensor(up.id()).stored == graph.tensor(down.id()).stored && settings.up_block == 0;
    // `kept` has a whole number of elements for each expert and group, and a group has whole blocks of NF4.
    const int64_t products = slots.back() * kind.pair();
    const int64_t largest = std::gcd<int64_t>(settings.hidden, 64);
    int64_t group = settings.up_block > 0 ? largest : 1;
    while (group < largest && products * group < 2 * experts_) group *= 2;
    groups_ = settings.hidden / group;
    kept_ = divide_up(products * group, experts_);
    const int64_t channels = inputs[0].shape().back();
    const int64_t own = (kind.pair() + 1) * settings.hidden * channels;
    const int64_t adapters =
        kind.ranks[0] * (channels + kind.pair() * settings.hidden) + kind.ranks[1] * (settings.hidden + channels);
    const int64_t each = own * (kind.trains_weights ? 2 : 1) + adapters * (kind.trains_adapters ? 2 : 1);
    flops_ = 2 * static_cast<double>(each) * static_cast<double>(volume(slots)) / points_of(signature(), inputs);
  }

  std::string name() const override { return kind_.is_gradient ? "experts gradients" : "experts"; }

  Signature signature() const override {
    const ExpertsSettings& settings = kind_.settings;
    const auto operand = [](std::string name, IndexNames dims, std::optional<ElementType> type = {}) {
      return Indexed{std::move(name), std::move(dims), StorageOrder::RowMajor, type};
    };
    const auto words = settings.up_block > 0 ? std::optional(ElementType::Int32) : std::nullopt;
    const std::string stored = words ? "stored_c" : "c";
    const Indexed x = operand("x", joined(rows_, {"c"}));
    const Indexed kept = operand("kept", joined(rows_, {"e", "(h,kept)"}));
    const Indexed gates = operand("gates", joined(rows_, {"choice"}), ElementType::Float32);
    const Indexed up = operand(
        "up", settings.transposed ? IndexNames{"e", "c", "part", "(h,up)"} : IndexNames{"e", "part", "(h,up)", stored},
        words);
    const Indexed down = operand(
        "down", settings.transposed ? IndexNames{"e", "(h,down)", stored} : IndexNames{"e", "c", "(h,down)"}, words);
    const Indexed bias = operand("bias", {"e", "part", "(h,bias)"}, ElementType::Float32);

    std::vector inputs = kind_.is_gradient ? std::vector{x, kept, x.named("dy")} : std::vector{x};
    inputs.insert(inputs.end(), {gates.named("chosen").typed(ElementType::Int32), gates, up, down});
    if (kind_.has_bias) inputs.push_back(bias);
    std::vector outputs =
        kind_.is_gradient ? std::vector{x.named("dx"), gates.named("dgates")} : std::vector{x.named("y"), kept};
    if (kind_.trains_weights) {
      outputs.push_back(up.named("dup").typed(ElementType::Float32));
      outputs.push_back(down.named("ddown").typed(ElementType::Float32));
    }
    if (kind_.trains_bias) outputs.push_back(bias.named("dbias"));
    const std::array factors = {
        operand("up_inner", {"e", "up_rank", "c"}), operand("up_outer", {"e", "up_rank", "part", "(h,up_outer)"}),
        operand("down_inner", {"e", "down_rank", "(h,down_inner)"}), operand("down_outer", {"e", "down_rank", "c"})};
    for (size_t i = 0; i < factors.size(); ++i) {
      if (kind_.ranks[i / 2] == 0) continue;
      inputs.push_back(factors[i]);
      if (kind_.trains_adapters) outputs.push_back(factors[i].named("d" + factors[i].name).typed(ElementType::Float32));
    }

    Signature signature = signature_of(inputs, outputs);
    signature.extent("h", groups_).extent("kept", kept_).whole("c").whole(stored).whole("choice").whole("part");
    if (kind_.ranks[0] > 0) signature.whole("up_rank");
    if (kind_.ranks[1] > 0) signature.whole("down_rank");
    if (reads_stored_) signature.as_stored("up").as_stored("down");
    return signature.role("h", IndexRole::Channel).product().flops(flops_);
  }

  Tensors gradient(const GradientArgs& args) const override {
    ExpertsKind kind = kind_;
    kind.is_gradient = true;
    kind.trains_weights = args.wants(3) || args.wants(4);
    kind.trains_bias = kind.has_bias && args.wants(5);
    const int first = kind_.adapter_input(0);
    const int count = static_cast<int>(signature().inputs().size());
    for (int i = first; i < count; ++i) kind.trains_adapters = kind.trains_adapters || args.wants(i);
    Tensors inputs = {input_of(args.output(), 0), args.output(1), args.dy()};
    for (int i = 1; i < count; ++i) inputs.push_back(input_of(args.output(), i));
    const Tensors found = inputs[0].graph().apply(std::make_shared<Experts>(kind, inputs), inputs);
    Tensors gradients = {found[0], {}, found[1]};
    gradients.resize(count);
    if (kind.trains_weights) std::copy_n(found.begin() + 2, 2, gradients.begin() + 3);
    if (kind.trains_bias) gradients[5] = found[kind.adapter_output(0) - 1];
    if (kind.trains_adapters) std::copy(found.begin() + kind.adapter_output(0), found.end(), gradients.begin() + first);
    return gradients;
  }

  /// Each row is written and read a few times, and an expert's weights are read only if it has a row.
  Work work(const Tile& tile, double flops, DeviceKind kind) const override {
    if (tile.outputs[0].empty() || tile.inputs[kind_.chosen_input() + 3].empty()) return {};
    const ExpertsTile own(kind_, tile);
    const double rows = static_cast<double>(own.slots() * own.experts.size()) / static_cast<double>(experts_);
    const int64_t matrix = own.hidden * own.channels;
    const auto weights = static_cast<double>(own.up.bytes_before(own.pair() * matrix) + own.down.bytes_before(matrix));
    const auto row = static_cast<double>((own.channels + own.pair() * own.hidden) * element_bytes(tile.type));
    const int64_t gradients = kind_.trains_weights ? own.experts.size() * (own.pair() + 1) * matrix * kElementBytes : 0;
    const double bytes = std::min(rows, static_cast<double>(own.experts.size())) * weights + 4 * rows * row;
    return {flops, bytes + static_cast<double>(gradients), own.workspace_bytes(kind == DeviceKind::Gpu),
            Work::Kind::Product};
  }

  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override { return experts_kernel(kind_, tile, Loops()); }
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& context) const override {
    return experts_kernel(kind_, tile, Loops(&context));
  }

 private:
  ExpertsKind kind_;
  IndexNames rows_;
  int64_t experts_ = 0;
  int64_t groups_ = 1;
  int64_t kept_ = 1;
  bool reads_stored_ = false;
  double flops_ = 0;
};

/// What the last dimension of a weight counts for so many elements.
int64_t stored_extent(int64_t elements, int64_t block) {
  return block > 0 ? elements / block * StoredForm::nf4(block).block_words() : elements;
}

}  // namespace

Tensor experts(Tensor x, Tensor chosen, Tensor gates, Tensor up, Tensor down, const ExpertsSettings& settings,
               Tensor bias, const ExpertsAdapter& on_up, const ExpertsAdapter& on_down) {
  ExpertsKind kind{settings, static_cast<bool>(bias)};
  if (x.shape().size() < 2 || x.shape().size() >= kMaxDims || down.shape().empty() || chosen.shape().empty())
    throw InputError("experts: its tokens cannot have shape {}", to_string(x.shape()));
  const int64_t count = down.shape()[0];
  const int64_t channels = x.shape().back();
  const int64_t parts = settings.pairs == ExpertsSettings::Pairs::Halves ? 2 : 1;
  const int64_t width = settings.hidden * kind.pair() / parts;
  const Shape first = settings.transposed ? Shape{count, channels, parts, stored_extent(width, settings.up_block)}
                                          : Shape{count, parts, width, stored_extent(channels, settings.up_block)};
  const Shape second = settings.transposed
                           ? Shape{count, settings.hidden, stored_extent(channels, settings.down_block)}
                           : Shape{count, channels, stored_extent(settings.hidden, settings.down_block)};
  if (up.shape() != first || down.shape() != second || (bias && bias.shape() != Shape{count, parts, width}) ||
      (settings.up_block > 0) != (settings.down_block > 0)) {
    throw InputError("experts: its weights must have shapes {} and {}, in NF4 both or neither, but have {} and {}",
                     to_string(first), to_string(second), to_string(up.shape()), to_string(down.shape()));
  }
  Tensors inputs = {x, chosen, gates, up, down};
  if (bias) inputs.push_back(bias);
  const auto adapt = [&](const ExpertsAdapter& adapter, int64_t from, Shape to) -> int64_t {
    if (!adapter.inner) return 0;
    const int64_t rank = adapter.inner.shape().size() == 3 ? adapter.inner.shape()[1] : 0;
    to.insert(to.begin(), {count, rank});
    if (adapter.inner.shape() != Shape{count, rank, from} || !adapter.outer || adapter.outer.shape() != to)
      throw InputError("experts: an adapter must have shapes [{}, {}, {}] and {}", count, rank, from, to_string(to));
    inputs.insert(inputs.end(), {adapter.inner, adapter.outer});
    return rank;
  };
  kind.ranks = {adapt(on_up, channels, {parts, width}), adapt(on_down, settings.hidden, {channels})};
  return apply_op<Experts>(inputs, kind, inputs);
}

}  // namespace soybean::ops
