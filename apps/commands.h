#pragma once

#include <exception>

#include "apps/options.h"

namespace soybean {

/// Thrown on every rank of a run that a signal stopped, once its checkpoint is safe. Programs exit with status 75.
class Stopped : public std::exception {};

// Each prints its result on standard output and its progress on standard error. They throw InputError for bad input
// and RunError for a run that failed.

void run_train(const Options& options);
void run_eval(const Options& options);
void run_predict(const Options& options);
void run_export(const Options& options);
void run_plan(const Options& options);
void run_verify(const Options& options);
void run_bench(const Options& options);
/// Runs `bench --loader`.
void run_loader_bench(const Options& options);
void run_profile(const Options& options);
void run_show(const Options& options);
void run_devices(const Options& options);

}  // namespace soybean
