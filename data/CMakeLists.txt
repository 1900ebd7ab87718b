soybean_library(soybean-data EXCEPT "^image/(jpeg|png|webp|tiff|gif)")
target_link_libraries(soybean-data PUBLIC soybean-engine PRIVATE Eigen3::Eigen nlohmann_json::nlohmann_json ZLIB::ZLIB
  PkgConfig::LIBZIP)

set_source_files_properties(preprocessing.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
foreach(codec Jpeg Png Webp Tiff Gif)
  string(TOUPPER ${codec} upper)
  string(TOLOWER ${codec} lower)
  if(SOYBEAN_WITH_${upper})
    target_sources(soybean-data PRIVATE image/${lower}.cpp)
    # These libraries' macros would leak into their neighbours.
    set_source_files_properties(image/${lower}.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    target_link_libraries(soybean-data PRIVATE ${SOYBEAN_${upper}_TARGET})
    target_compile_definitions(soybean-data PRIVATE SOYBEAN_WITH_${upper})
  endif()
endforeach()
