#include <array>
#include <tuple>

#include "engine/device/device.h"
#include "ops/conv/conv_tile.h"
#include "ops/kernels/onednn.h"

namespace soybean {
namespace {

using Format = dnnl::memory::format_tag;
using MemoryDesc = dnnl::memory::desc;

/// oneDNN's convolution in the layouts that it prefers, with reorders to and from ours through the workspace.
class OneDnnConv final : public Kernel {
 public:
  explicit OneDnnConv(const ConvTile& tile) : engine_(dnnl::engine::kind::cpu, 0), stream_(engine_) {
    // With the library's own scratchpads, primitives are tied to the thread that made them.
    attributes_.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    using Dims = dnnl::memory::dims;
    const Sliding& h = tile.rows;
    const Sliding& w = tile.columns;
    const Dims x = {tile.batch, tile.groups * tile.inputs, h.inputs, w.inputs};
    const Dims y = {tile.batch, tile.groups * tile.outputs, h.outputs, w.outputs};
    Dims f = {tile.outputs, tile.inputs, h.size, w.size};
    if (tile.groups > 1) f.insert(f.begin(), tile.groups);
    const auto laid = [&](const Dims& dims, Format format) {
      return MemoryDesc(dims, dnnl::memory::data_type::bf16, format);
    };
    const MemoryDesc our_x = laid(x, Format::nhwc);
    const MemoryDesc our_y = laid(y, Format::nhwc);
    const MemoryDesc our_f = laid(f, tile.groups > 1 ? Format::gohwi : Format::ohwi);

    const auto fields = std::tuple(dnnl::algorithm::convolution_direct, laid(x, Format::any), laid(f, Format::any),
                                   laid(y, Format::any), Dims{h.stride, w.stride}, Dims{h.dilation - 1, w.dilation - 1},
                                   Dims{h.lead, w.lead}, Dims{h.trail(), w.trail()});
    const auto forward = describe_primitive<dnnl::convolution_forward>(
        engine_, attributes_, std::tuple_cat(std::tuple(dnnl::prop_kind::forward_training), fields));
    if (tile.pass == ConvPass::Forward) {
      build(forward, {{{DNNL_ARG_SRC, our_x}, {DNNL_ARG_WEIGHTS, our_f}, {DNNL_ARG_DST, our_y}}});
    } else if (tile.pass == ConvPass::InputGradient) {
      build(describe_primitive<dnnl::convolution_backward_data>(engine_, attributes_, fields, forward),
            {{{DNNL_ARG_DIFF_DST, our_y}, {DNNL_ARG_WEIGHTS, our_f}, {DNNL_ARG_DIFF_SRC, our_x}}});
    } else {
      build(describe_primitive<dnnl::convolution_backward_weights>(engine_, attributes_, fields, forward),
            {{{DNNL_ARG_DIFF_DST, our_y}, {DNNL_ARG_SRC, our_x}, {DNNL_ARG_DIFF_WEIGHTS, our_f}}});
    }
  }

  bool is_slow() const { return is_slow_; }
  int64_t workspace_bytes() const override { return workspace_bytes_; }

  void run(const KernelArgs& args) override {
    operands_[0].set_data_handle(const_cast<float*>(args.inputs[0]));
    operands_[1].set_data_handle(const_cast<float*>(args.inputs[1]));
    operands_[2].set_data_handle(args.outputs[0]);
    for (const auto& [memory, offset] : temporaries_) memory.set_data_handle(args.workspace + offset);
    for (const Call& call : calls_) call.primitive.execute(stream_, call.arguments);
    stream_.wait();
  }

 private:
  struct Call {
    dnnl::primitive primitive;
    std::unordered_map<int, dnnl::memory> arguments;
  };

  /// `ours` has the role and layout of each input, then of the output.
  void build(const dnnl::primitive_desc& description, const std::array<std::pair<int, MemoryDesc>, 3>& ours) {
    is_slow_ = is_reference(description);
    Call convolution{dnnl::primitive(description), {{DNNL_ARG_SCRATCHPAD, temporary(description.scratchpad_desc())}}};
    for (size_t i = 0; i < ours.size(); ++i) {
      const auto& [role, layout] = ours[i];
      operands_[i] = dnnl::memory(layout, engine_, DNNL_MEMORY_NONE);
      const MemoryDesc preferred = description.query_md(dnnl::query::exec_arg_md, role);
      const dnnl::memory used = preferred == layout ? operands_[i] : temporary(preferred);
      convolution.arguments[role] = used;
      if (i < 2) {
        add_reorder(operands_[i], used);
      } else {
        calls_.push_back(convolution);
        add_reorder(used, operands_[i]);
      }
    }
  }

  void add_reorder(const dnnl::memory& from, const dnnl::memory& to) {
    if (from == to) return;
    const dnnl::reorder::primitive_desc description(from, to, attributes_);
    calls_.push_back(
        {dnnl::reorder(description),
         {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}, {DNNL_ARG_SCRATCHPAD, temporary(description.scratchpad_desc())}}});
  }

  dnnl::memory temporary(const MemoryDesc& layout) {
    temporaries_.emplace_back(dnnl::memory(layout, engine_, DNNL_MEMORY_NONE), workspace_bytes_);
    workspace_bytes_ += round_up(static_cast<int64_t>(layout.get_size()), kAlignment);
    return temporaries_.back().first;
  }

  dnnl::engine engine_;
  dnnl::stream stream_;
  dnnl::primitive_attr attributes_;
  std::array<dnnl::memory, 3> operands_;
  std::vector<std::pair<dnnl::memory, int64_t>> temporaries_;
  std::vector<Call> calls_;
  int64_t workspace_bytes_ = 0;
  bool is_slow_ = false;
};

}  // namespace

std::unique_ptr<Kernel> onednn_conv(const ConvTile& tile) {
  if (!multiplies_bfloat16()) return nullptr;
  try {
    auto kernel = std::make_unique<OneDnnConv>(tile);
    if (!kernel->is_slow()) return kernel;
  } catch (const dnnl::error& error) {
    if (error.status != dnnl_unimplemented) throw;
  }
  return nullptr;
}

}  // namespace soybean
