#include "engine/device/cuda/fast_path.h"
#include "data/formats/pixel_data.h"
#include "engine/core/box_op.h"
#include "tests/cuda/strict_backend.h"
#include "tests/support/catch.h"
#include "tests/support/log_lines.h"
#include "tests/support/samples.h"
#include "tests/training/small_run.h"
#include "tiling/lower/lower.h"
#include "tiling/plan/baselines.h"

namespace soybean {
namespace {

/// Trains on one GPU, checks the run against the CPU's, and returns what the stand-in counted.
standin::Counts check_run_on(const standin::Settings& machine, const CudaSettings& settings) {
  const std::vector<SmallModel> models = small_models();
  const SmallModel& small = models.back();
  check_same_run(small.run(data_parallel_plan(*small.network.graph, {}), make_standin_backend({0}, settings, machine)),
                 small.reference());
  CHECK(standin::take_violations().empty());
  CHECK(standin::counts().live_objects == 0);
  return standin::counts();
}

TEST_CASE("fast paths that prove themselves are used, unless they are turned off", "[cuda]") {
  const LogLines log;
  const standin::Counts fast = check_run_on(roomy_gpus(1), {Precision::Fp32});
  CHECK_FALSE(log.has("Dropped"));
  CHECK(fast.fused_gemms > 0);
  CHECK(fast.graph_launches == 5 + 2);
  const standin::Counts plain = check_run_on(roomy_gpus(1), {.precision = Precision::Fp32, .fast_paths = false});
  CHECK(plain.fused_gemms + plain.graph_launches == 0);
}

TEST_CASE("a fast path that disagrees is dropped with a log line, and the run is right", "[cuda]") {
  standin::Settings machine = roomy_gpus(2);
  machine.flaw = standin::Settings::Flaw::IgnoresBias;
  for (const bool deterministic : {false, true}) {
    const LogLines log;
    check_run_on(machine, {Precision::Fp32, deterministic});
    CHECK(log.has("Dropped the fast path 'cuBLASLt with a ReLU' for a 24 x 24 x 48 product"));
    CHECK(log.has("Dropped the fast path 'cuBLASLt with a bias'"));
    CHECK(log.has("differs from the plain path"));
  }
}

TEST_CASE("a fast path that would hide a NaN is dropped", "[cuda]") {
  standin::Settings machine = roomy_gpus(3);
  machine.flaw = standin::Settings::Flaw::LosesNan;
  const LogLines log;
  check_run_on(machine, {Precision::Fp32});
  CHECK(log.has("it turns NaN into a number"));
  CHECK_FALSE(log.has("cuBLASLt with a bias"));
}

TEST_CASE("a convolution that cuDNN refuses is tried on fewer images, and only then refused", "[cuda]") {
  const std::vector<SmallModel> models = small_models();
  const SmallModel& small = models[2];
  const Plan plan = data_parallel_plan(*small.network.graph, {});
  standin::Settings machine = roomy_gpus(6);
  machine.most_images = 1;
  const LogLines log;
  check_same_run(small.run(plan, make_standin_backend({0}, {Precision::Fp32}, machine)), small.reference());
  CHECK(log.count("on fewer images at a time") == 1);
  machine.most_images = 0;
  CHECK_FAILS(InputError, "cuDNN has no algorithm",
              small.run(plan, make_standin_backend({0}, {Precision::Fp32}, machine)));
}

TEST_CASE("where a tile has no plain kernel, a fast path is taken only if it agrees with the CPU", "[cuda]") {
  constexpr int64_t kElements = 100;
  const auto copying = [](int input) {
    return make_kernel([=](const KernelArgs& args) {
      args.stream->apply(BoxOp::run(args.outputs[0], kElements, args.inputs[input]));
    });
  };
  const auto path = [&](int input) {
    return FastPath{fmt::format("copy {}", input), [=] {
                      Kernels kernels;
                      kernels.push_back(copying(input));
                      return kernels;
                    }};
  };
  const LogLines log;
  with_standin_context({}, 0, [&](CudaContext& context) {
    const TrialTile tile =
        TrialTile::of_product("a copy", ElementType::Float32, {kElements, kElements}, {1, kElements}, {}, true);
    const auto on_cpu = [&] { return copying(0); };
    CHECK_FALSE(prove_against_cpu(tile, on_cpu, {path(1)}, context).kernel);
    CHECK(prove_against_cpu(tile, on_cpu, {path(1), path(0)}, context).kernel);
  });
  CHECK(log.count("Dropped the fast path 'copy 1'") == 2);
  CHECK_FALSE(log.has("copy 0"));
}

TEST_CASE("steps that cannot be recorded are queued one by one", "[cuda]") {
  standin::Settings machine = roomy_gpus(4);
  machine.can_capture = false;
  const LogLines log;
  CHECK(check_run_on(machine, {Precision::Fp32}).graph_launches == 0);
  CHECK(log.has("Dropped the fast path 'replay of a CUDA graph'"));
}

TEST_CASE("a step of ResNet-50 on one GPU makes at most 700 launches", "[cuda]") {
  Model model = built_in_model("resnet50");
  // The launches do not depend on these sizes, and the stand-in's arithmetic does.
  model.input = {3, 32, 32};
  model.recipe.batch = 2;
  standin::Settings machine;
  machine.memory_bytes = int64_t{2} << 30U;
  for (const ElementType type : {ElementType::Float32, ElementType::BFloat16}) {
    const ModelGraphs graphs = graphs_of(model).in_precision(type);
    Runner runner(graphs, data_parallel_plan(*graphs.planned().graph, {}),
                  only(make_standin_backend({0}, {.deterministic = true, .fast_paths = false}, machine)));
    runner.executor();
    const int64_t before = standin::counts().launches;
    const std::unique_ptr<Dataset> data = make_synthetic_data(model.input, class_count(model), 0);
    train(runner, *data, train_settings(model, *data, 1, 0), {});
    const int64_t launches = standin::counts().launches - before;
    CAPTURE(name_of(type), launches);
    CHECK(launches <= 700);
    CHECK(launches > 3 * 53);
  }
}

TEST_CASE("a step of GPT-2 on one GPU has at most 450 instructions", "[cuda]") {
  for (const ElementType type : {ElementType::Float32, ElementType::BFloat16}) {
    const ModelGraphs graphs = graphs_of(built_in_model("gpt2")).in_precision(type);
    const Graph& graph = *graphs.planned().graph;
    CHECK(lower(graph, data_parallel_plan(graph, {})).devices[0].instructions.size() <= 450);
  }
}

/// Random pixels of the model's own size, which are not resized.
std::unique_ptr<Dataset> pixel_data(const Shape& input) {
  PixelArrays arrays;
  arrays.channels = input[0];
  arrays.height = input[1];
  arrays.width = input[2];
  for (int64_t i = 0; i < 7 * volume(input); ++i)
    arrays.pixels.push_back(static_cast<uint8_t>(Random(1).below(i, 256)));
  arrays.answers.labels = {0, 1, 2, 3, 4, 5, 0};
  DataRequest request;
  request.input = input;
  request.preprocessing = {{0.4, 0.5, 0.6}, {0.2, 0.25, 0.3}};
  return make_pixel_data(std::move(arrays), request);
}

TEST_CASE("images go to GPUs as bytes, under any split, and give the run that float32 does", "[cuda]") {
  std::vector<SmallModel> models = small_models();
  SmallModel& small = models[2];
  small.data = pixel_data(small.model.input);
  const SmallRun reference = small.run(data_parallel_plan(*small.network.graph, {}),
                                       make_standin_backend({0}, {Precision::Fp32}, roomy_gpus(5)));
  const IndexSpace& first = small.network.graph->groups()[0].indices;
  for (const char* index : {"n", "c", "p", "q"}) {
    Plan plan = data_parallel_plan(*small.network.graph, {2});
    plan.splits[0] = {first.find(index)};
    check_same_run(small.run(plan, make_standin_backend({0, 1}, {}, roomy_gpus(5))), reference);
    CHECK(standin::take_violations().empty());
  }
  const auto uploaded = [&](Precision precision) {
    small.run(data_parallel_plan(*small.network.graph, {}), make_standin_backend({0}, {precision}, roomy_gpus(5)));
    return standin::counts().uploaded_bytes;
  };
  // Five steps have 13 images, and the evaluation 7.
  CHECK(uploaded(Precision::Fp32) - uploaded(Precision::Default) == 3 * 20 * volume(small.model.input));
}

}  // namespace

}  // namespace soybean
