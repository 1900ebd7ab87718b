soybean_library(soybean-apps EXCEPT "^(soybean|train_alexnet|train_vgg).cpp")
target_link_libraries(soybean-apps
  PUBLIC soybean-train
  PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json spdlog::spdlog)
target_compile_definitions(soybean-apps PRIVATE SOYBEAN_VERSION="${PROJECT_VERSION}")
# The files with CLI11 compile together, apart from the rest.
set_target_properties(soybean-apps PROPERTIES UNITY_BUILD_MODE GROUP)
get_target_property(sources soybean-apps SOURCES)
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP commands)
set_source_files_properties(command_line.cpp flags.cpp  log_sink.cpp PROPERTIES UNITY_GROUP front)
set_source_files_properties(bench_command.cpp layer_profile.cpp plan_command.cpp profile_command.cpp verify_command.cpp
  PROPERTIES UNITY_GROUP plans)

add_custom_target(soybean-programs)
foreach(program soybean train_alexnet train_vgg)
  add_executable(${program} ${program}.cpp)
  soybean_settings(${program})
  target_link_libraries(${program} PRIVATE soybean-apps)
  add_dependencies(soybean-programs ${program})
endforeach()
