#include <numeric>
#include <optional>

#include "engine/core/random.h"
#include "engine/program/memory_plan.h"
#include "engine/runtime/executor.h"
#include "train/self_test/checks.h"

namespace soybean {
namespace {

/// The elements of each piece.
constexpr int64_t kPiece = 72;

/// A collective; or with none, a message to the next worker and one from the last.
struct Transfer {
  std::optional<CollectiveKind> kind;
  ElementType type;

  std::string name() const {
    return fmt::format("{} of {}", kind ? name_of(*kind) : "send and receive", name_of(type));
  }
  int64_t pieces_out(int workers) const { return !kind || kind == CollectiveKind::ReduceScatter ? 1 : workers; }
};

/// What a worker starts with. The type holds the sum over any number of workers exactly.
float given(int64_t worker, int64_t place, ElementType type) {
  return static_cast<float>(Random(worker).below(place, type == ElementType::BFloat16 ? 2 : 4096));
}

float expected(const Transfer& transfer, int workers, int worker, int64_t place) {
  const auto sum = [&](int64_t at) {
    float all = 0;
    for (int other = 0; other < workers; ++other) all += given(other, at, transfer.type);
    return all;
  };
  if (!transfer.kind) return given((worker + workers - 1) % workers, place, transfer.type);
  if (transfer.kind == CollectiveKind::AllReduce) return sum(place);
  if (transfer.kind == CollectiveKind::ReduceScatter) return sum(worker * kPiece + place);
  const int64_t piece = transfer.kind == CollectiveKind::AllToAll ? worker : 0;
  return given(place / kPiece, piece * kPiece + place % kPiece, transfer.type);
}

/// Each input has a row for each worker.
class KnownFeed final : public Feed {
 public:
  void fill(const std::string& /*name*/, const Box& box, ElementPointer tile) const override {
    with_floating_type(tile.type, [&]<typename T>(T) {
      for (int64_t place = 0; place < box.size(1); ++place)
        tile.as<T>()[place] = T(given(box[0].begin, place, tile.type));
    });
  }
};

void add_transfer(const Transfer& transfer, int workers, int worker, DeviceProgram& program) {
  const auto add_buffer = [&](Region region, int64_t count, ElementType type) {
    program.buffers.push_back({transfer.name(), region, count, type});
    return Address{static_cast<int>(program.buffers.size()) - 1};
  };
  const auto own_row = [&](int64_t count, Address data) {
    return Placement{0, transfer.name(), {workers, count}, Box{{worker, worker + 1}, {0, count}}, data};
  };
  const int64_t count = transfer.pieces_out(workers) * kPiece;
  const Address source = add_buffer(Region::Input, workers * kPiece, transfer.type);
  const Address target = add_buffer(Region::Scratch, count, transfer.type);
  const Address result = add_buffer(Region::Scratch, count, ElementType::Float32);
  program.inputs.push_back(own_row(workers * kPiece, source));
  program.results.push_back(own_row(count, result));

  Instruction instruction{
      SendRecv{{{(worker + 1) % workers, source, kPiece}}, {{(worker + workers - 1) % workers, target, kPiece}}},
      Lane::Transfer,
      0,
      "the self-test's " + transfer.name(),
      -1,
      transfer.type};
  std::vector<int> all(workers);
  std::iota(all.begin(), all.end(), 0);
  if (transfer.kind) instruction.action = Collective{*transfer.kind, all, source, target, kPiece};
  program.instructions.push_back(instruction);
  program.instructions.push_back(
      {LocalCopy{{{BoxOp::run(nullptr, count), result, target, {}}}}, Lane::Compute, 0, instruction.label});
}

}  // namespace

std::vector<std::string> check_transfers(std::unique_ptr<Backend> backend) {
  using enum CollectiveKind;
  const int workers = backend->workers();
  std::vector<Transfer> transfers;
  for (const ElementType type : {ElementType::Float32, ElementType::BFloat16}) {
    for (const CollectiveKind kind : {ReduceScatter, AllGather, AllReduce, AllToAll}) transfers.push_back({kind, type});
    transfers.push_back({std::nullopt, type});
  }
  Program program{{workers}, std::vector<DeviceProgram>(workers)};
  for (int worker = 0; worker < workers; ++worker) {
    for (const Transfer& transfer : transfers) add_transfer(transfer, workers, worker, program.devices[worker]);
    order_by_buffers(program.devices[worker]);
    plan_memory(program.devices[worker]);
  }
  Executor executor(std::move(backend), {std::move(program)});
  executor.poison_scratch();
  executor.start(0, {}, KnownFeed());
  const std::vector<HostTensor>& results = executor.finish().results;

  std::vector<std::string> faults;
  for (size_t i = 0; i < transfers.size(); ++i) {
    const int64_t count = results[i].shape[1];
    for (int64_t at = 0; at < workers * count; ++at) {
      const float right = expected(transfers[i], workers, static_cast<int>(at / count), at % count);
      if (results[i].values[at] == right) continue;
      faults.push_back(fmt::format("{} among {} workers: element {} on worker {} is {}, and should be {}",
                                   transfers[i].name(), workers, at % count, at / count, results[i].values[at], right));
      break;
    }
  }
  return faults;
}

}  // namespace soybean
