// A Session, as Python's step drives it.

#include <unistd.h>

#include <set>

#include "python/native/bindings.h"
#include "tiling/plan/topology_file.h"
#include "train/judging.h"
#include "train/planning.h"
#include "train/ranks.h"
#include "train/rehearsal.h"
#include "train/report/plan_page.h"
#include "train/report/plan_text.h"
#include "train/trace.h"

namespace soybean::python {
namespace {

using Array = nb::ndarray<nb::ro, nb::c_contig>;
using Floats = nb::ndarray<float, nb::c_contig>;
using SettingsTable =
    nb::ndarray<const float, nb::shape<-1, sizeof(UpdateSettings) / sizeof(float)>, nb::c_contig, nb::device::cpu>;

/// A tile that a worker is fed: its range along each dimension, and those dimensions as they follow each other in
/// memory.
struct InputTile {
  int worker = 0;
  /// -1 for a CPU worker.
  int gpu = -1;
  std::string name;
  Box box;

  std::vector<std::pair<int64_t, int64_t>> ranges() const {
    std::vector<std::pair<int64_t, int64_t>> all(box.rank());
    for (int dim = 0; dim < box.rank(); ++dim) all[dim] = {box[dim].begin, box[dim].end};
    return all;
  }
  std::vector<int> order() const {
    std::vector<int> all(box.rank());
    for (int position = 0; position < box.rank(); ++position) all[position] = box.dim_at(position);
    return all;
  }
};

/// Tensors that Python holds: whole ones on the host, and tiles that it has put on their workers' devices. No worker
/// calls Python.
class ArrayFeed final : public Feed {
 public:
  ArrayFeed(std::map<std::string, Array> on_host, const std::vector<std::pair<InputTile, Array>>& tiles,
            SettingsTable settings)
      : on_host_(std::move(on_host)), settings_(std::move(settings)) {
    for (const auto& [tile, array] : tiles) tiles_[{tile.worker, tile.name, tile.box}] = array;
  }

  void fill(const std::string& name, const Box& box, ElementPointer tile) const override {
    const Array& array = on_host_.at(name);
    TensorView({array.shape_ptr(), array.shape_ptr() + array.ndim()},
               {static_cast<const std::byte*>(array.data()), tile.type})
        .read_tile(box, tile);
  }

  const void* on_device(int worker, const std::string& name, const Box& box) const override {
    return on_host_.contains(name) ? nullptr : tiles_.at({worker, name, box}).data();
  }

  std::span<const UpdateSettings> updates() const override {
    return {reinterpret_cast<const UpdateSettings*>(settings_.data()), settings_.shape(0)};
  }

 private:
  std::map<std::string, Array> on_host_;
  std::map<std::tuple<int, std::string, Box>, Array> tiles_;
  SettingsTable settings_;
};

ForeignTensor foreign(const Floats& array) {
  if (!array.is_valid()) return {};
  return {array.data(), static_cast<int64_t>(array.size()),
          array.device_type() == nb::device::cpu::value ? -1 : array.device_id()};
}

/// It takes the elements over.
nb::dict as_arrays(NamedTensors& tensors) {
  nb::dict arrays;
  for (auto& [name, tensor] : tensors) {
    auto* values = new std::vector<float>(std::move(tensor.values));
    const nb::capsule owner(values, [](void* last) noexcept { delete static_cast<std::vector<float>*>(last); });
    arrays[name.c_str()] = nb::ndarray<nb::numpy, float>(values->data(), {values->size()}, owner);
  }
  return arrays;
}

struct PythonSettings : SessionSettings {
  /// Otherwise it only plans, and the devices need not be there.
  bool runs = true;
  /// The file for a timeline of the first steps.
  std::optional<std::string> trace;
};

class PythonSession {
 public:
  PythonSession(const ModelDefinition& model, const Recipe& recipe, Mode mode, PythonSettings settings) {
    // One rank may plan by itself.
    const auto job =
        settings.runs ? process_job(static_cast<double>(settings.devices.timeout)) : std::make_shared<Job>();
    if (!settings.runs && !settings.devices.devices && settings.planning.topology)
      settings.devices.devices = std::to_string(read_topology(*settings.planning.topology).devices());
    const Devices devices(settings.devices, job, settings.runs);
    const std::optional<std::string>& trace = settings.trace;
    job->require_same("whether there is a trace", trace ? "one" : "none");
    if (trace)
      on_leader(
          *job, [&] { Trace::check(*trace); }, "preparing a trace");
    session_ = std::make_unique<Session>(ModelGraphs(model, recipe, mode, devices.element_type()), devices,
                                         settings.planning, settings.seed, trace.has_value());
    if (!trace) return;
    // Every rank must ask for the runner.
    if (Runner& runner = session_->runner(); job->leads()) runner.on_pass = Trace(*trace);
  }
  PythonSession(const PythonSession&) = delete;
  PythonSession& operator=(const PythonSession&) = delete;
  ~PythonSession() {
    // A forked process has none of the threads that this would wait for.
    if (getpid() != process_) static_cast<void>(session_.release());  // NOLINT(bugprone-unused-return-value)
  }

