soybean_library(soybean-apps
  agreement.cpp
  bench_command.cpp
  choose.cpp
  choose_classes.cpp
  choose_data.cpp
  command_line.cpp
  core_share.cpp
  device_choice.cpp
  devices_command.cpp
  eval_command.cpp
  export_command.cpp
  flags.cpp
  layer_profile.cpp
  loader_bench.cpp
  log.cpp
  measure.cpp
  metrics_log.cpp
  plan_command.cpp
  plan_page.cpp
  plan_report.cpp
  predict_command.cpp
  profile_command.cpp
  progress.cpp
  run_folder.cpp
  runner.cpp
  show_command.cpp
  stop_signals.cpp
  table.cpp
  tile_picture.cpp
  trace.cpp
  train_command.cpp
  trained_model.cpp
  training_run.cpp
  verification.cpp
  verify_command.cpp)
target_link_libraries(soybean-apps
  PUBLIC soybean-engine soybean-models soybean-ops soybean-tiling
  PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json spdlog::spdlog)
target_compile_definitions(soybean-apps PRIVATE SOYBEAN_VERSION="${PROJECT_VERSION}")
# The files with CLI11 compile together, apart from the rest.
set_target_properties(soybean-apps PROPERTIES UNITY_BUILD_MODE GROUP)
get_target_property(sources soybean-apps SOURCES)
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP commands)
set_source_files_properties(command_line.cpp flags.cpp log.cpp PROPERTIES UNITY_GROUP front)
set_source_files_properties(bench_command.cpp layer_profile.cpp measure.cpp plan_command.cpp plan_page.cpp plan_report.cpp
  profile_command.cpp table.cpp tile_picture.cpp verification.cpp verify_command.cpp PROPERTIES UNITY_GROUP plans)

add_custom_target(soybean-programs)
foreach(program soybean train_alexnet train_vgg)
  add_executable(${program} ${program}.cpp)
  soybean_settings(${program})
  target_link_libraries(${program} PRIVATE soybean-apps)
  add_dependencies(soybean-programs ${program})
endforeach()
