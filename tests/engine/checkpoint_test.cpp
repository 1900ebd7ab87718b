#include "train/checkpoint.h"

#include <unistd.h>

#include <future>

#include "engine/core/file.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tests/support/thread_job.h"
#include "tests/training/small_run.h"
#include "train/checkpoint_parts.h"
#include "train/session.h"
#include "train/snapshot_server.h"

namespace soybean {
namespace {

struct CheckpointFolder {
  std::filesystem::path path = std::filesystem::temp_directory_path() / fmt::format("soybean-parts-{}", getpid());
  std::filesystem::path main = path / "checkpoint.safetensors";
  ~CheckpointFolder() { std::filesystem::remove_all(path); }

  int64_t files() const { return std::distance(std::filesystem::directory_iterator(path), {}); }
};

/// One rank's session, whose every parameter and state has values that follow from its name.
struct FilledSession {
  Session session;
  std::map<std::string, Shape> shapes;

  FilledSession(const Model& model, const std::shared_ptr<Job>& job, int workers, const std::string& strategy)
      : session(graphs_of(model), Devices({fmt::format("cpu:{}", workers), 1}, job), {strategy}, 0),
        shapes(persistent_shapes(*session.graphs().planned().graph)) {
    session.runner().executor();
  }

  HostTensor value_of(const std::string& name, uint64_t seed) const {
    return gaussian(shapes.at(name), Random::hash(name) + seed);
  }
  void fill(uint64_t seed) {
    for (const auto& [name, shape] : shapes) session.state().write(name, value_of(name, seed));
  }
  StateWriter writer(const std::filesystem::path& main) {
    const SafetensorsContents contents{shapes, {}, {{"step", "7"}, {"seed", "0"}}};
    return {main, StateWriter::Layout::Parts, {contents}, &session.state(), session.devices().job()};
  }
};

Model model_with_adam(uint64_t seed) {
  Model model = random_model(seed, 4);
  model.recipe.optimizer = AdamW();
  return model;
}

TEST_CASE("a checkpoint in parts is written while the state changes, and is read under another plan", "[engine]") {
  const CheckpointFolder folder;
  const std::array<const char*, 4> baselines = {"data", "fsdp", "model", "data"};
  for (uint64_t seed = 0; seed < 10; ++seed) {
    CAPTURE(seed);
    const Model model = model_with_adam(seed);
    const std::string strategy = seed < baselines.size() ? baselines[seed] : fmt::format("random:{}", seed);
    const size_t writers = 1 + seed % 3;
    const auto write = [&](const std::shared_ptr<Job>& job) {
      FilledSession own(model, job, 2, strategy);
      own.fill(1);
      StateWriter writer = own.writer(folder.main);
      const bool is_copied = writer.copy_values();
      std::future<void> written = std::async(std::launch::async, [&] { writer.write(); });
      own.fill(2);
      job->all_gather("", "testing");
      written.get();
      return is_copied;
    };
    for (auto& rank : ThreadJob::run(std::vector<std::string>(writers, "host"), write)) CHECK(rank.get());
    CHECK(folder.files() == static_cast<int64_t>(writers));

    const auto count_wrong = [&](const std::shared_ptr<Job>& job) {
      FilledSession own(model, job, 1 + static_cast<int>(seed % 2), fmt::format("random:{}", seed + 100));
      const Checkpoint checkpoint(folder.main, job->rank(), job->size());
      int wrong = 0;
      for (const auto& [name, shape] : own.shapes) {
        own.session.state().write_pieces(
            name, shape, [&, key = name](const Box& box) { return checkpoint.tensors().read(key, box); });
        const HostTensor found = own.session.state().read(name);
        wrong += job->leads() && found.values != own.value_of(name, 1).values ? 1 : 0;
      }
      return wrong;
    };
    for (auto& rank : ThreadJob::run(std::vector<std::string>(2 + seed % 2, "host"), count_wrong))
      CHECK(rank.get() == 0);
  }
}

TEST_CASE("a part that is not finite fails on every rank, and one that is damaged or missing is named", "[engine]") {
  const CheckpointFolder folder;
  const Model model = model_from("{input: [4], layers: [{name: fc, type: linear, out: 4}]}");
  auto ranks = ThreadJob::run({"host", "host"}, [&](const std::shared_ptr<Job>& job) {
    FilledSession own(model, job, 1, "model");
    own.fill(1);
    own.writer(folder.main).write();
    HostTensor spoilt = own.value_of("fc.weight", 2);
    spoilt.values.back() = NAN;
    own.session.state().write("fc.weight", spoilt);
    return message_of<RunError>([&] { own.writer(folder.main).write(); });
  });
  for (auto& rank : ranks) CHECK(rank.get().starts_with("rank 1 on host: 'fc.weight' holds NaN"));
  CHECK(folder.files() == 2);
  CHECK(Checkpoint(folder.main).tensors().read("fc.weight").values ==
        gaussian({4, 4}, Random::hash("fc.weight") + 1).values);

  const std::filesystem::path part = folder.path / SafetensorsFile(folder.main).names(kPartsKey).at(0);
  std::string bytes = read_text_file(part, 1 << 20);
  bytes.back() ^= 1;
  write_text_file(part, bytes);
  CHECK_FAILS(Checkpoint::Damaged, "rank1.safetensors is damaged", Checkpoint(folder.main).step());
  remove(part);
  CHECK_FAILS(Checkpoint::Damaged, "rank1.safetensors", Checkpoint(folder.main).step());
}

TEST_CASE("pieces that overlap, leave a gap or lie outside their tensor are refused", "[engine]") {
  const CheckpointFolder folder;
  create_directories(folder.path);
  const auto open = [&](int64_t length, int64_t second_start) {
    const std::string notes = format_pieces({{"a", {"w", {length}, {0}}}, {"b", {"w", {length}, {second_start}}}});
    write_safetensors(folder.main, {{{"a", {2}}, {"b", {2}}}, {}, {{kPiecesKey, notes}}},
                      [](const std::string& /*name*/) { return HostTensor({2}); });
    return CheckpointTensors({SafetensorsFile(folder.main)});
  };
  CHECK(open(4, 2).read("w").shape == Shape{4});
  CHECK_FAILS(InputError, "do not fit together", open(4, 1));
  CHECK_FAILS(InputError, "only a part of 'w'", open(5, 3));
  CHECK_FAILS(InputError, "no piece of its tensor", open(4, 3));
  CHECK_FAILS(InputError, "no piece of its tensor", open(4, -2));
}

TEST_CASE("ranks fetch a snapshot's tensors alone, while another has changed its state and is ending", "[engine]") {
  const Model model = model_with_adam(3);
  auto ranks = ThreadJob::run({"host", "host", "host"}, [&](const std::shared_ptr<Job>& job) {
    FilledSession own(model, job, 1, "fsdp");
    own.fill(1);
    std::vector<std::string> names;
    for (const auto& [name, shape] : own.shapes) names.push_back(name);
    SnapshotServer server(*job);
    const int64_t snapshot = server.take(own.session.state(), names);
    own.fill(2);
    int right = 0;
    for (int64_t place = 0; place < std::ssize(names) && job->rank() != 1; ++place) {
      HostTensor found(own.shapes.at(names[place]));
      server.fetch(snapshot, place, found.shape, found.values.data());
      right += found.values == own.value_of(names[place], 1).values ? 1 : 0;
    }
    server.release(snapshot);
    server.close();
    return right == (job->rank() == 1 ? 0 : std::ssize(names));
  });
  for (auto& rank : ranks) CHECK(rank.get());
}

}  // namespace
}  // namespace soybean
