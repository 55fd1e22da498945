cmake_minimum_required(VERSION 3.24)
project(cgan VERSION 0.1.0 DESCRIPTION "Sample labeled images from a cgan model file" LANGUAGES CXX)

option(CGAN_INSTALL_RUNTIME "Install ONNX Runtime's library in lib/cgan-runtime, where libcgan looks first" ON)
option(CGAN_TESTS "Build api-test" OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(cmake/dependencies.cmake)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
add_compile_options(-Wall -Wextra)
set(runtime_file libonnxruntime.so.1)

add_library(cgan SHARED
  src/api.cpp src/condition.cpp src/executor.cpp src/model_file.cpp src/noise.cpp src/reference_pixels.cpp
  src/runtime.cpp src/sha256.cpp src/thread_pool.cpp)
add_library(cgan::cgan ALIAS cgan)
target_include_directories(cgan PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(cgan INTERFACE cxx_std_17)
target_include_directories(cgan SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_compile_definitions(cgan PRIVATE CGAN_RUNTIME_FILE="${runtime_file}")
target_link_libraries(cgan PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(cgan PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(cgan PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 CXX_VISIBILITY_PRESET hidden)

# Symlink ONNX Runtime next to libcgan, so that the build tree has the same layout as an installation.
file(REAL_PATH ${ONNXRUNTIME_LIBRARY} runtime_path)
add_custom_target(cgan-link-runtime VERBATIM
  COMMAND ${CMAKE_COMMAND} -E make_directory $<TARGET_FILE_DIR:cgan>/cgan-runtime
  COMMAND ${CMAKE_COMMAND} -E create_symlink ${runtime_path} $<TARGET_FILE_DIR:cgan>/cgan-runtime/${runtime_file})
add_dependencies(cgan cgan-link-runtime)

add_executable(cgan-sample examples/cgan_sample.cpp)
target_link_libraries(cgan-sample PRIVATE cgan::cgan)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(cgan-sample PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")

if(CGAN_TESTS)
  add_executable(api-test tests/api_test.cpp)
  target_include_directories(api-test SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
  target_compile_definitions(api-test PRIVATE RUNTIME_PATH="${runtime_path}")
  target_compile_options(api-test PRIVATE -O0)
  target_link_libraries(api-test PRIVATE cgan::cgan Threads::Threads ${CMAKE_DL_LIBS})
endif()

install(TARGETS cgan EXPORT cgan)
install(TARGETS cgan-sample)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT cgan NAMESPACE cgan:: FILE cganConfig.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/cgan)
write_basic_package_version_file(cganConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/cganConfigVersion.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/cgan)
file(RELATIVE_PATH pc_to_prefix /prefix/${CMAKE_INSTALL_LIBDIR}/pkgconfig /prefix)
configure_file(cmake/cgan.pc.in cgan.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/cgan.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
if(CGAN_INSTALL_RUNTIME)
  cmake_path(GET runtime_path PARENT_PATH runtime_directory)
  file(GLOB providers ${runtime_directory}/libonnxruntime_providers_*.so)
  install(FILES ${runtime_path} RENAME ${runtime_file} DESTINATION ${CMAKE_INSTALL_LIBDIR}/cgan-runtime)
  install(FILES ${providers} DESTINATION ${CMAKE_INSTALL_LIBDIR}/cgan-runtime)
endif()
