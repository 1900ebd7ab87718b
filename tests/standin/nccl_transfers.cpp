// NCCL's collectives, sends, receives and groups, for sums of the types that the engine has.

#include <algorithm>

#include "tests/standin/nccl_communicator.h"

#include "engine/core/box_op.h"

using namespace soybean::standin;

namespace {

struct Call {
  Kind kind;
  const void* source;
  void* target;
  size_t count;
  ncclComm_t communicator;
  cudaStream_t stream;
  int peer = 0;
  soybean::ElementType type = {};

  size_t bytes() const { return count * element_bytes(type); }
};

/// A call whose arguments have been looked up and found good.
struct CheckedCall {
  Call call;
  std::shared_ptr<Communicator> communicator;
  std::shared_ptr<Stream> stream;
  Range read, written;
  Uses uses;
};

struct OpenGroup {
  int depth = 0;
  std::vector<Call> calls;
  ncclResult_t error = ncclSuccess;
};

thread_local OpenGroup open_group;

bool is_in_place(const Call& call, int rank) {
  const auto* source = static_cast<const std::byte*>(call.source);
  const auto* target = static_cast<const std::byte*>(call.target);
  return (call.kind == Kind::AllReduce && source == target) ||
         (call.kind == Kind::ReduceScatter && target == source + rank * call.bytes()) ||
         (call.kind == Kind::AllGather && source == target + rank * call.bytes());
}

CheckedCall check_call(const Call& call) {
  CheckedCall checked{call, idle_communicator(call.communicator), open_stream(call.stream), {}, {}, {}};
  const int device = checked.communicator->device();
  const int ranks = checked.communicator->clique->size();
  require(checked.stream->device == device, Fault::Value, "the communicator belongs to GPU ", device,
          ", but the stream to GPU ", checked.stream->device);
  require(call.peer >= 0 && call.peer < ranks, Fault::Value, "there is no rank ", call.peer, " among ", ranks);
  require(call.count <= SIZE_MAX / sizeof(float) / ranks, Fault::Value, "the count ", call.count, " is too large");

  const size_t piece = call.bytes();
  const bool reads_all = call.kind == Kind::ReduceScatter || call.kind == Kind::AllToAll;
  const bool writes_all = call.kind == Kind::AllGather || call.kind == Kind::AllToAll;
  if (call.kind != Kind::Receive) checked.read = {call.source, reads_all ? ranks * piece : piece};
  if (call.kind != Kind::Send) checked.written = {call.target, writes_all ? ranks * piece : piece};
  for (const auto& [range, name] : {std::pair{checked.read, "the source"}, {checked.written, "the target"}}) {
    if (range.bytes == 0) continue;
    require(reinterpret_cast<uintptr_t>(range.start) % element_bytes(call.type) == 0, Fault::Value, name,
            " is misaligned");
    checked.uses.push_back(locate_on(device, range, name));
    require(checked.uses.back()->device == device, Fault::Value, name, " is not on the communicator's GPU");
  }
  require(!overlap(checked.read, checked.written) || is_in_place(call, checked.communicator->rank), Fault::Value,
          "the source and the target overlap, but not as the in-place form requires");
  return checked;
}

void check_together(const std::vector<CheckedCall>& calls) {
  std::map<const Communicator*, int> unpaired;
  for (const CheckedCall& a : calls) {
    for (const CheckedCall& b : calls) {
      require(&a == &b || !(overlap(a.written, b.read) || overlap(a.written, b.written)), Fault::Value,
              "one call of the group writes memory that another uses");
    }
    if (a.call.peer != a.communicator->rank) continue;
    unpaired[a.communicator.get()] += (a.call.kind == Kind::Send) - (a.call.kind == Kind::Receive);
  }
  for (const auto& [communicator, excess] : unpaired) {
    require(excess == 0, Fault::Usage, "a send to oneself and its receive must be in one group");
  }
}

template <typename T>
void deliver(const Seat& seat, T* target) {
  const Part& own = seat.part();
  const auto& parts = seat.meeting->parts;
  const size_t count = own.count;
  if (own.kind == Kind::Send) return;
  if (own.kind == Kind::Receive) {
    std::ranges::copy(parts[0]->data, reinterpret_cast<std::byte*>(target));
    return;
  }
  const size_t offset = own.kind == Kind::ReduceScatter || own.kind == Kind::AllToAll ? own.rank * count : 0;
  const bool sums = own.kind == Kind::AllReduce || own.kind == Kind::ReduceScatter;
  for (size_t from = 0; from < parts.size(); ++from) {
    const T* piece = reinterpret_cast<const T*>(parts[from]->data.data()) + offset;
    if (sums && from == 1 && machine().settings.flaw == Settings::Flaw::DropsAddend) continue;
    if (sums && from > 0) {
      for (size_t i = 0; i < count; ++i)
        target[i] = soybean::combine_partials(target[i], piece[i], soybean::Reduction::Sum);
    } else {
      std::copy_n(piece, count, target + from * count);
    }
  }
}

/// Enqueues the arrival of `checked`, from which its target is garbage until the operation is complete.
Seat arrive(const CheckedCall& checked, const std::shared_ptr<Gate>& gate) {
  Part part;
  part.kind = checked.call.kind;
  part.rank = checked.communicator->rank;
  part.peer = checked.call.peer;
  part.count = checked.call.count;
  part.type = checked.call.type;
  part.gate = gate;
  part.arrival = {checked.stream, end_of(checked.stream).position + 1};
  ++gate->missing;
  Seat seat = checked.communicator->clique->join(std::move(part));
  const auto run = [seat, read = checked.read, target = checked.call.target, bytes = checked.written.bytes] {
    const auto* source = static_cast<const std::byte*>(read.start);
    seat.part().data.assign(source, source + read.bytes);
    scribble(target, bytes);
  };
  enqueue(checked.stream, {.run = run});
  return seat;
}

/// The calls of a group that share a stream all arrive before any of them waits.
void enqueue_fused(const std::vector<CheckedCall>& calls) {
  const auto gate = std::make_shared<Gate>();
  gate->on_deadlock = [weak = std::weak_ptr(calls[0].communicator->clique), kind = calls[0].call.kind,
                       rank = calls[0].communicator->rank] {
    if (const auto clique = weak.lock()) {
      clique->fail(text("deadlock: ", name_of(kind), " on rank ", rank, " waits for a partner that waits for it; ",
                        "the ranks disagree on the order of their calls, or an exchange is not in one group"));
    }
  };
  std::vector<Seat> seats;
  for (const CheckedCall& checked : calls) seats.push_back(arrive(checked, gate));
  for (size_t i = 0; i < calls.size(); ++i) {
    const auto run = [seat = seats[i], target = calls[i].call.target] {
      if (seat.part().gate->released) return;
      with_element_type(seat.part().type, [&]<typename T>(T) { deliver(seat, static_cast<T*>(target)); });
    };
    const Mark end = enqueue(calls[i].stream, {.run = run, .uses = calls[i].uses, .gate = gate});
    calls[i].communicator->outstanding().push_back({seats[i], end});
  }
}

ncclResult_t submit(const std::vector<Call>& calls) {
  std::vector<CheckedCall> all;
  for (const Call& call : calls) {
    CheckedCall checked = check_call(call);
    if (const ncclResult_t error = checked.communicator->clique->error; error != ncclSuccess) return error;
    // An empty collective is dropped, but an empty send still needs its receive.
    if (call.count > 0 || call.kind == Kind::Send || call.kind == Kind::Receive) all.push_back(std::move(checked));
  }
  check_together(all);
  for (auto rest = all; !rest.empty();) {
    const auto others = std::stable_partition(rest.begin(), rest.end(),
                                              [on = rest[0].stream](const auto& each) { return each.stream == on; });
    now_or_in_graph(rest[0].stream, [fused = std::vector(rest.begin(), others),
                                     held = rest[0].communicator->in_graphs] { enqueue_fused(fused); });
    rest.erase(rest.begin(), others);
  }

  if (all.empty() || all[0].communicator->blocking) return ncclSuccess;
  ++machine().counts.nccl_threads;
  if (!one_in(3)) return ncclSuccess;
  for (const CheckedCall& checked : all) {
    checked.communicator->finish = [] { return true; };
    checked.communicator->held.push_back(checked.stream);
    ++checked.stream->nccl_holds;
  }
  return ncclInProgress;
}

ncclResult_t transfer(Call call, ncclDataType_t type, ncclRedOp_t operation = ncclSum) {
  const ncclResult_t result = enter(name_of(call.kind), nccl_code, [&] {
    using enum soybean::ElementType;
    static const std::map<ncclDataType_t, soybean::ElementType> types = {
        {ncclFloat32, Float32}, {ncclBfloat16, BFloat16}, {ncclInt32, Int32},
        {ncclUint8, UInt8},     {ncclFloat64, Float64},   {ncclFloat16, Float16}};
    require(types.contains(type) && operation == ncclSum, Fault::Unsupported,
            "only the engine's types and sums are modelled");
    call.type = types.at(type);
    if (open_group.depth == 0) return submit({call});
    check_call(call);
    open_group.calls.push_back(call);
    return ncclSuccess;
  });
  if (open_group.depth > 0 && result != ncclSuccess) open_group.error = result;
  return result;
}

}  // namespace

