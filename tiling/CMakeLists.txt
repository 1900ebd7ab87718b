soybean_library(soybean-tiling)
soybean_embed(soybean-tiling built_in_topologies ${PROJECT_SOURCE_DIR}/configs/topologies)
soybean_embed(soybean-tiling card_files ${PROJECT_SOURCE_DIR}/configs/cards)
target_link_libraries(soybean-tiling PUBLIC soybean-engine PRIVATE nlohmann_json::nlohmann_json)
