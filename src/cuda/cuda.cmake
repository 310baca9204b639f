# The CUDA back end, or its stand-in.
if(LINFUSE_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT LINFUSE_CUDA OR NOT CMAKE_CUDA_COMPILER)
  message(NOTICE "linfuse: building for the CPU alone (no nvcc, or LINFUSE_CUDA is off)")
  target_sources(linfuse_core PRIVATE src/cuda/absent.cpp)
  target_compile_definitions(linfuse_core PRIVATE LINFUSE_CUDA_BUILD="none")
  return()
endif()

# sm_86 runs sm_80's code, and newer cards compile sm_90's PTX.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90a-real 90-virtual)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's does not know the flag
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
find_package(CUDAToolkit 12.5 REQUIRED)
set(LINFUSE_WITH_CUDA ON)
# It was made before there were any.
set_property(TARGET linfuse_core PROPERTY CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES})

# The names in src/cuda/formats/formats.cuh.
set(formats Dense Int8 Int4 Fp8 Int8Groups Int4Groups Int4ShortGroups Int4LongGroups
  SymmetricInt4 Fp8Groups Int8Inputs Fp8Inputs)

# Builds that name the same folder share these sources' objects through ccache.
if(NOT DEFINED LINFUSE_GENERATED_DIR)
  set(LINFUSE_GENERATED_DIR ${CMAKE_CURRENT_BINARY_DIR}/generated)
endif()

# Compiles `per_format`, a template of a source, once for each format, so that they share the cores.
function(linfuse_add_cuda_objects name per_format)
  add_library(${name} OBJECT ${ARGN})
  foreach(format IN LISTS formats)
    configure_file(${per_format} ${LINFUSE_GENERATED_DIR}/${name}/${format}.cu @ONLY)
    target_sources(${name} PRIVATE ${LINFUSE_GENERATED_DIR}/${name}/${format}.cu)
  endforeach()
  target_include_directories(${name} PRIVATE include src)
  target_link_libraries(${name} PRIVATE linfuse_warnings CUDA::cudart_static)
  set(strict_flags -Werror=all-warnings -Xptxas=--warn-on-spills,--warning-as-error)
  target_compile_options(${name} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>"
    "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${LINFUSE_STRICT}>>:${strict_flags}>")
  target_sources(linfuse_core PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

linfuse_add_cuda_objects(linfuse_cuda src/cuda/decode/stream_of_format.cu.in
  src/cuda/capture.cpp
  src/cuda/cublaslt/gemm.cpp
  src/cuda/cublaslt/library.cpp
  src/cuda/cublaslt/matmul.cpp
  src/cuda/cublaslt/route.cpp
  src/cuda/decode/plan.cpp
  src/cuda/decode/run.cpp
  src/cuda/decode/sizes.cpp
  src/cuda/decode/stream.cu
  src/cuda/formats/base_inputs.cu
  src/cuda/gather/launch.cu
  src/cuda/lora/finish.cu
  src/cuda/plain/convert.cu
  src/cuda/plain/embedding.cu
  src/cuda/plain/layer.cu
  src/cuda/plain/map.cu
  src/cuda/plain/product.cu
  src/cuda/plain/reference.cpp
  src/cuda/plain/stage_adapter.cu
  src/cuda/runtime.cpp
  src/cuda/scaled_layer.cpp)

# Hopper's own kernels exist for this one target. Without it, not even an H100 has them.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "90a")
  set(LINFUSE_WITH_HOPPER ON)
  linfuse_add_cuda_objects(linfuse_hopper src/cuda/prefill/gemm_of_format.cu.in
    src/cuda/prefill/add_lora.cpp
    src/cuda/prefill/cost.cpp
    src/cuda/prefill/expand.cu
    src/cuda/prefill/gemm.cu
    src/cuda/prefill/go_signal.cu
    src/cuda/prefill/inputs.cpp
    src/cuda/prefill/plan.cpp
    src/cuda/prefill/run.cpp
    src/cuda/prefill/schedule.cpp
    src/cuda/prefill/shrink.cu
    src/cuda/prefill/tensor_map.cpp)
  set_property(TARGET linfuse_hopper PROPERTY CUDA_ARCHITECTURES 90a-real)
  target_compile_definitions(linfuse_cuda PRIVATE LINFUSE_WITH_HOPPER)
  target_compile_definitions(linfuse_core PRIVATE LINFUSE_WITH_HOPPER)
endif()

string(REPLACE "-real" "" targets "${CMAKE_CUDA_ARCHITECTURES}")
string(REPLACE ";" " " targets "${targets}")
target_compile_definitions(linfuse_core PRIVATE LINFUSE_WITH_CUDA
  LINFUSE_CUDA_BUILD="${CUDAToolkit_VERSION} for sm ${targets}")
set_property(SOURCE src/core/profiler_range.cpp PROPERTY COMPILE_DEFINITIONS LINFUSE_WITH_NVTX)
# The static runtime loads the driver on first use, and we load cuBLASLt, so that a machine with
# neither can still use the CPU.
target_link_libraries(linfuse_core PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
