include(CMakeFindDependencyMacro)
find_dependency(fmt CONFIG)
include(${CMAKE_CURRENT_LIST_DIR}/soybean-targets.cmake)
