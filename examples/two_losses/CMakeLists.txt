cmake_minimum_required(VERSION 3.25)
project(two_losses LANGUAGES CXX)

set(SOYBEAN_REPOSITORY "" CACHE STRING "A git repository to build SoyBean from, in place of an installed one")
if(SOYBEAN_REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(soybean GIT_REPOSITORY ${SOYBEAN_REPOSITORY} GIT_TAG HEAD)
  FetchContent_MakeAvailable(soybean)
else()
  find_package(soybean 0.1 REQUIRED)
endif()

add_executable(two_losses main.cpp)
target_link_libraries(two_losses PRIVATE soybean::soybean)
