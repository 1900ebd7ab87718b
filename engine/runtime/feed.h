#pragma once

#include <span>
#include <string>

#include "engine/core/box.h"
#include "engine/core/element_type.h"
#include "engine/core/pixel_scale.h"
#include "engine/graph/kernel.h"

namespace soybean {

/// The inputs of one step. Every worker's thread calls it at once.
class Feed {
 public:
  virtual ~Feed() = default;
  /// Writes `box` of the input `name` to a tile in host memory. The box counts samples from the start of the whole
  /// batch, whichever micro-batch it is of.
  virtual void fill(const std::string& name, const Box& box, ElementPointer tile) const = 0;

  /// Set for an input of images that is given to a GPU as 8-bit levels, which it turns into values itself.
  virtual const PixelScale* pixel_scale(const std::string& /*name*/) const { return nullptr; }
  /// Serves in place of `fill`: the tile, ready in the memory of the worker's own device until the step is finished.
  virtual const void* on_device(int /*worker*/, const std::string& /*name*/, const Box& /*box*/) const {
    return nullptr;
  }
  /// This step's settings, for the updates that have an index into them.
  virtual std::span<const UpdateSettings> updates() const { return {}; }
  /// Whether a device may use the inputs that it has from an earlier step, in place of these. For benchmarks.
  virtual bool repeats() const { return false; }
};

/// Passes every call on to another feed, which must outlive it, so that a subclass can answer some itself.
class ForwardingFeed : public Feed {
 public:
  explicit ForwardingFeed(const Feed& feed) : feed_(feed) {}

  void fill(const std::string& name, const Box& box, ElementPointer tile) const override {
    feed_.fill(name, box, tile);
  }
  const PixelScale* pixel_scale(const std::string& name) const override { return feed_.pixel_scale(name); }
  const void* on_device(int worker, const std::string& name, const Box& box) const override {
    return feed_.on_device(worker, name, box);
  }
  std::span<const UpdateSettings> updates() const override { return feed_.updates(); }
  bool repeats() const override { return feed_.repeats(); }

 private:
  const Feed& feed_;
};

}  // namespace soybean
