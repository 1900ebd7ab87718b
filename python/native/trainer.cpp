// A Session, as Python's step drives it.

#include <set>

#include "engine/graph/print.h"
#include "python/native/bindings.h"
#include "train/ranks.h"
#include "train/report/plan_page.h"
#include "train/report/plan_text.h"
#include "train/runner.h"

namespace soybean::python {
namespace {

using FedArrays = std::map<std::string, nb::ndarray<nb::ro, nb::c_contig>>;
using SettingsTable =
    nb::ndarray<const float, nb::shape<-1, sizeof(UpdateSettings) / sizeof(float)>, nb::c_contig, nb::device::cpu>;

/// A box as its range along each dimension, and those dimensions as they follow each other in memory.
struct TileBox {
  std::vector<std::pair<int64_t, int64_t>> ranges;
  std::vector<int> order;

  explicit TileBox(const Box& box) {
    for (int dim = 0; dim < box.rank(); ++dim) {
      ranges.emplace_back(box[dim].begin, box[dim].end);
      order.push_back(box.dim_at(dim));
    }
  }
};

/// Tensors that Python holds. It cuts the tiles of those on a GPU itself, there.
class ArrayFeed final : public Feed {
 public:
  ArrayFeed(const FedArrays& arrays, const SettingsTable& settings, nb::handle cut_tile)
      : arrays_(arrays), settings_(settings), cut_tile_(cut_tile) {}

  void fill(const std::string& name, const Box& box, ElementPointer tile) const override {
    const auto& array = arrays_.at(name);
    TensorView({array.shape_ptr(), array.shape_ptr() + array.ndim()},
               {static_cast<const std::byte*>(array.data()), tile.type})
        .read_tile(box, tile);
  }

  const void* on_device(const std::string& name, const Box& box) const override {
    if (arrays_.contains(name)) return nullptr;
    const nb::gil_scoped_acquire gil;
    return nb::cast<nb::ndarray<nb::ro, nb::c_contig>>(cut_tile_(name, TileBox(box)), false).data();
  }

  std::span<const UpdateSettings> updates() const override {
    return {reinterpret_cast<const UpdateSettings*>(settings_.data()), settings_.shape(0)};
  }

 private:
  const FedArrays& arrays_;
  const SettingsTable& settings_;
  nb::handle cut_tile_;
};

/// An Executor's HeldTile, with its memory as bytes.
struct ExposedTile {
  std::string name;
  bool is_master = false;
  Shape shape;
  TileBox box;
  std::optional<std::pair<int64_t, int64_t>> part;
  nb::ndarray<nb::pytorch, uint8_t> memory;
  bool is_rounded = false;
};

struct TrainerSettings : SessionSettings {
  /// Otherwise it only plans, and the devices need not be there.
  bool runs = true;
};

class PythonTrainer {
 public:
  PythonTrainer(const ModelDefinition& model, const TrainerSettings& settings)
      : session_(open(model, settings)), seed_(settings.seed), has_topology_(settings.planning.topology) {}

  bool on_gpus() const { return session_.devices().kind() == Devices::Kind::Cuda; }
  bool multiplies_in_tf32() const { return on_gpus() && session_.devices().precision() != Precision::Fp32; }
  std::string graph() const { return session_.graph(); }
  void forget(int variant) { session_.forget(variant); }

  /// As text, as JSON and as a page.
  std::array<std::string, 3> report(const std::string& name) const {
    const PlanReport report(session_, name, has_topology_);
    const Graph& planned = *session_.graphs().planned().graph;
    return {plan_as_text(report, planned), plan_as_json(report, planned), plan_page(report, planned)};
  }

  /// Returns the parameters that such a step changes.
  std::vector<std::string> prepare(int variant, bool trains, int64_t samples) {
    const ModelGraphs& graphs = session_.graphs();
    const Runner::StepKind kind = kind_of(variant, trains, samples);
    session_.runner().prepare({{Mode::Training, graphs.recipe().batch}, kind});
    const Graph& last = *graphs.network(graphs.passes(kind.mode, samples, variant).back()).graph;
    std::set<std::string> changed;
    for (const Node& node : last.nodes()) {
      if (node.parameter >= 0) changed.insert(last.tensor(node.parameter).name);
    }
    return {changed.begin(), changed.end()};
  }

  /// Returns the loss, and the gradients' norm if they are clipped.
  std::pair<double, std::optional<double>> run(int variant, bool trains, int64_t samples, int64_t step,
                                               const FedArrays& arrays, const SettingsTable& settings,
                                               nb::handle cut_tile) {
    const nb::gil_scoped_release without_gil;
    Runner& runner = session_.runner();
    // Programs that were forgotten leave no executor.
    runner.executor();
    runner.start(kind_of(variant, trains, samples), {seed_, step, 0}, ArrayFeed(arrays, settings, cut_tile));
    const StepOutput output = runner.finish();
    return {output.loss, output.grad_norm};
  }

