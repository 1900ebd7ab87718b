#pragma once

#include "engine/runtime/backend.h"

namespace soybean {

/// Passes everything on to another back end, so that a test can override one part.
class ForwardingBackend : public Backend {
 public:
  explicit ForwardingBackend(std::unique_ptr<Backend> inner) : inner_(std::move(inner)) {}

  Job& job() const override { return inner_->job(); }

  int workers() const override { return inner_->workers(); }
  std::string description() const override { return inner_->description(); }
  bool shares_memory() const override { return inner_->shares_memory(); }
  int steps_in_flight() const override { return inner_->steps_in_flight(); }
  bool replays() const override { return inner_->replays(); }
  bool wants_levels() const override { return inner_->wants_levels(); }
  void require_memory(const std::vector<int64_t>& bytes) override { inner_->require_memory(bytes); }
  std::unique_ptr<Device> open(int worker) override { return inner_->open(worker); }
  std::unique_ptr<Communicator> connect(int worker, Device& device, const Connections& connections) override {
    return inner_->connect(worker, device, connections);
  }
  void abort() override { inner_->abort(); }

 private:
  std::unique_ptr<Backend> inner_;
};

}  // namespace soybean
