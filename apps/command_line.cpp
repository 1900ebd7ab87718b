#include "apps/command_line.h"

#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <new>
#include <thread>

#include <fcntl.h>
#include <unistd.h>
#include "apps/commands.h"
#include "apps/flags.h"
#include "apps/log_sink.h"
#include "apps/stop_signals.h"
#include "engine/comm/launcher.h"
#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/log.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

struct Command {
  const char* name;
  const char* summary;
  void (*add_flags)(CLI::App&, Options&);
  void (*run)(const Options&);
  const char* examples;
};

constexpr std::array kCommands = {
    Command{"train", "Train a model under the plan that costs least", add_train_flags, run_train,
            "  soybean train alexnet-small --data /usr/share/datasets/fashion-mnist --devices cpu:2\n"
            "  soybean train net.yaml --data train.safetensors --val val.safetensors --out runs/net\n"
            "  soybean train vgg16 --weights vgg16.safetensors --recipe fine-tune --data pets --classes auto --out "
            "runs/pets"},
    Command{"eval", "Score trained weights on labelled data", add_eval_flags, run_eval,
            "  soybean eval runs/pets --data pets"},
    Command{"predict", "Give the likeliest classes of images", add_predict_flags, run_predict,
            "  soybean predict runs/pets cat.jpg holiday/"},
    Command{"export", "Write a trained model as ONNX, or its weights in BF16 or in shards", add_export_flags,
            run_export,
            "  soybean export runs/pets --onnx pets.onnx\n"
            "  soybean export runs/llama --safetensors llama-bf16 --dtype bf16 --shard-size 5GB"},
    Command{"plan", "Show how a model would be split, beside the baselines", add_plan_flags, run_plan,
            "  soybean plan alexnet --devices 8\n"
            "  soybean plan vgg16 --batch 64 --topology nvlink-8 --html plan.html --save plan.json"},
    Command{"verify", "Check one step under a plan against one CPU worker", add_verify_flags, run_verify,
            "  soybean verify alexnet --batch 8 --devices cpu:8\n"
            "  soybean verify net.yaml --devices cpu:3 --strategy random:7"},
    Command{"bench", "Time the steps of several strategies on synthetic data", add_bench_flags, run_bench,
            "  soybean bench alexnet --batch 32 --devices cpu:2 --strategies auto,data"},
    Command{"profile", "Measure the devices and their links into a topology", add_profile_flags, run_profile,
            "  soybean profile --devices cpu:2 --save here.yaml\n"
            "  soybean plan alexnet --topology here.yaml"},
    Command{"show", "List a model's layers, shapes and parameters", add_show_flags, run_show,
            "  soybean show vgg16\n"
            "  soybean show alexnet-small --yaml > net.yaml"},
    Command{"devices", "Say what was built in and what is present", add_devices_flags, run_devices,
            "  soybean devices\n  soybean devices --cards"},
};

void set_up(CLI::App& app, const std::string& examples) {
  // The last of a repeated flag wins, so that a script's defaults can be overridden.
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.get_formatter()->column_width(34);
  // Reported by refuse_extras, with the nearest valid word.
  app.allow_extras();
  // CLI11 2.7 reflows a footer, so the examples are printed apart.
  app.set_help_flag();
  app.add_flag_callback(
         "-h,--help",
         [&app, examples] {
           fmt::print("{}\nExamples:\n{}\n", app.help(app.get_parent() != nullptr ? app.get_parent()->get_name() : ""),
                      examples);
           throw CLI::Success();
         },
         "Print this help")
      ->trigger_on_parse();
}

void refuse_extras(const CLI::App& app, const std::string& usage) {
  const std::vector<std::string> extras = app.remaining();
  if (extras.empty()) return;
  const std::string word = extras.front().substr(0, extras.front().find('='));
  std::vector<std::string> words;
  if (word.starts_with('-')) {
    for (const CLI::Option* option : app.get_options()) {
      for (const std::string& name : option->get_lnames()) words.push_back("--" + name);
    }
    throw InputError("'{}' has no flag {}; {}", usage, word, suggest(word, words));
  }
  for (const CLI::App* command : app.get_subcommands({})) words.push_back(command->get_name());
  if (words.empty()) throw InputError("'{}' did not expect '{}'; see '{} --help'", usage, extras.front(), usage);
  throw InputError("there is no command '{}'; {}", word, suggest(word, words));
}

/// False if the arguments only asked for help or the version.
bool parse(CLI::App& app, int argc, const char* const* argv) {
  const auto check_extras = [&] {
    for (const CLI::App* command : app.get_subcommands())
      refuse_extras(*command, app.get_name() + " " + command->get_name());
    refuse_extras(app, app.get_name());
  };
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForVersion& version) {
    fmt::print("{}\n", version.what());
    return false;
  } catch (const CLI::Success&) {
    return false;
  } catch (const CLI::RequiredError& error) {
    check_extras();
    throw InputError("{}; see --help", error.what());
  } catch (const CLI::ParseError& error) {
    throw InputError("{}; see --help", error.what());
  }
  check_extras();
  return true;
}

void run_command(const char* name, void (*run)(const Options&), Options& options) {
  options.job->set_timeout(static_cast<double>(options.timeout));
  options.job->require_same("the command", name);
  open_run_folder(options);
  run(options);
}

