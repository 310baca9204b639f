cmake_minimum_required(VERSION 3.25)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(linfuse VERSION ${version} LANGUAGES CXX)

option(LINFUSE_CUDA "Build the CUDA back end if nvcc is found" ON)
option(LINFUSE_LIBRARY "Build and install liblinfuse, for C and C++" ON)
option(LINFUSE_TORCH "Build the PyTorch ops" OFF)
option(LINFUSE_TESTS "Build the C++ tests" OFF)
option(LINFUSE_STRICT "Treat warnings and register spills as errors" OFF)
set(LINFUSE_HOPPER_AS "" CACHE STRING "80 or 89, to run that card's code and limits on Hopper")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

# Designated initialisers leave fields at their defaults on purpose.
add_library(linfuse_warnings INTERFACE)
target_compile_options(linfuse_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${LINFUSE_STRICT}>>:-Werror>")

find_package(OpenMP REQUIRED COMPONENTS CXX)

# The sources of some folders of src.
function(linfuse_sources result)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/src/)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE host)
  list(TRANSFORM ARGN APPEND /*.cu OUTPUT_VARIABLE device)
  file(GLOB sources CONFIGURE_DEPENDS ${host} ${device})
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# What the shared library, the PyTorch ops and the tests are all made from.
linfuse_sources(portable core formats adapters strided dispatch dispatch/matmul dispatch/moe ops graph)
list(FILTER portable EXCLUDE REGEX backend_without_cuda)
add_library(linfuse_core STATIC ${portable})
target_include_directories(linfuse_core PUBLIC include PRIVATE src)
target_compile_features(linfuse_core PUBLIC cxx_std_20)
target_compile_definitions(linfuse_core PRIVATE LINFUSE_VERSION="${PROJECT_VERSION}")
target_link_libraries(linfuse_core PRIVATE linfuse_warnings OpenMP::OpenMP_CXX)

include(src/cpu/cpu.cmake)
include(src/cuda/cuda.cmake)

if(LINFUSE_LIBRARY OR LINFUSE_TESTS)
  include(cmake/library.cmake)
endif()
if(LINFUSE_TORCH)
  add_subdirectory(bindings/torch)
endif()
if(LINFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
