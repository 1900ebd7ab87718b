if(SOYBEAN_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${SOYBEAN_SANITIZE};-fno-sanitize-recover=all;-g1>")
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${SOYBEAN_SANITIZE})
  if(SOYBEAN_SANITIZE MATCHES undefined)
    # Its tables hold so many addresses that relocating them takes most of a short run.
    add_link_options($<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:-no-pie>)
  endif()
endif()

# The warnings and code generation of every target of ours.
function(soybean_settings target)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic;-Wshadow;-Wnon-virtual-dtor;-Woverloaded-virtual>"
    # These let loops with a square root or a comparison be vectorised; they change no result.
    "$<$<COMPILE_LANGUAGE:CXX>:-fopenmp-simd;-fno-math-errno;-fno-trapping-math>"
    # Position-independent code may then inline as a program's would.
    $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>
    # Lets GPU code use std::array and std::min.
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC warns, wrongly, inside std::variant's moves; and GCC 12 inside std::string's operator+.
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict;-Wno-maybe-uninitialized>")
  endif()
endfunction()

# One static library for each top-level folder, of all the .cpp files under it but those that match a pattern in EXCEPT.
function(soybean_library target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" EXCEPT)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
  foreach(pattern IN LISTS arg_EXCEPT)
    list(FILTER sources EXCLUDE REGEX ${pattern})
  endforeach()
  add_library(${target} STATIC ${sources})
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR})
  soybean_settings(${target})
  if(SOYBEAN_SANITIZE AND NOT target MATCHES "engine|ops|tiling")
    # The tests spend less time in these than optimising their instrumented code would take.
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Og>)
  endif()
  if(SOYBEAN_WERROR)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Werror>
                                             $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>)
  endif()
endfunction()

# Adds to `target` a function `soybean::<name>()` that maps the stem of each YAML file in `folder` to its text.
function(soybean_embed target name folder)
  file(GLOB files CONFIGURE_DEPENDS ${folder}/*.yaml)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
  set(entries "")
  foreach(path IN LISTS files)
    cmake_path(GET path STEM stem)
    file(READ ${path} text)
    string(APPEND entries "      {\"${stem}\", R\"yaml(${text})yaml\"},\n")
  endforeach()
  configure_file(${PROJECT_SOURCE_DIR}/cmake/embedded.cpp.in ${name}.cpp @ONLY)
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()
