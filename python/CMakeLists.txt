# Only a wheel's build comes here.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS
  native/builder_calls.cpp native/checkpoints.cpp native/foreign_calls.cpp native/module.cpp native/op_calls.cpp
  native/ranks.cpp native/session.cpp native/weight_sources.cpp)
soybean_list_op_functions(op_functions.inc ${PROJECT_SOURCE_DIR})
target_include_directories(_native PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
soybean_settings(_native)
target_link_libraries(_native PRIVATE soybean-train)
target_compile_definitions(_native PRIVATE SOYBEAN_VERSION="${PROJECT_VERSION}")
if(SOYBEAN_WERROR)
  target_compile_options(_native PRIVATE -Werror)
endif()
# PyTorch has its own copies of some of our libraries, and must never be given ours.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)

add_custom_target(soybean-python)
add_dependencies(soybean-python _native soybean)
install(TARGETS _native DESTINATION soybean COMPONENT python)
install(FILES soybean_command.py DESTINATION . COMPONENT python)
install(PROGRAMS $<TARGET_FILE:soybean> DESTINATION soybean/bin COMPONENT python)
install(CODE "execute_process(COMMAND ${CMAKE_STRIP} \${CMAKE_INSTALL_PREFIX}/soybean/bin/soybean)" COMPONENT python)
# The notices of the code that was compiled in. scripts/build-wheel adds those of the libraries that it bundles.
set(collect ${Python_EXECUTABLE} -B ${PROJECT_SOURCE_DIR}/scripts/lib/wheel_notices.py compiled
  ${SKBUILD_METADATA_DIR}/licenses ${PROJECT_BINARY_DIR} ${SOYBEAN_PREBUILT})
install(CODE "set(collect [[${collect}]])\nexecute_process(COMMAND \${collect} COMMAND_ERROR_IS_FATAL ANY)" COMPONENT python)
