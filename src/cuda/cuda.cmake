# The CUDA back end, or its stand-in.
if(LINFUSE_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT LINFUSE_CUDA OR NOT CMAKE_CUDA_COMPILER)
  message(NOTICE "linfuse: building for the CPU alone (no nvcc, or LINFUSE_CUDA is off)")
  target_sources(linfuse_core PRIVATE src/core/backend_without_cuda.cpp)
  set_property(SOURCE src/ops/info.cpp PROPERTY COMPILE_DEFINITIONS LINFUSE_CUDA_BUILD="none")
  return()
endif()

# A card runs the code of an earlier minor version, as sm_86 does sm_80's. Cards that have none
# compile sm_100's PTX.
if(LINFUSE_HOPPER_AS)
  set(CMAKE_CUDA_ARCHITECTURES 80-real ${LINFUSE_HOPPER_AS}-real)
  list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
  set_property(SOURCE src/cuda/common/runtime.cpp PROPERTY COMPILE_DEFINITIONS
    LINFUSE_HOPPER_AS=${LINFUSE_HOPPER_AS})
elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90a-real 100 120-real)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's does not know the flag
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
find_package(CUDAToolkit 13.0 REQUIRED)
set(LINFUSE_WITH_CUDA ON)
# It was made before there were any.
set_property(TARGET linfuse_core PROPERTY CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES})

# Builds that name the same folder share these sources' objects through ccache.
if(NOT DEFINED LINFUSE_GENERATED_DIR)
  set(LINFUSE_GENERATED_DIR ${CMAKE_CURRENT_BINARY_DIR}/generated)
endif()

# Compiles a kernel's variant.cu.in once for each variant of formats.def, so that they share the cores.
function(linfuse_variant_sources result kernel)
  set(table ${PROJECT_SOURCE_DIR}/src/formats/formats.def)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table})
  set(pattern "^LINFUSE_CUDA_VARIANT\\(([A-Za-z0-9]+), ([a-z0-9_]+),")
  file(STRINGS ${table} rows REGEX ${pattern})
  foreach(row IN LISTS rows)
    string(REGEX MATCH ${pattern} matched ${row})
    set(variant ${CMAKE_MATCH_1})
    set(header ${CMAKE_MATCH_2})
    configure_file(src/cuda/${kernel}/variant.cu.in ${LINFUSE_GENERATED_DIR}/${kernel}/${variant}.cu @ONLY)
    list(APPEND sources ${LINFUSE_GENERATED_DIR}/${kernel}/${variant}.cu)
  endforeach()
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

function(linfuse_add_cuda_objects name architectures)
  add_library(${name} OBJECT ${ARGN})
  if(LINFUSE_HOPPER_AS)
    string(REGEX REPLACE ".*([0-9][0-9])-real$" "\\1" newest "${architectures}")
    target_compile_options(${name} PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_${newest},code=sm_90>")
    set(architectures OFF)
  endif()
  set_property(TARGET ${name} PROPERTY CUDA_ARCHITECTURES ${architectures})
  target_include_directories(${name} PRIVATE include src)
  target_link_libraries(${name} PRIVATE linfuse_warnings CUDA::cudart_static)
  set(strict_flags -Werror=all-warnings -Xptxas=--warn-on-spills,--warning-as-error)
  target_compile_options(${name} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>"
    "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${LINFUSE_STRICT}>>:${strict_flags}>")
  target_sources(linfuse_core PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

linfuse_sources(common cuda/common cuda/formats cuda/lora/gather cuda/lora/small_batch cuda/experts
  cuda/stream cuda/sm80 cuda/reference cuda/cublaslt)
linfuse_variant_sources(stream_variants stream)
linfuse_variant_sources(sm80_variants sm80)
list(APPEND common ${stream_variants} ${sm80_variants})

# sm_89 runs sm_80's code. Its own differs only where fp8 inputs are converted (ptx/fp8.cuh).
set(converts_fp8 "/(Fp8Inputs|Fp8BlockInputs|prologue)\\.cu$")
set(with_fp8 ${common})
list(FILTER with_fp8 INCLUDE REGEX ${converts_fp8})
list(FILTER common EXCLUDE REGEX ${converts_fp8})
set(without_sm89 ${CMAKE_CUDA_ARCHITECTURES})
if("80-real" IN_LIST without_sm89)
  list(REMOVE_ITEM without_sm89 89-real)
endif()
linfuse_add_cuda_objects(linfuse_cuda "${without_sm89}" ${common})
linfuse_add_cuda_objects(linfuse_cuda_fp8 "${CMAKE_CUDA_ARCHITECTURES}" ${with_fp8})

# Hopper's own kernels exist for this one target. Without it, not even an H100 has them.
set(kernel_lists LINFUSE_WITH_CUDA)
if(CMAKE_CUDA_ARCHITECTURES MATCHES "90a")
  set(LINFUSE_WITH_SM90 ON)
  linfuse_sources(hopper cuda/lora/segmented cuda/sm90)
  linfuse_variant_sources(variants sm90)
  linfuse_add_cuda_objects(linfuse_sm90 90a-real ${hopper} ${variants})
  list(APPEND kernel_lists LINFUSE_WITH_SM90)
endif()

string(REPLACE "-real" "" targets "${CMAKE_CUDA_ARCHITECTURES}")
string(REPLACE ";" " " targets "${targets}")
set_property(SOURCE src/ops/info.cpp PROPERTY COMPILE_DEFINITIONS
  LINFUSE_CUDA_BUILD="${CUDAToolkit_VERSION} for sm ${targets}")
set_property(SOURCE src/dispatch/kernel_list.cpp PROPERTY COMPILE_DEFINITIONS ${kernel_lists})
set_property(SOURCE src/core/profiler_range.cpp PROPERTY COMPILE_DEFINITIONS LINFUSE_WITH_NVTX)
# The static runtime loads the driver on first use, and we load cuBLASLt, so that a machine with
# neither can still use the CPU.
target_link_libraries(linfuse_core PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