  Session* operator->() const { return session_.get(); }
  const Devices& devices() const { return session_->devices(); }
  bool on_gpus() const { return devices().kind() == Devices::Kind::Cuda; }

  void replan(const ModelDefinition& model, const Recipe& recipe) const {
    session_->replan(ModelGraphs(model, recipe, Mode::Training, devices().element_type()));
  }

  /// As text, as that with every layer, as JSON and as a page. The graph counts neither frozen nor quantised
  /// `parameters`.
  std::array<std::string, 4> report(const std::string& name, int64_t host_bytes, int64_t parameters) const {
    PlanReport report(*session_, name, Front::Python);
    report.host_bytes = host_bytes;
    report.parameters = std::max(parameters, report.parameters);
    return {plan_as_text(report), plan_as_text(report, true), plan_as_json(report),
            plan_page(report, *session_->graphs().planned().graph)};
  }

  double flops_per_step() const {
    const Graph& graph = *session_->graphs().planned().graph;
    double flops = 0;
    for (const Node& node : graph.nodes()) {
      if (node.parameter >= 0) continue;
      const IndexSpace& indices = graph.groups()[node.group].indices;
      std::vector<Range> whole(indices.size());
      for (int i = 0; i < indices.size(); ++i) whole[i] = {0, indices[i].extent};
      flops += node.flops(whole);
    }
    return flops * static_cast<double>(session_->graphs().microbatches());
  }

  /// Into how many parts the plan cuts a batch for its products, as micro-batches and over devices.
  int64_t parts_of_batch() const {
    const Graph& graph = *session_->graphs().planned().graph;
    const Plan& plan = session_->planning().plan();
    int64_t most = 1;
    for (const Node& node : graph.nodes()) {
      if (!node.signature.is_product()) continue;
      const int batch = graph.groups()[node.group].indices.find(kBatchIndex);
      int64_t parts = 1;
      for (size_t cut = 0; cut < plan.cuts.size() && batch >= 0; ++cut)
        parts *= plan.splits[node.group][cut] == batch ? plan.cuts[cut] : 1;
      most = std::max(most, parts);
    }
    return most * session_->graphs().microbatches();
  }

  /// Returns the parameters and statistics that such a step changes.
  std::vector<std::string> prepare(const StepKind& kind) const {
    Runner& runner = session_->runner();
    runner.prepare({kind});
    const Graph& last = *runner.network_of(kind).graph;
    std::set<std::string> changed;
    for (const Node& node : last.nodes()) {
      if (node.outputs.front() == node.parameter) changed.insert(last.tensor(node.parameter).name);
    }
    return {changed.begin(), changed.end()};
  }

  std::vector<InputTile> input_tiles(const StepKind& kind) const {
    std::vector<InputTile> tiles;
    const std::vector<int>& gpus = devices().gpus();
    session_->runner().for_each_input(kind, [&](int worker, const std::string& name, const Box& box) {
      tiles.push_back({worker, gpus.empty() ? -1 : gpus[worker % gpus.size()], name, box});
    });
    return tiles;
  }

  /// Gives every rank the whole of a parameter or state.
  void share(const std::string& name, const Floats& whole) const {
    const HostTensor value = session_->state().read(name);
    SOYBEAN_ASSERT(foreign(whole).gpu < 0 && (value.values.empty() || value.values.size() == whole.size()));
    std::ranges::copy(value.values, whole.data());
    broadcast(devices().job(), std::span(whole.data(), whole.size()), "sharing a parameter");
  }

