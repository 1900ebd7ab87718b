#include "ops/foreign/foreign.h"

#include "engine/core/error.h"
#include "engine/core/parallel.h"
#include "engine/graph/host_bound.h"
#include "ops/kernels/form.h"
#include "ops/kernels/indexed.h"

#ifdef SOYBEAN_WITH_CUDA
#include "engine/device/cuda/cuda_stream.h"
#endif

namespace soybean {
namespace {

class ForeignOp final : public Op, public HostBound {
 public:
  ForeignOp(Foreign foreign, const Tensors& inputs) : foreign_(std::move(foreign)) {
    const auto add = [](std::vector<Indexed>& operands, const std::string& name, size_t rank, bool has_samples) {
      IndexNames dims(has_samples ? 1 : 0, "n");
      while (dims.size() < rank) dims.push_back(fmt::format("{}_{}", name, dims.size()));
      operands.push_back({name, dims, StorageOrder::RowMajor, ElementType::Float32});
    };
    for (size_t i = 0; i < inputs.size(); ++i) {
      add(inputs_, fmt::format("x{}", i), inputs[i].shape().size(), foreign_.has_samples.at(i));
      if (foreign_.has_samples[i]) samples_ = inputs[i].shape().at(0);
    }
    for (const Shape& shape : foreign_.outputs)
      add(outputs_, fmt::format("y{}", outputs_.size()), shape.size() + 1, true);
  }

  std::string name() const override { return foreign_.name + (is_gradient() ? " gradient" : ""); }

  Signature signature() const override {
    const Indexed kept{"kept", {"n", "kept"}, StorageOrder::RowMajor, ElementType::Float32};
    std::vector<Indexed> inputs = inputs_;
    std::vector<Indexed> outputs = is_gradient() ? std::vector<Indexed>() : outputs_;
    (is_gradient() ? inputs : outputs).push_back(kept);
    for (const size_t i : given_) inputs.push_back(outputs_[i].named("d" + outputs_[i].name));
    for (const size_t i : wanted_) outputs.push_back(inputs_[i].named("d" + inputs_[i].name));
    Signature signature = signature_of(inputs, outputs);
    signature.extent("n", samples_).extent("kept", std::max<int64_t>(foreign_.kept_elements, 1)).whole("kept");
    for (const Indexed& input : inputs_) {
      for (const std::string& index : input.dims) {
        if (index != "n") signature.whole(index);
      }
    }
    for (size_t i = 0; i < outputs_.size(); ++i) {
      for (size_t dim = 1; dim < outputs_[i].dims.size(); ++dim)
        signature.extent(outputs_[i].dims[dim], foreign_.outputs[i][dim - 1]).whole(outputs_[i].dims[dim]);
    }
    return signature.flops(flops_);
  }

  Tensors gradient(const GradientArgs& args) const override {
    const auto op = std::make_shared<ForeignOp>(*this);
    Tensors inputs;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      inputs.push_back(input_of(args.output(), i));
      if (args.wants(i)) op->wanted_.push_back(i);
    }
    inputs.push_back(args.output(outputs_.size()));
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (!args.has_dy(i)) continue;
      inputs.push_back(args.dy(i));
      op->given_.push_back(i);
    }
    const Tensors found = op->apply(inputs);
    Tensors gradients(inputs_.size());
    for (size_t i = 0; i < found.size(); ++i) gradients[op->wanted_[i]] = found[i];
    return gradients;
  }

  Tensors apply(const Tensors& inputs) {
    const double each = is_gradient() ? foreign_.gradient_flops : foreign_.flops;
    flops_ = each * static_cast<double>(samples_) / points_of(signature(), inputs);
    return inputs.front().graph().apply(shared_from_this(), inputs);
  }

  Work work(const Tile& tile, double flops, DeviceKind /*kind*/) const override {
    return {flops, 0, samples_of(tile).size() * foreign_.scratch_bytes};
  }

  // The other library takes its scratch memory itself. A CPU's plan counts only what kernels ask for.
  std::unique_ptr<Kernel> cpu_kernel(const Tile& tile) const override {
    const auto run = [this, tile](const KernelArgs& args) {
      ForeignCall call = call_for(tile, args);
      call.threads = thread_count();
      foreign_.run(call);
      // It may share our OpenMP.
      set_thread_count(call.threads);
    };
    return make_kernel(run, samples_of(tile).size() * foreign_.scratch_bytes);
  }

#ifdef SOYBEAN_WITH_CUDA
  std::unique_ptr<Kernel> cuda_kernel(const Tile& tile, CudaContext& /*context*/) const override {
    return make_kernel([this, tile](const KernelArgs& args) {
      ForeignCall call = call_for(tile, args);
      SOYBEAN_CUDA(cudaGetDevice, &call.gpu);
      call.stream = reinterpret_cast<uintptr_t>(native_stream(*args.stream));
      foreign_.run(call);
    });
  }
#endif

 private:
  bool is_gradient() const { return !given_.empty(); }
  Range samples_of(const Tile& tile) const {
    return (is_gradient() ? tile.inputs[inputs_.size()] : tile.outputs.back())[0];
  }

  ForeignCall call_for(const Tile& tile, const KernelArgs& args) const {
    size_t inputs = 0;
    size_t outputs = 0;
    const auto next = [&](bool is_input) -> ForeignCall::Operand {
      const size_t i = is_input ? inputs++ : outputs++;
      if (is_input) return {const_cast<float*>(args.inputs[i]), tile.inputs[i].shape()};
      return {args.outputs[i], tile.outputs[i].shape()};
    };
    const Range own = samples_of(tile);
    ForeignCall call{.is_gradient = is_gradient(),
                     .inputs = {},
                     .outputs = std::vector<ForeignCall::Operand>(outputs_.size()),
                     .input_gradients = std::vector<ForeignCall::Operand>(is_gradient() ? inputs_.size() : 0),
                     .kept = {},
                     .samples = {args.first_sample + own.begin, args.first_sample + own.end},
                     .state = args.state};
    while (inputs < inputs_.size()) call.inputs.push_back(next(true));
    for (size_t i = 0; i < outputs_.size() && !is_gradient(); ++i) call.outputs[i] = next(false);
    call.kept = next(is_gradient());
    for (const size_t i : given_) call.outputs[i] = next(true);
    for (const size_t i : wanted_) call.input_gradients[i] = next(false);
    return call;
  }

  Foreign foreign_;
  std::vector<Indexed> inputs_;
  std::vector<Indexed> outputs_;
  int64_t samples_ = 1;
  double flops_ = 0;
  /// In the gradient: the outputs whose gradients it has, and the inputs whose gradients it finds.
  std::vector<size_t> given_;
  std::vector<size_t> wanted_;
};

}  // namespace

Tensors apply_foreign(const Tensors& inputs, Foreign foreign) {
  if (inputs.empty() || inputs.size() + foreign.outputs.size() >= kMaxParts)
    throw InputError("{}: it has {} inputs and {} outputs", foreign.name, inputs.size(), foreign.outputs.size());
  Tensors outputs = std::make_shared<ForeignOp>(std::move(foreign), inputs)->apply(inputs);
  outputs.pop_back();
  return outputs;
}

}  // namespace soybean
