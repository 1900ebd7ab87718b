#include "apps/flags.h"

#include <ranges>

#include "engine/core/error.h"
#include "engine/core/text.h"
#include "tiling/plan/topology_file.h"
#include "tiling/search/strategy.h"

namespace soybean {
namespace {

constexpr int64_t kMostCount = int64_t{1} << 53;

/// CLI11 would read 010 as octal, and its own messages show the limits of the C++ type.
template <typename Target>
CLI::Option* add_count(CLI::App& app, const std::string& flag, Target& target, const std::string& help, int64_t least,
                       int64_t most = kMostCount) {
  const auto read = [&target, flag, least, most](const std::string& text) {
    const std::optional<int64_t> value = parse_integer(text);
    if (!value || *value < least || *value > most) {
      throw InputError(
          "{} must be a whole number {}, not '{}'", flag,
          most == kMostCount ? fmt::format("of at least {}", least) : fmt::format("from {} to {}", least, most), text);
    }
    const int64_t count = *value;
    target = count;
  };
  return app.add_option_function<std::string>(flag, read, help)->type_name("N");
}

CLI::Option* add_text(CLI::App& app, const std::string& flag, std::optional<std::string>& target,
                      const std::string& type, const std::string& help) {
  const auto read = [&target, flag](const std::string& text) {
    if (text.empty()) throw InputError("{} needs a value, and was given an empty one", flag);
    target = text;
  };
  return app.add_option_function<std::string>(flag, read, help)->type_name(type);
}

CLI::Option* add_list(CLI::App& app, const std::string& flag, std::vector<std::string>& target, const std::string& type,
                      const std::string& help) {
  const auto read = [&target](const CLI::results_t& values) {
    target = values;
    return true;
  };
  return app.add_option(flag, read, help)->type_name(type)->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

void add_model_flags(CLI::App& app, Options& options) {
  const std::string group = "Model";
  add_count(app, "--batch", options.batch, "The global batch, whatever the device count", 1)->group(group);
  add_count(app, "--context", options.context, "The tokens in a row of a language model's data", 2)->group(group);
  add_text(app, "--classes", options.classes, "N|auto",
           "Give the last layer a new size; auto counts the data's classes")
      ->group(group);
  add_text(app, "--recipe", options.recipe, "NAME",
           "Train as 'fine-tune' or a file says, in place of the model's own settings")
      ->group(group);
  add_list(app, "--set", options.overrides, "KEY=VALUE", "Override a key of the model file; may be repeated")
      ->group(group);
  add_list(app, "--freeze", options.freeze, "PATTERN", "Leave these parameters untrained, as in 'features.*'")
      ->group(group);
}

void add_device_flags(CLI::App& app, Options& options) {
  const std::string group = "Devices and plan";
  add_text(app, "--devices", options.devices, "D",
           "cpu:N workers, cuda for all GPUs, or cuda:0,1,2 (default: all GPUs, else the CPU)")
      ->group(group);
  add_count(app, "--threads", options.threads, "Threads per CPU worker (default: an equal share of the cores)", 1,
            kMaxThreads)
      ->group(group);
  add_count(app, "--timeout", options.timeout, "Seconds that a GPU or a rank may wait for its peers (default: 300)", 1)
      ->group(group);
}

void add_planning_flags(CLI::App& app, Options& options) {
  const std::string group = "Devices and plan";
  add_device_flags(app, options);
  app.add_option("--objective", options.objective, "What auto minimises (default: time)")
      ->type_name("time|bytes")
      ->group(group);
  add_text(app, "--topology", options.topology, "FILE",
           fmt::format("The machine to plan for: a file, a card such as rtx-4090, or one of {}",
                       fmt::join(std::views::keys(built_in_topologies()), ", ")))
      ->group(group);
  add_text(app, "--memory-limit", options.memory_limit, "SIZE", "The most that one device may hold, as in 512MiB")
      ->group(group);
  app.add_option("--search", options.search, "How auto searches")->type_name("auto|exact|recursive")->group(group);
}

void add_strategy_flags(CLI::App& app, Options& options) {
  const std::string group = "Devices and plan";
  CLI::Option* strategy = app.add_option("--strategy", options.strategy,
                                         "auto (default), data, model, owt, tensor, fsdp, pipeline, random:SEED, or a "
                                         "hybrid such as data=2,tensor=2,pipeline=2")
                              ->type_name("S")
                              ->group(group);
  add_text(app, "--plan", options.plan, "FILE", "Use a saved plan")->excludes(strategy)->group(group);
}

void add_loader_flags(CLI::App& app, Options& options) {
  const std::string group = "Data";
  app.add_flag("--skip-bad-images", options.skip_bad_images, "Decode every image first, and leave out those that fail")
      ->group(group);
  add_count(app, "--loader-threads", options.loader_threads, "Threads that decode images (default: one per core)", 1,
            1024)
      ->group(group);
}

void add_data_flags(CLI::App& app, Options& options) {
  const std::string group = "Data";
  app.add_option("--data", options.data,
                 "A folder of images or of a known data set, a CSV of labels, arrays, tokens, text, or for training "
                 "'synthetic'")
      ->type_name("DATA")
      ->required()
      ->group(group);
  const auto read = [&options](const std::string& text) {
    options.val_fraction = parse_real(text);
    if (!(options.val_fraction > 0.0 && options.val_fraction < 1.0))
      throw InputError("--val-fraction must be a number between 0 and 1, not '{}'", text);
  };
  app.add_option_function<std::string>("--val-fraction", read, "Hold out this part of each class")
      ->type_name("X")
      ->group(group);
  app.add_flag("--text-order", options.text_order,
               "For weights without class names: sort numbered folders as text, as torchvision does")
      ->group(group);
  add_loader_flags(app, options);
}

void add_precision_flag(CLI::App& app, Options& options) {
  add_text(app, "--precision", options.precision, "fp32|tf32|bf16",
           "Of products and convolutions (default: float32, with TF32 in a GPU's convolutions)")
      ->group("Run");
}

void add_arithmetic_flags(CLI::App& app, Options& options) {
  const std::string group = "Run";
  add_precision_flag(app, options);
  app.add_flag("--no-fast-paths", options.no_fast_paths,
               "On GPUs, use only the libraries' plain calls, and replay no step")
      ->group(group);
  app.add_flag("--deterministic", options.deterministic,
               "Give the same bits every time on GPUs, as the CPU always does")
      ->group(group);
}

void add_scoring_flags(CLI::App& app, Options& options) {
  add_text(app, "--weights", options.weights, "FILE", "The trained weights (safetensors)");
  add_json_flag(app, options);
  add_model_flags(app, options);
  add_arithmetic_flags(app, options);
  add_planning_flags(app, options);
  add_strategy_flags(app, options);
}

void add_run_flags(CLI::App& app, Options& options) {
  const std::string group = "Run";
  add_text(app, "--weights", options.weights, "FILE", "Start from these weights (safetensors)")->group(group);
  add_arithmetic_flags(app, options);

  add_text(app, "--lr", options.lr, "X", "The learning rate")->group(group);
  add_count(app, "--seed", options.seed, "Decides initial weights, data order and dropout (default: 0)", 0,
            std::numeric_limits<int64_t>::max())
      ->each([&options](const std::string&) { options.seed_given = true; })
      ->group(group);
}

}  // namespace

void add_model_argument(CLI::App& app, Options& options) {
  app.add_option("MODEL", options.model,
                 "A built-in name, such as alexnet or resnet18, a YAML or ONNX file, or a Hugging Face or run folder")
      ->type_name("")
      ->required();
}

void add_json_flag(CLI::App& app, Options& options) {
  app.add_flag("--json", options.json, "Print the result as JSON");
}

void add_train_flags(CLI::App& app, Options& options) {
  const std::string group = "Run";
  add_data_flags(app, options);
  add_text(app, "--val", options.val, "DATA", "Validation data, in place of any that --data has")
      ->excludes("--val-fraction")
      ->group("Data");
  add_text(app, "--out", options.out, "DIR", "Where to write the run (default: a new folder under runs/)");
  app.add_flag("--overwrite", options.overwrite, "Replace a finished or resumable run in --out");
  app.add_flag("--resume", options.resume, "Go on from the checkpoint in --out, if there is one")->needs("--out");
  add_count(app, "--checkpoint-every", options.checkpoint_every,
            "Steps between checkpoints, beside one after each epoch", 1);
  add_text(app, "--trace", options.trace, "FILE", "Write a timeline of the first 20 steps, for ui.perfetto.dev");
  add_json_flag(app, options);
  add_model_flags(app, options);
  add_count(app, "--epochs", options.epochs, "Passes over the data", 1)->group(group);
  add_count(app, "--steps", options.steps, "Stop after this many steps, counted across epochs", 1)->group(group);
  app.add_flag("--no-shuffle", options.no_shuffle, "Take the samples in their stored order")->group(group);
  add_run_flags(app, options);
  add_planning_flags(app, options);
  add_strategy_flags(app, options);
}

void add_eval_flags(CLI::App& app, Options& options) {
  add_data_flags(app, options);
  add_scoring_flags(app, options);
}

void add_predict_flags(CLI::App& app, Options& options) {
  app.add_option("IMAGE", options.images, "Image files, or folders of them")
      ->type_name("")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  app.add_option("--data", options.data, "A data set to predict for, in place of images")
      ->type_name("DATA")
      ->excludes("IMAGE")
      ->group("Data");
  add_loader_flags(app, options);
  add_scoring_flags(app, options);
}

void add_export_flags(CLI::App& app, Options& options) {
  add_text(app, "--weights", options.weights, "FILE", "The trained weights (safetensors)");
  CLI::Option* onnx = app.add_option("--onnx", options.onnx, "Where to write the model")->type_name("FILE");
  CLI::Option* folder =
      add_text(app, "--safetensors", options.safetensors, "DIR", "Or write its weights into this new folder")
          ->excludes(onnx);
  app.add_option("--dtype", options.dtype, "Of those weights (default: fp32)")
      ->check(CLI::IsMember({"fp32", "bf16"}))
      ->needs(folder);
  add_text(app, "--shard-size", options.shard_size, "SIZE", "Write them in shards of up to this, as in 5GB")
      ->needs(folder);
  add_json_flag(app, options);
  add_model_flags(app, options);
}

void add_plan_flags(CLI::App& app, Options& options) {
  add_text(app, "--save", options.save, "FILE", "Save the plan, for --plan");
  add_text(app, "--html", options.html, "FILE", "Write a page that draws the plan");
  app.add_flag("--layers", options.layers, "List every layer, however many there are");
  add_count(app, "--program", options.program, "Also list the kernels and transfers of this device", 0, 1 << 20);
  add_precision_flag(app, options);
  add_json_flag(app, options);
  add_model_flags(app, options);
  add_planning_flags(app, options);
  add_strategy_flags(app, options);
}

void add_verify_flags(CLI::App& app, Options& options) {
  add_json_flag(app, options);
  add_model_flags(app, options);
  add_run_flags(app, options);
  add_planning_flags(app, options);
  add_strategy_flags(app, options);
}

void add_bench_flags(CLI::App& app, Options& options) {
  const auto read = [&options](const std::string& text) { options.strategies = split_strategies(text); };
  app.add_option_function<std::string>("--strategies", read, "The strategies to time (default: auto,data)")
      ->type_name("S,S");
  app.add_flag("--layers", options.layers,
               "Also list each layer's time, FLOP rate, nearness to the limit and share of the step");
  app.add_flag("--resident", options.resident, "Keep the batch on the devices, so that feeding them is not timed");
  add_text(app, "--loader", options.loader, "DATA", "Run no model, and time only the loading of this data");
  add_loader_flags(app, options);
  add_count(app, "--steps", options.steps, "Timed steps for each, after two to warm up (default: 5)", 1, 1'000'000);
  add_json_flag(app, options);
  add_model_flags(app, options);
  add_run_flags(app, options);
  add_planning_flags(app, options);
}

void add_profile_flags(CLI::App& app, Options& options) {
  add_text(app, "--save", options.save, "FILE", "Save the topology, for --topology");
  add_text(app, "--precision", options.precision, "fp32|tf32|bf16",
           "Time products only in this and in fp32 (default: in each that the devices have)");
  add_json_flag(app, options);
  add_device_flags(app, options);
}

void add_devices_flags(CLI::App& app, Options& options) {
  app.add_flag("--cards", options.cards, "List the cards that a topology may name");
  add_json_flag(app, options);
}

void add_show_flags(CLI::App& app, Options& options) {
  add_json_flag(app, options);
  app.add_flag("--yaml", options.yaml, "Print a model file to edit")->excludes("--json");
  app.add_flag("--graph", options.graph, "Print the training graph")->excludes("--json")->excludes("--yaml");
  add_model_flags(app, options);
}

}  // namespace soybean
