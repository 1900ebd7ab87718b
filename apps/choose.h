#pragma once

#include "apps/device_choice.h"
#include "apps/options.h"
#include "models/weights.h"
#include "tiling/plan/topology.h"
#include "tiling/search/planner.h"

namespace soybean {

// What the flags choose. Each throws InputError.

/// The model with every flag applied, except `--classes auto`, which only a command with data may have.
Model choose_model(const Options& options, bool has_data = false);

/// Throws InputError for an ONNX file with one output, as made for a sigmoid, unless --classes has replaced that.
void refuse_one_score(const Model& model, const Network& network);

StartingWeights choose_weights(const Options& options, const Network& network);

/// The machine in --topology, or the one assumed for these devices.
Topology choose_topology(const Options& options, const DeviceChoice& devices);

/// For `graph`, the model's training graph.
PlanRequest choose_request(const Options& options, const DeviceChoice& devices, const Model& model, const Graph& graph);

/// The plan in --plan, whose cuts the request then takes, or else the one that the request asks for.
Planned choose_plan(const Options& options, const DeviceChoice& devices, const Graph& graph, PlanRequest& request);

/// "auto", "data" and so on, or "saved".
std::string plan_name(const Options& options);

}  // namespace soybean
