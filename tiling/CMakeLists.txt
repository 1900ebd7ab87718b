soybean_library(soybean-tiling
  baselines.cpp
  conversion.cpp
  cost.cpp
  cuts.cpp
  elimination.cpp
  explain.cpp
  footprint.cpp
  forecast.cpp
  lower.cpp
  mover.cpp
  pattern.cpp
  plan.cpp
  plan_file.cpp
  planner.cpp
  route.cpp
  search.cpp
  simulate.cpp
  split.cpp
  topology.cpp
  traffic.cpp
  updates.cpp)
soybean_embed(soybean-tiling built_in_topologies ${PROJECT_SOURCE_DIR}/configs/topologies)
target_link_libraries(soybean-tiling PUBLIC soybean-engine PRIVATE nlohmann_json::nlohmann_json)