  /// Holds the GIL, which making an array needs, but not while the executor is made.
  std::vector<ExposedTile> tiles() {
    const Executor& executor = *[this] {
      const nb::gil_scoped_release without_gil;
      return &session_.runner().executor();
    }();
    std::vector<ExposedTile> all;
    for (const auto& [worker, placement, data] : executor.held_tiles()) {
      const bool is_master = placement.name.ends_with(master_of(""));
      const int gpu = on_gpus() ? session_.devices().gpus().at(worker - executor.local_workers().begin) : 0;
      const auto bytes = static_cast<size_t>(placement.count() * element_bytes(data.type));
      all.push_back(
          {placement.name.substr(0, placement.name.size() - (is_master ? master_of("").size() : 0)),
           is_master,
           placement.shape,
           TileBox(placement.box),
           placement.part ? std::optional(std::pair(placement.part->begin, placement.part->end)) : std::nullopt,
           {data.bytes,
            {bytes},
            {},
            {},
            nb::dtype<uint8_t>(),
            on_gpus() ? nb::device::cuda::value : nb::device::cpu::value,
            gpu},
           data.type == ElementType::BFloat16});
    }
    return all;
  }

  /// Gives every rank the whole of a parameter or state.
  void collect(const std::string& name, const nb::ndarray<float, nb::c_contig, nb::device::cpu>& whole) {
    const HostTensor value = session_.runner().executor().read(name);
    SOYBEAN_ASSERT(value.values.empty() || value.values.size() == whole.size());
    std::ranges::copy(value.values, whole.data());
    broadcast(session_.devices().job(), std::span(whole.data(), whole.size()), "sharing a parameter");
  }

 private:
  static Runner::StepKind kind_of(int variant, bool trains, int64_t samples) {
    return {trains ? Mode::Training : Mode::Evaluation, samples, variant};
  }

  static Session open(const ModelDefinition& model, TrainerSettings settings) {
    ModelGraphs graphs(model, settings.recipe);
    // One rank may plan by itself.
    const auto job =
        settings.runs ? process_job(static_cast<double>(settings.devices.timeout)) : std::make_shared<Job>();
    if (!settings.runs && !settings.devices.devices && settings.planning.topology)
      settings.devices.devices = std::to_string(read_topology(*settings.planning.topology).devices());
    return {std::move(graphs), Devices(settings.devices, job, settings.runs), settings.planning, settings.seed};
  }

  Session session_;
  uint64_t seed_;
  bool has_topology_;
};

void bind_settings(nb::module_& module) {
  using Text = std::optional<std::string>;
  nb::class_<TrainerSettings>(module, "Settings")
      .def(
          "__init__",
          [](TrainerSettings* self, bool runs, int64_t batch, int64_t microbatches, double clip_norm, int moments,
             uint64_t seed, Text devices, int threads, Text precision, std::string strategy, Text topology,
             Text memory_limit) {
            Recipe recipe{batch, microbatches, clip_norm};
            // Each step brings the numbers, so only the kind of update counts.
            if (moments == 1) recipe.optimizer = Sgd{.momentum = 1};
            if (moments == 2) recipe.optimizer = AdamW();
            const PlanSettings planning{.strategy = std::move(strategy),
                                        .topology = std::move(topology),
                                        .memory_limit = std::move(memory_limit)};
            new (self)
                TrainerSettings{{recipe, {std::move(devices), threads, std::move(precision)}, planning, seed}, runs};
          },
          nb::arg("runs"), nb::arg("batch"), nb::arg("microbatches"), nb::arg("clip_norm"), nb::arg("moments"),
          nb::arg("seed"), nb::arg("devices").none(), nb::arg("threads"), nb::arg("precision").none(),
          nb::arg("strategy"), nb::arg("topology").none(), nb::arg("memory_limit").none());
  module.attr("most_trained") = kMostUpdateSettings;
}

}  // namespace

void bind_trainer(nb::module_& module) {
  bind_settings(module);
  nb::class_<TileBox>(module, "Box").def_ro("ranges", &TileBox::ranges).def_ro("order", &TileBox::order);
  nb::class_<ExposedTile>(module, "Tile")
      .def_ro("name", &ExposedTile::name)
      .def_ro("is_master", &ExposedTile::is_master)
      .def_ro("shape", &ExposedTile::shape)
      .def_ro("box", &ExposedTile::box)
      .def_ro("part", &ExposedTile::part)
      .def_ro("memory", &ExposedTile::memory, nb::rv_policy::reference)
      .def_ro("is_rounded", &ExposedTile::is_rounded);

  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<PythonTrainer>(module, "Trainer")
      .def("__init__",
           [](PythonTrainer* self, nb::callable function, const TrainerSettings& settings) {
             const ModelDefinition model = definition_of(std::move(function));
             const nb::gil_scoped_release released;
             new (self) PythonTrainer(model, settings);
           })
      .def_prop_ro("on_gpus", &PythonTrainer::on_gpus)
      .def_prop_ro("multiplies_in_tf32", &PythonTrainer::multiplies_in_tf32)
      .def("graph", &PythonTrainer::graph)
      .def("report", &PythonTrainer::report, without_gil)
      .def("prepare", &PythonTrainer::prepare, without_gil)
      .def("forget", &PythonTrainer::forget, without_gil)
      .def("run", &PythonTrainer::run)
      .def("tiles", &PythonTrainer::tiles)
      .def("collect", &PythonTrainer::collect, without_gil);
}

}  // namespace soybean::python