extern "C" {

ncclResult_t ncclGroupStart() {
  ++open_group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return enter("ncclGroupEnd", nccl_code, [] {
    require(open_group.depth > 0, Fault::Usage, "no group is open");
    if (--open_group.depth > 0) return ncclSuccess;
    const OpenGroup group = std::exchange(open_group, {});
    return group.error == ncclSuccess ? submit(group.calls) : group.error;
  });
}

ncclResult_t ncclSend(const void* source, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return transfer({Kind::Send, source, nullptr, count, communicator, stream, peer}, type);
}

ncclResult_t ncclRecv(void* target, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return transfer({Kind::Receive, nullptr, target, count, communicator, stream, peer}, type);
}

ncclResult_t ncclAllReduce(const void* source, void* target, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t communicator, cudaStream_t stream) {
  return transfer({Kind::AllReduce, source, target, count, communicator, stream}, type, operation);
}

ncclResult_t ncclReduceScatter(const void* source, void* target, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t communicator, cudaStream_t stream) {
  return transfer({Kind::ReduceScatter, source, target, count, communicator, stream}, type, operation);
}

ncclResult_t ncclAllGather(const void* source, void* target, size_t count, ncclDataType_t type, ncclComm_t communicator,
                           cudaStream_t stream) {
  return transfer({Kind::AllGather, source, target, count, communicator, stream}, type);
}

ncclResult_t ncclAlltoAll(const void* source, void* target, size_t count, ncclDataType_t type, ncclComm_t communicator,
                          cudaStream_t stream) {
  return transfer({Kind::AllToAll, source, target, count, communicator, stream}, type);
}

}  // extern "C"
