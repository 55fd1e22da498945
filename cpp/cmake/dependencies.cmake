# Sets ONNXRUNTIME_INCLUDE_DIR and ONNXRUNTIME_LIBRARY, and provides nlohmann_json and Threads.
include(FetchContent)
find_package(Threads REQUIRED)

# nlohmann/json is header-only, so it is a build dependency only. It is downloaded if no installed copy is found.
FetchContent_Declare(nlohmann_json
  URL https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
  URL_HASH SHA256=d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d
  FIND_PACKAGE_ARGS 3.11)
FetchContent_MakeAvailable(nlohmann_json)

set(ONNXRUNTIME_ROOT "$ENV{ONNXRUNTIME_ROOT}" CACHE PATH "An ONNX Runtime, 1.24 or later, with include/ and lib/")
set(root ${ONNXRUNTIME_ROOT})
if(NOT root)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    set(release x64 547e40a48f1fe73e3f812d7c88a948612c23f896b91e4e2ee1e232d7b468246f)
  elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
    set(release aarch64 3e4d83ac06924a32a07b6d7f91ce6f852876153fc0bbdf931bf517a140bfbe48)
  else()
    message(FATAL_ERROR "No ONNX Runtime release is known for ${CMAKE_SYSTEM_PROCESSOR}. Set ONNXRUNTIME_ROOT.")
  endif()
  list(POP_FRONT release processor hash)
  set(ONNXRUNTIME_URL
    https://github.com/microsoft/onnxruntime/releases/download/v1.27.0/onnxruntime-linux-${processor}-1.27.0.tgz
    CACHE STRING "URL of the ONNX Runtime archive to download")
  set(ONNXRUNTIME_SHA256 ${hash} CACHE STRING "SHA-256 of the archive at ONNXRUNTIME_URL")
  message(STATUS "ONNXRUNTIME_ROOT is not set, so ONNX Runtime comes from ${ONNXRUNTIME_URL}")
  FetchContent_Declare(onnxruntime URL ${ONNXRUNTIME_URL} URL_HASH SHA256=${ONNXRUNTIME_SHA256})
  FetchContent_MakeAvailable(onnxruntime)
  set(root ${onnxruntime_SOURCE_DIR})
endif()

# Releases, system packages and conda use different include directories. NO_CACHE lets a changed root take effect.
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h PATHS ${root}/include
  PATH_SUFFIXES onnxruntime onnxruntime/core/session NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
find_library(ONNXRUNTIME_LIBRARY onnxruntime PATHS ${root}
  PATH_SUFFIXES lib lib64 NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
if(NOT ONNXRUNTIME_INCLUDE_DIR OR NOT ONNXRUNTIME_LIBRARY)
  message(FATAL_ERROR "${root} needs onnxruntime_c_api.h under include/ and libonnxruntime.so under lib/.")
endif()