void run_soybean(Options& options, int argc, const char* const* argv) {
  CLI::App app("Trains a serial model on many devices, under the tensor tiling that costs least.", "soybean");
  set_up(app,
         "  soybean plan alexnet --devices 8\n"
         "  soybean train alexnet-small --data /usr/share/datasets/fashion-mnist --devices cpu:2\n"
         "  soybean train --help");
  app.set_version_flag("--version", "soybean " SOYBEAN_VERSION);
  app.require_subcommand(0, 1);
  for (const Command& command : kCommands) {
    CLI::App& sub = *app.add_subcommand(command.name, command.summary);
    set_up(sub, command.examples);
    if (command.run != run_devices && command.run != run_profile) add_model_argument(sub, options);
    command.add_flags(sub, options);
  }
  if (!parse(app, argc, argv)) return;
  for (const Command& command : kCommands) {
    if (app.got_subcommand(command.name)) return run_command(command.name, command.run, options);
  }
  throw InputError("give a command, such as 'soybean plan alexnet --devices 8'; see 'soybean --help'");
}

void run_shortcut(Options& options, bool vgg, int argc, const char* const* argv) {
  const std::string name = vgg ? "train_vgg" : "train_alexnet";
  CLI::App app(fmt::format("Short for 'soybean train {}'.", vgg ? "vgg16" : "alexnet"), name);
  set_up(app, fmt::format("  {0} --data synthetic --devices cpu:8 --batch 8 --steps 3\n"
                          "  {0} --data /usr/share/datasets/fashion-mnist --classes auto --batch 32 --steps 300",
                          name));
  app.set_version_flag("--version", "soybean " SOYBEAN_VERSION);
  std::string depth = "16";
  if (vgg)
    app.add_option("--depth", depth, "Which VGG (default: 16)")
        ->type_name("11|13|16|19")
        ->check(CLI::IsMember({"11", "13", "16", "19"}).description(""));
  add_train_flags(app, options);
  if (!parse(app, argc, argv)) return;
  options.model = vgg ? "vgg" + depth : "alexnet";
  run_command("train", run_train, options);
}

/// The ranks meet before the flags are parsed, so that only one of them complains of a bad flag.
std::optional<int64_t> find_timeout(int argc, const char* const* argv) {
  constexpr std::string_view kJoined = "--timeout=";
  std::optional<int64_t> timeout;
  for (int i = 1; i < argc; ++i) {
    const std::string_view word = argv[i];
    if (word == "--timeout" && i + 1 < argc) timeout = parse_integer(argv[i + 1]);
    if (word.starts_with(kJoined)) timeout = parse_integer(word.substr(kJoined.size()));
  }
  return timeout;
}

/// The next file that is opened would take a closed stream's place, and get what is written to that.
void fill_closed_streams() {
  // Writing a result must still fail.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", stream == STDERR_FILENO ? O_WRONLY : O_RDONLY);
  }
}

/// Only the leading rank prints.
void silence() {
  log_to_standard_error(LogLevel::Error);
  if (std::freopen("/dev/null", "w", stdout) == nullptr)
    throw RunError("cannot open /dev/null: {}", last_system_error());
}

int fail(Job& job, int status, const std::string& message) {
  // Most errors come to every rank alike. The leader then ends the job during this pause, and one message is printed.
  // Open MPI takes a second to send SIGTERM, which a run that trains would catch, and another to send SIGKILL.
  if (!job.leads() && !job.has_stalled()) {
    std::signal(SIGTERM, SIG_DFL);
    std::this_thread::sleep_for(std::chrono::seconds(4));
  }
  log_error(job.leads() ? message : fmt::format("{}: {}", job.name(job.rank()), message));
  // The rank that this one waited for may itself be waiting for the one that has hung, and about to say so.
  if (job.has_stalled()) std::this_thread::sleep_for(std::chrono::seconds(1));
  job.kill(status);
  return status;
}

}  // namespace

int run_program(Entry entry, int argc, const char* const* argv) noexcept {
  fill_closed_streams();
  Options options;
  // A write past the limit on file sizes then fails with a message.
  std::signal(SIGXFSZ, SIG_IGN);
  set_hang_handler([] { std::_Exit(1); });
  try {
    log_to_standard_error(LogLevel::Info);
    options.job = join_job(static_cast<double>(find_timeout(argc, argv).value_or(options.timeout)));
    if (!options.job->leads()) silence();
    if (entry == Entry::Soybean) {
      run_soybean(options, argc, argv);
    } else {
      run_shortcut(options, entry == Entry::TrainVgg, argc, argv);
    }
    if (std::fflush(stdout) != 0) throw RunError("cannot write to standard output: {}", last_system_error());
    options.job->leave();
    return 0;
  } catch (const Stopped&) {
    options.job->leave();
    return kStoppedStatus;
  } catch (const InputError& error) {
    return fail(*options.job, 2, error.what());
  } catch (const std::bad_alloc&) {
    return fail(*options.job, 1, "out of memory. Lower --batch, or use a smaller model or more memory.");
  } catch (const std::exception& error) {
    return fail(*options.job, 1, error.what());
  }
}

}  // namespace soybean
