#pragma once

namespace soybean {

/// A second base class for an op whose GPU kernel needs the host at every step: it waits for values, or queues work
/// that we do not know. A step that has one cannot be recorded and replayed.
class HostBound {
 public:
  virtual ~HostBound() = default;
};

}  // namespace soybean