 private:
  std::unique_ptr<Session> session_;
  pid_t process_ = getpid();
};

void bind_settings(nb::module_& module) {
  using Text = std::optional<std::string>;
  nb::class_<PythonSettings>(module, "Settings")
      .def(
          "__init__",
          [](PythonSettings* self, bool runs, uint64_t seed, Text devices, int threads, Text precision, int64_t timeout,
             std::map<int, int64_t> reserved, std::string strategy, Text topology, Text memory_limit, Text trace) {
            const DeviceSettings chosen{.devices = std::move(devices),
                                        .threads = threads,
                                        .precision = std::move(precision),
                                        .timeout = timeout,
                                        .reserved_bytes = std::move(reserved)};
            const PlanSettings planning{.strategy = std::move(strategy),
                                        .topology = std::move(topology),
                                        .memory_limit = std::move(memory_limit)};
            new (self) PythonSettings{{{}, chosen, planning, seed}, runs, std::move(trace)};
          },
          nb::arg("runs"), nb::arg("seed"), nb::arg("devices").none(), nb::arg("threads"), nb::arg("precision").none(),
          nb::arg("timeout"), nb::arg("reserved"), nb::arg("strategy"), nb::arg("topology").none(),
          nb::arg("memory_limit").none(), nb::arg("trace").none());
  module.def("multiplies_bfloat16", [](const PythonSettings& settings) {
    try {
      if (!settings.runs && settings.planning.topology) {
        if (read_topology(*settings.planning.topology).card_without_bf16() != nullptr) return false;
        if (!settings.devices.devices) return true;
      }
      return Devices(settings.devices, std::make_shared<Job>(), false).multiplies_bfloat16();
    } catch (const InputError&) {
      // A session says what is wrong with them.
      return false;
    }
  });
  nb::class_<Recipe>(module, "Recipe")
      .def("__init__", [](Recipe* self, int64_t batch, int64_t microbatches, double clip_norm, int moments) {
        new (self) Recipe{batch, microbatches, clip_norm};
        // Each step brings the numbers, so only the kind of update counts.
        if (moments == 1) self->optimizer = Sgd{.momentum = 1};
        if (moments == 2) self->optimizer = AdamW();
      });
  nb::enum_<Mode>(module, "Mode")
      .value("TRAINING", Mode::Training)
      .value("EVALUATION", Mode::Evaluation)
      .value("PREVIEW", Mode::Preview);
  nb::class_<StepKind>(module, "StepKind").def(nb::init<Mode, int64_t, int>()).def_ro("variant", &StepKind::variant);
  // NumPy makes the type of a row from this, so Python names the numbers and never counts them.
#define SOYBEAN_FIELD(name)                         \
  {                                                 \
#name, { "f4", offsetof(UpdateSettings, name) } \
  }
  module.attr("update_fields") = std::map<std::string, std::pair<std::string, size_t>>{SOYBEAN_FIELD(lr),
                                                                                       SOYBEAN_FIELD(step),
                                                                                       SOYBEAN_FIELD(l2),
                                                                                       SOYBEAN_FIELD(weight_decay),
                                                                                       SOYBEAN_FIELD(gradient_weight),
                                                                                       SOYBEAN_FIELD(square_weight),
                                                                                       SOYBEAN_FIELD(eps),
                                                                                       SOYBEAN_FIELD(momentum),
                                                                                       SOYBEAN_FIELD(nesterov),
                                                                                       SOYBEAN_FIELD(gradient_scale)};
#undef SOYBEAN_FIELD
  module.attr("most_trained") = kMostUpdateSettings;
  module.attr("most_threads") = kMaxThreads;
}

void bind_feeds(nb::module_& module) {
  nb::class_<InputTile>(module, "InputTile")
      .def_ro("gpu", &InputTile::gpu)
      .def_ro("name", &InputTile::name)
      .def_prop_ro("ranges", &InputTile::ranges)
      .def_prop_ro("order", &InputTile::order);
  nb::class_<ArrayFeed>(module, "Feed")
      .def(nb::init<std::map<std::string, Array>, const std::vector<std::pair<InputTile, Array>>&, SettingsTable>());
}

void bind_judging(nb::module_& module) {
  nb::class_<Comparison>(module, "Comparison")
      .def(nb::init<std::string, double, double, double, std::optional<double>>(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().none());
  module.def("is_only_rounding", is_only_rounding);
  module.def("judge", [](const std::vector<Comparison>& comparisons, double tolerance) {
    const Verification verification{.differences = judge(comparisons, tolerance), .tolerance = tolerance};
    std::vector<std::tuple<std::string, double, double>> all;
    all.reserve(comparisons.size());
    for (const auto& [name, error, unseen] : verification.differences) all.emplace_back(name, error, unseen);
    return std::pair(std::string(verification.verdict()), all);
  });
}

template <typename Work>
auto without_gil(Work work) {
  const nb::gil_scoped_release released;
  return work();
}

void bind_state(nb::class_<PythonSession>& session) {
  using Self = const PythonSession&;
  session.def("lacking", [](Self self, const StepKind& kind) { return self->runner().lacking(kind); })
      .def("is_direct", [](Self self, const std::string& name) { return self->state().is_direct(name); })
      .def("is_whole_on_every_rank",
           [](Self self, const std::string& name) { return self->state().is_whole_on_every_rank(name); })
      .def("write",
           [](Self self, const std::map<std::string, Floats>& arrays, const std::vector<std::string>& zeros) {
             std::map<std::string, ForeignTensor> tensors;
             for (const auto& [name, array] : arrays) tensors[name] = foreign(array);
             for (const std::string& name : zeros) tensors[name] = {};
             without_gil([&] { self->state().write(tensors); });
           })
      .def("write_from",
           [](Self self, const std::map<std::string, Source>& given, const std::vector<std::string>& lent) {
             std::map<std::string, WeightSource> sources;
             for (const auto& [name, source] : given) sources[name] = source.read;
             std::map<std::string, ConstElementPointer> wholes;
             for (const std::string& name : lent) wholes.emplace(name, given.at(name).plain.value());
             without_gil([&] { self->state().write(sources, wholes); });
           })
      .def("read_own",
           [](Self self, const std::string& name, const Floats& whole) {
             return without_gil([&] { return self->state().read_own(name, foreign(whole)); });
           })
      .def("share", &PythonSession::share, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace

void bind_session(nb::module_& module) {
  bind_settings(module);
  bind_feeds(module);
  bind_judging(module);

  using Self = const PythonSession&;
  const nb::call_guard<nb::gil_scoped_release> released;
  nb::class_<PythonSession> session(module, "Session");
  session
      .def("__init__",
           [](PythonSession* self, nb::callable function, const Recipe& recipe, Mode mode,
              const PythonSettings& settings) {
             const ModelDefinition model = definition_of(std::move(function));
             without_gil([&] { new (self) PythonSession(model, recipe, mode, settings); });
           })
      .def("replan",
           [](Self self, nb::callable function, const Recipe& recipe) {
             const ModelDefinition model = definition_of(std::move(function));
             without_gil([&] { self.replan(model, recipe); });
           })
      .def_prop_ro("devices", [](Self self) { return self.devices().count(); })
      .def_prop_ro("on_gpus", &PythonSession::on_gpus)
      .def_prop_ro("multiplies_in_tf32",
                   [](Self self) { return self.on_gpus() && self.devices().precision() != Precision::Fp32; })
      .def_prop_rw(
          "steps", [](Self self) { return self->steps(); }, [](Self self, int64_t steps) { self->set_steps(steps); })
      .def("set_seed", [](Self self, uint64_t seed) { self->set_seed(seed); })
      .def_prop_ro("store", [](Self self) -> StateStore& { return self->state(); })
      .def(
          "brief", [](Self self) { return plan_in_brief(*self.operator->()); }, released)
      .def("graph", [](Self self) { return self->graph(); })
      .def("flops_per_step", &PythonSession::flops_per_step)
      .def("parts_of_batch", &PythonSession::parts_of_batch)
      .def("report", &PythonSession::report, released)
      .def("prepare", &PythonSession::prepare, released)
      .def(
          "forget", [](Self self, int variant) { self->forget(variant); }, released)
      .def("input_tiles", &PythonSession::input_tiles)
      .def("run",
           [](Self self, const StepKind& kind, const ArrayFeed& feed) {
             StepOutput output = without_gil([&] { return self->run(kind, feed); });
             return nb::make_tuple(output.loss, output.grad_norm, as_arrays(output.results));
           })
      .def("rehearse",
           [](Self self, const StepKind& kind, const ArrayFeed& feed, const std::set<std::string>& checked) {
             Rehearsal done = without_gil([&] { return self->rehearse(kind, feed, checked); });
             return nb::make_tuple(done.output.loss, done.output.grad_norm, as_arrays(done.output.results),
                                   as_arrays(done.gradients), as_arrays(done.changed));
           });
  bind_state(session);
}

}  // namespace soybean::python
