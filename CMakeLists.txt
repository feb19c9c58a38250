cmake_minimum_required(VERSION 3.18)
project(multiworld LANGUAGES CXX)

set(MULTIWORLD_TORCH_DIR "" CACHE PATH "The torch package to build the extension for; none if empty")
set(MULTIWORLD_EXTENSION "" CACHE STRING "The extension's path below the install prefix")
set(MULTIWORLD_SANITIZE "" CACHE STRING "Sanitizers for the core and its tests, as for -fsanitize=")
option(MULTIWORLD_TESTS "Build the C++ tests" OFF)
option(MULTIWORLD_FUZZERS "Build the fuzzers, which need Clang" OFF)
option(MULTIWORLD_BENCHMARKS "Build the C++ benchmarks; the one for hosts needs MPI" OFF)
option(MULTIWORLD_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/third_party)

# GCC reports overflows that are not there in loads from arrays of atomics.
add_compile_options(-Wall -Wextra $<$<CXX_COMPILER_ID:GNU>:-Wno-stringop-overflow>
                    $<$<BOOL:${MULTIWORLD_WERROR}>:-Werror>)
if(MULTIWORLD_SANITIZE)
  add_compile_options(-g1 -fsanitize=${MULTIWORLD_SANITIZE} -fno-sanitize-recover=all)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${MULTIWORLD_SANITIZE})
endif()

# The core is every folder of csrc/ that knows nothing of torch or Python.
find_package(Threads REQUIRED)
add_library(multiworld_core STATIC)
file(GLOB layers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/csrc csrc/*)
list(REMOVE_ITEM layers include torch python)
foreach(layer ${layers})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/${layer}/*.cc)
  target_sources(multiworld_core PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${layer})
endforeach()
# Headers take most of the compile time, so each folder is one unit. A unit names its files by their
# full paths, which would end up in the binary.
set_target_properties(multiworld_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set(relative_paths -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
target_compile_options(multiworld_core PRIVATE ${relative_paths})
target_include_directories(multiworld_core PUBLIC csrc)
target_link_libraries(multiworld_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# A fused multiply-add rounds differently, and ranks on different processors must agree to the bit.
target_compile_options(multiworld_core PRIVATE -ffp-contract=off)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(csrc/collectives/kernels_avx2.cc
                              PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(csrc/collectives/kernels_avx512.cc
                              PROPERTIES COMPILE_OPTIONS "-mavx512bw;-mavx512dq")
endif()

# With these a package can build the extension later, for a torch that it has not met yet.
install(TARGETS multiworld_core ARCHIVE DESTINATION lib)
install(DIRECTORY csrc/ DESTINATION csrc FILES_MATCHING PATTERN "*.h")
install(DIRECTORY csrc/torch csrc/python DESTINATION csrc)

# The extension.
if(MULTIWORLD_TORCH_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(TorchPackage REQUIRED)
  add_library(multiworld_extension MODULE)
  foreach(layer torch python)
    file(GLOB sources CONFIGURE_DEPENDS csrc/${layer}/*.cc)
    target_sources(multiworld_extension PRIVATE ${sources})
    set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${layer})
  endforeach()
  set_target_properties(multiworld_extension PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_compile_options(multiworld_extension PRIVATE ${relative_paths})
  target_link_libraries(multiworld_extension PRIVATE multiworld_core Torch::Package Python::Module)

  get_filename_component(folder "${MULTIWORLD_EXTENSION}" DIRECTORY)
  get_filename_component(file "${MULTIWORLD_EXTENSION}" NAME)
  set_target_properties(multiworld_extension PROPERTIES PREFIX "" OUTPUT_NAME "${file}" SUFFIX "")
  install(TARGETS multiworld_extension LIBRARY DESTINATION "${folder}")
endif()

if(MULTIWORLD_TESTS)
  add_subdirectory(tests/cpp)
endif()
if(MULTIWORLD_FUZZERS)
  add_subdirectory(tests/fuzz)
endif()
if(MULTIWORLD_BENCHMARKS)
  add_subdirectory(benchmarks/cpp)
endif()
