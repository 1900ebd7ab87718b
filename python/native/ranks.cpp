// The process's job, for python/soybean/_ranks.py and _torchrun.py.

#include "train/ranks.h"

#include <atomic>
#include <cstdlib>

#include "engine/comm/launcher.h"
#include "engine/comm/relayed_job.h"
#include "python/native/bindings.h"
#include "train/settings.h"

namespace soybean::python {
namespace {

/// The process's job, once it has been joined.
std::atomic<const Job*> joined = nullptr;

Job& own_job() { return *process_job(static_cast<double>(DeviceSettings().timeout)); }

/// Raises the Python exception that is named `kind` as an `Error`, which the engine's callers can catch.
template <typename Error>
void rethrow_as(const nb::python_error& error, const char* kind) {
  if (error.matches(nb::module_::import_("soybean._native").attr(kind)))
    throw Error("{}", nb::str(error.value()).c_str());
}

/// This process's RANK among torchrun's `ranks`.
int torchrun_rank(int64_t ranks) {
  if (ranks == 1) return 0;
  const char* given = std::getenv("RANK");
  const int64_t rank = given != nullptr ? parse_integer(given).value_or(-1) : -1;
  if (rank >= 0 && rank < ranks) return static_cast<int>(rank);
  throw InputError(
      "WORLD_SIZE is {}, and RANK is {}. Launch with torchrun, or give each process a RANK from 0 to {}. If each is to "
      "train alone, set SOYBEAN_ALONE=1.",
      ranks, given != nullptr ? given : "not set", ranks - 1);
}

std::shared_ptr<Job> join_over_gloo(int64_t ranks, double timeout_seconds) {
  if (ranks == 1) return std::make_shared<Job>();
  const int rank = torchrun_rank(ranks);
  const nb::gil_scoped_acquire gil;
  try {
    const nb::object job = nb::module_::import_("soybean._torchrun").attr("join")(rank, ranks, timeout_seconds);
    return nb::cast<std::shared_ptr<RelayedJob>>(job);
  } catch (const nb::python_error& error) {
    rethrow_as<InputError>(error, "InputError");
    rethrow_as<RunError>(error, "RunError");
    throw;
  }
}

std::shared_ptr<Job> join_any_launcher(double timeout_seconds) {
  const std::optional<int64_t> ranks = torchrun_ranks();
  std::shared_ptr<Job> job = ranks ? join_over_gloo(*ranks, timeout_seconds) : join_job(timeout_seconds);
  joined = job.get();
  return job;
}

/// The rank and the number of ranks. Under torchrun they are known without waiting for the others.
std::pair<int, int64_t> place_in_job() {
  if (const std::optional<int64_t> ranks = joined == nullptr ? torchrun_ranks() : std::nullopt)
    return {torchrun_rank(*ranks), *ranks};
  return {own_job().rank(), own_job().size()};
}

RelayedJob::Carry carry_with(nb::callable function) {
  return [function = std::move(function)](const RelayedJob::Route& route,
                                          std::span<const std::span<std::byte>> chunks) {
    const nb::gil_scoped_acquire gil;
    try {
      nb::list views;
      for (const std::span<std::byte> chunk : chunks) {
        PyObject* view = PyMemoryView_FromMemory(reinterpret_cast<char*>(chunk.data()), std::ssize(chunk), PyBUF_WRITE);
        if (view == nullptr) throw nb::python_error();
        views.append(nb::steal(view));
      }
      function(route.way == MessageRequest::Way::Out, route.rank, route.tag, views);
    } catch (const nb::python_error& error) {
      throw RunError("{}", nb::str(error.value()).c_str());
    }
  };
}

void bind_relayed_job(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<RelayedJob>(module, "RelayedJob")
      .def("__init__",
           [](RelayedJob* self, int rank, const std::vector<std::string>& hosts, nb::callable carry) {
             std::vector<Job::Member> members;
             members.reserve(hosts.size());
             for (const std::string& host : hosts) members.push_back({static_cast<int>(members.size()), host});
             new (self) RelayedJob(rank, std::move(members), carry_with(std::move(carry)));
           })
      .def_prop_ro("timeout", [](const RelayedJob& self) { return self.timeout_seconds(); })
      .def_prop_ro("has_stalled", [](const RelayedJob& self) { return self.has_stalled(); })
      .def(
          "lose", [](RelayedJob& self, int rank, const std::string& reason) { self.lose(rank, reason); }, without_gil)
      .def("flush", &RelayedJob::flush, without_gil)
      .def("stop", &RelayedJob::stop, without_gil);
}

}  // namespace

void bind_ranks(nb::module_& module) {
  set_job_joiner(join_any_launcher);
  bind_relayed_job(module);
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  // A session sets it too, but ranks meet before they have one.
  module.def(
      "set_timeout", [](double seconds) { process_job(seconds)->set_timeout(seconds); }, without_gil);
  module.def(
      "rank", [] { return place_in_job().first; }, without_gil);
  module.def(
      "ranks", [] { return place_in_job().second; }, without_gil);
  module.def(
      "require_same", [](const std::string& what, const std::string& value) { own_job().require_same(what, value); },
      without_gil);
  module.def(
      "all_gather", [](const std::string& own, const std::string& what) { return own_job().all_gather(own, what); },
      without_gil);
  using Bytes = nb::ndarray<uint8_t, nb::c_contig, nb::device::cpu>;
  const auto span_of = [](const Bytes& bytes) { return std::span(bytes.data(), bytes.size()); };
  module.def(
      "all_gather_bytes",
      [=](const Bytes& all, const std::string& what) {
        own_job().all_gather(std::as_writable_bytes(span_of(all)), what);
      },
      without_gil);
  module.def(
      "broadcast", [=](const Bytes& bytes, const std::string& what) { broadcast(own_job(), span_of(bytes), what); },
      without_gil);
}

}  // namespace soybean::python
