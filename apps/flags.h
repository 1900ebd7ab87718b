#pragma once

#include <CLI/CLI.hpp>

#include "apps/options.h"

namespace soybean {

// Each adds a command's flags, which write into `options`.

void add_model_argument(CLI::App& app, Options& options);
void add_train_flags(CLI::App& app, Options& options);
void add_eval_flags(CLI::App& app, Options& options);
void add_predict_flags(CLI::App& app, Options& options);
void add_export_flags(CLI::App& app, Options& options);
void add_plan_flags(CLI::App& app, Options& options);
void add_verify_flags(CLI::App& app, Options& options);
void add_bench_flags(CLI::App& app, Options& options);
void add_profile_flags(CLI::App& app, Options& options);
void add_devices_flags(CLI::App& app, Options& options);
void add_show_flags(CLI::App& app, Options& options);
void add_json_flag(CLI::App& app, Options& options);

}  // namespace soybean
