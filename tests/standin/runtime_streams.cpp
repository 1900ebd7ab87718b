// The CUDA runtime's streams, events, graphs and kernel launches. Only a launch needs its stream's device to be
// current.

#include "tests/standin/schedule.h"

#include <optional>

using namespace soybean::standin;

namespace {

struct Event : Object {
  static constexpr const char* kName = "event";

  int device = host_thread().device;
  /// Each record makes a new one, which a graph's own waits go on using.
  std::shared_ptr<Mark> captured = std::make_shared<Mark>();
  /// Set if it was last recorded in a capture.
  std::optional<Capture::Progress> in_capture;
  bool timed = false;
  /// The stand-in has no clock, so a timed event counts the records before it.
  int64_t recorded_at = 0;
};

}  // namespace

cudaError_t soybean::standin::launch(cudaStream_t stream, std::function<void()> kernel,
                                     const std::vector<const void*>& pointers) {
  return runtime_call("launch", [&] {
    const auto target = open_stream(stream);
    require_current_device(target->device, "stream");
    Uses uses;
    for (const void* pointer : pointers) {
      if (pointer) uses.push_back(locate_on(target->device, {pointer, 0}, "an argument"));
    }
    enqueue(target, {.run = std::move(kernel), .uses = std::move(uses)});
    return cudaSuccess;
  });
}

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return runtime_call("cudaDeviceGetStreamPriorityRange", [&] {
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return cudaSuccess;
  });
}

// A priority is only a hint, so the adversary ignores it.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned int flags, int /*priority*/) {
  return runtime_call("cudaStreamCreateWithPriority", [&] {
    require_no_ban();
    require(flags == cudaStreamNonBlocking, Fault::Unsupported, "streams must be cudaStreamNonBlocking");
    create(stream, make_stream(host_thread().device));
    return cudaSuccess;
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return runtime_call("cudaStreamDestroy", [&] {
    open_stream(stream)->destroyed = true;
    destroy<Stream>(stream);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime_call("cudaStreamSynchronize", [&] {
    note_host_synchronisation();
    block_until(end_of(open_stream(stream)));
    return cudaSuccess;
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return runtime_call("cudaStreamQuery",
                      [&] { return poll(end_of(lookup<Stream>(stream))) ? cudaSuccess : cudaErrorNotReady; });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int flags) {
  return runtime_call("cudaStreamWaitEvent", [&] {
    require(flags == cudaEventWaitDefault, Fault::Value, "the flags must be 0 outside stream capture");
    const auto awaited = lookup<Event>(event);
    const auto waiting = open_stream(stream);
    Capture* capture = host_thread().capture.get();
    require(awaited->in_capture.has_value() == (capture != nullptr), Fault::Usage,
            "a wait crosses the edge of a capture");
    for (const auto& [other, calls] : awaited->in_capture.value_or(Capture::Progress())) {
      size_t& known = capture->progress[waiting.get()][other];
      known = std::max(known, calls);
    }
    now_or_in_graph(waiting, [waiting, mark = awaited->captured] {
      const auto gate = std::make_shared<Gate>();
      gate->marks = {*mark};
      enqueue(waiting, {.gate = gate});
    });
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned int flags) {
  return runtime_call("cudaEventCreateWithFlags", [&] {
    require_no_ban();
    constexpr unsigned kKnown = cudaEventBlockingSync | cudaEventDisableTiming;
    require((flags & ~kKnown) == 0, Fault::Value, "unknown flags ", flags);
    const auto made = std::make_shared<Event>();
    made->timed = (flags & cudaEventDisableTiming) == 0;
    create(event, made);
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime_call("cudaEventRecord", [&] {
    const auto recorded = lookup<Event>(event);
    const auto source = open_stream(stream);
    require(recorded->device == source->device, Fault::Handle, "the event belongs to GPU ", recorded->device,
            ", but the stream to GPU ", source->device);
    now_or_in_graph(source, [source, mark = recorded->captured = std::make_shared<Mark>()] { *mark = end_of(source); });
    Capture* capture = host_thread().capture.get();
    recorded->in_capture = capture != nullptr ? std::optional(capture->progress[source.get()]) : std::nullopt;
    static int64_t records = 0;
    recorded->recorded_at = ++records;
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return runtime_call("cudaEventQuery", [&] {
    require(!lookup<Event>(event)->in_capture, Fault::Usage, "the event was last recorded in a capture");
    return poll(*lookup<Event>(event)->captured) ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return runtime_call("cudaEventElapsedTime", [&] {
    for (const auto& event : {lookup<Event>(start), lookup<Event>(end)}) {
      require(event->timed && event->recorded_at > 0, Fault::Handle, "the event keeps no time or was never recorded");
      if (!event->captured->reached()) return cudaErrorNotReady;
    }
    *ms = machine().settings.ms_per_event *
          static_cast<float>(lookup<Event>(end)->recorded_at - lookup<Event>(start)->recorded_at);
    return cudaSuccess;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return runtime_call("cudaEventDestroy", [&] {
    destroy<Event>(event);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return runtime_call("cudaStreamBeginCapture", [&] {
    require(mode == cudaStreamCaptureModeThreadLocal, Fault::Unsupported, "other threads' calls would end the capture");
    require_no_ban();
    const auto capture = std::make_shared<Capture>();
    capture->origin = open_stream(stream);
    capture->progress[capture->origin.get()] = {};
    host_thread().capture = capture;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return runtime_call("cudaStreamIsCapturing", [&] {
    const Capture* capture = host_thread().capture.get();
    *status = capture != nullptr && capture->progress.contains(lookup<Stream>(stream).get())
                  ? cudaStreamCaptureStatusActive
                  : cudaStreamCaptureStatusNone;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return runtime_call("cudaStreamEndCapture", [&] {
    const auto capture = std::exchange(host_thread().capture, nullptr);
    require(capture && capture->origin == lookup<Stream>(stream), Fault::Usage, "no capture began on this stream");
    if (!machine().settings.can_capture) return cudaErrorNotSupported;
    for (auto& [other, known] : capture->progress)
      require(capture->progress[capture->origin.get()][other] == known[other], Fault::Usage,
              "a stream has not joined the first again");
    create(graph, capture);
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  return runtime_call("cudaGraphInstantiateWithFlags", [&] {
    require_no_ban();
    create(executable, lookup<Capture>(graph));
    return cudaSuccess;
  });
}

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  return runtime_call("cudaGraphUpload", [&] {
    require(lookup<Capture>(executable)->origin == open_stream(stream), Fault::Unsupported,
            "the stream is not the capture's");
    return cudaSuccess;
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return runtime_call("cudaGraphLaunch", [&] {
    const auto graph = lookup<Capture>(executable);
    require(graph->origin == open_stream(stream), Fault::Unsupported, "the stream is not the capture's");
    for (const auto& call : graph->calls) call();
    ++machine().counts.graph_launches;
    return cudaSuccess;
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return runtime_call("cudaGraphDestroy", [&] {
    destroy<Capture>(graph);
    return cudaSuccess;
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(executable));
}

}  // extern "C"
