soybean_library(soybean-train)
target_link_libraries(soybean-train PUBLIC soybean-models soybean-tiling PRIVATE nlohmann_json::nlohmann_json)
target_compile_definitions(soybean-train PRIVATE SOYBEAN_VERSION="${PROJECT_VERSION}")
