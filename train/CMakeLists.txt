soybean_library(soybean-train)
target_link_libraries(soybean-train PUBLIC soybean-models soybean-tiling PRIVATE nlohmann_json::nlohmann_json)
