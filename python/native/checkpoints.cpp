// Checkpoints and snapshots of a session's state, for python/soybean/_checkpoint.py and _snapshot.py.

#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "engine/core/log.h"
#include "python/native/bindings.h"
#include "train/checkpoint.h"
#include "train/ranks.h"
#include "train/settings.h"
#include "train/snapshot_server.h"

namespace soybean::python {
namespace {

using HostBytes = nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu>;
using HostFloats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

Job& joined_job() { return *process_job(static_cast<double>(DeviceSettings().timeout)); }

/// The engine has a scalar as a vector of one.
Shape engines_shape(const Shape& shape) { return shape.empty() ? Shape{1} : shape; }

[[noreturn]] void exit_as_failed() {
  std::fflush(nullptr);
  std::_Exit(1);
}

/// Python's own handlers cannot change the exit status. This one comes before the job's, and so runs after it.
void bind_exit_status(nb::module_& module) {
  static std::atomic<pid_t> failed = 0;
  on_exit(
      [](int status, void* /*nothing*/) {
        if (status == 0 && failed == getpid()) exit_as_failed();
      },
      nullptr);
  module.def("fail_at_exit", [] { failed = getpid(); });
}

std::atomic<bool> serves_snapshots = false;

/// It serves until the process exits: with status 0 until the other ranks are through, and otherwise no longer.
SnapshotServer& process_server() {
  static const pid_t process = getpid();
  static SnapshotServer* const server = [] {
    auto* made = new SnapshotServer(joined_job());
    serves_snapshots = true;
    on_exit(
        [](int status, void* started) {
          if (getpid() != process) return;
          const std::unique_ptr<SnapshotServer> ending(static_cast<SnapshotServer*>(started));
          try {
            if (status == 0 && serves_snapshots) ending->close();
          } catch (const RunError& error) {
            log_warning(error.what());
            exit_as_failed();
          }
        },
        made);
    return made;
  }();
  return *server;
}

class PythonSnapshot {
 public:
  PythonSnapshot(StateStore& store, const std::vector<std::string>& names)
      : number_(process_server().take(store, names)) {}
  PythonSnapshot(const PythonSnapshot&) = delete;
  PythonSnapshot& operator=(const PythonSnapshot&) = delete;
  ~PythonSnapshot() {
    if (getpid() != process_) return;
    // Under torchrun, a message needs the GIL to travel.
    const nb::gil_scoped_release released;
    process_server().release(number_);
  }

  void fetch(int64_t tensor, const HostFloats& whole) const {
    if (getpid() != process_)
      throw InputError("a forked process cannot fetch the optimizer's state from other ranks; copy it before the fork");
    process_server().fetch(number_, tensor, engines_shape({whole.shape_ptr(), whole.shape_ptr() + whole.ndim()}),
                           whole.data());
  }

 private:
  int64_t number_;
  pid_t process_ = getpid();
};

void bind_writing(nb::module_& module) {
  using Raw = std::tuple<std::string, Shape, nb::bytes>;
  nb::class_<StateWriter>(module, "CheckpointWriter")
      .def(
          "__init__",
          [](StateWriter* self, const nb::bytes& path, Metadata metadata, StateStore* store,
             const std::map<std::string, std::pair<std::string, Shape>>& stored,
             const std::map<std::string, Raw>& raw) {
            SavedTensors tensors{.contents = {.shapes = {}, .metadata = std::move(metadata)},
                                 .if_diverged = "it was not saved. Lower the learning rate."};
            for (const auto& [name, source] : stored)
              std::tie(tensors.sources[name], tensors.contents.shapes[name]) = source;
            for (const auto& [name, tensor] : raw) {
              const auto& [dtype, shape, bytes] = tensor;
              tensors.contents.raw[name] = {dtype, shape, {bytes.c_str(), bytes.size()}};
            }
            const std::filesystem::path main = path.c_str();
            const nb::gil_scoped_release released;
            new (self) StateWriter(main, StateWriter::Layout::Parts, std::move(tensors), store, joined_job());
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("copy_values", &StateWriter::copy_values, nb::arg().none(), WithoutGil())
      .def("write", &StateWriter::write, WithoutGil());
}

void bind_reading(nb::module_& module) {
  using Self = const Checkpoint&;
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def("__init__",
           [](Checkpoint* self, const nb::bytes& path) {
             const std::filesystem::path main = path.c_str();
             const nb::gil_scoped_release released;
             Job& job = joined_job();
             std::optional<Checkpoint> opened;
             const auto open = [&] {
               if (std::error_code ignored; !exists(main, ignored))
                 throw InputError("{} holds no checkpoint: it has no {}", main.parent_path().string(),
                                  main.filename().string());
               opened.emplace(main, job.rank(), job.size());
             };
             on_every_rank(job, open, "reading a checkpoint");
             const Metadata& notes = opened.value().run().notes;
             job.require_same("the checkpoint's checksum", notes.contains("checksum") ? notes.at("checksum") : "");
             new (self) Checkpoint(std::move(opened.value()));
           })
      .def_prop_ro("steps", &Checkpoint::step)
      .def_prop_ro("seed", [](Self self) { return self.run().seed; })
      .def_prop_ro("metadata", [](Self self) { return self.run().notes; })
      .def("tensors",
           [](Self self) {
             std::map<std::string, std::pair<std::string, Shape>> all;
             for (const auto& [name, entry] : self.tensors().entries()) all[name] = {entry.dtype, entry.shape};
             return all;
           })
      .def(
          "read",
          [](Self self, const std::string& name, const HostBytes& bytes) {
            self.tensors().read_bytes(name, std::as_writable_bytes(std::span(bytes.data(), bytes.size())));
          },
          WithoutGil())
      .def(
          "restore",
          [](Self self, const std::string& name, StateStore& store, const std::string& target) {
            return store.write_pieces(target, engines_shape(self.tensors().entries().at(name).shape),
                                      [&](const Box& box) { return self.tensors().read(name, box); });
          },
          WithoutGil());
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  bind_exit_status(module);
  nb::class_<StateStore>(module, "Store")
      .def("holds", [](const StateStore& store, const std::string& name,
                       const Shape& shape) { return store.holds(name, engines_shape(shape)); })
      .def("has_exact", &StateStore::has_exact);
  nb::class_<PythonSnapshot>(module, "Snapshot")
      .def(nb::init<StateStore&, const std::vector<std::string>&>(), WithoutGil())
      .def("fetch", &PythonSnapshot::fetch, WithoutGil());
  module.def("serves_snapshots", [] { return serves_snapshots.load(); });
  module.def(
      "close_snapshots", [] { process_server().close(); }, WithoutGil());
  module.def("end_snapshots", [] { serves_snapshots = false; });
  bind_writing(module);
  bind_reading(module);
}

}  // namespace soybean::python
