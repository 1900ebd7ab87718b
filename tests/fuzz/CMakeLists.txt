add_executable(fuzzer fuzzer.cpp readers.cpp )
soybean_settings(fuzzer)
target_link_libraries(fuzzer PRIVATE soybean-train nlohmann_json::nlohmann_json)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
