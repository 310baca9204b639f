# PyTorch's own CMake package wants a CUDA toolkit of its version; the stable ABI needs only the
# headers and one library.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(linfuse_torch MODULE
  compat_ops.cpp convert.cpp graph_ops.cpp info_ops.cpp linear_ops.cpp matmul_ops.cpp moe_ops.cpp
  operands.cpp pool_ops.cpp program_ops.cpp streams.cpp weight_ops.cpp)
target_include_directories(linfuse_torch SYSTEM PRIVATE ${torch_root}/include)
target_compile_definitions(linfuse_torch PRIVATE TORCH_TARGET_VERSION=0x020A000000000000)
target_link_libraries(linfuse_torch PRIVATE
  linfuse_core linfuse_warnings OpenMP::OpenMP_CXX ${torch_root}/lib/libtorch_cpu.so ${CMAKE_DL_LIBS})
# `import torch` has loaded its libraries before ours is opened. A wheel's Highway is beside us, and
# the nvidia-cublas package beside the wheel.
set_target_properties(linfuse_torch PROPERTIES
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN;$ORIGIN/../nvidia/cu13/lib")
# The static CUDA runtime stays ours alone, beside the one that PyTorch loads.
target_link_options(linfuse_torch PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  install(TARGETS linfuse_torch LIBRARY DESTINATION linfuse)
  get_target_property(highway_type hwy::hwy TYPE)
  if(highway_type STREQUAL SHARED_LIBRARY)
    install(FILES $<TARGET_FILE:hwy::hwy> DESTINATION linfuse
      RENAME $<TARGET_SONAME_FILE_NAME:hwy::hwy>)
  endif()
else()
  # A development build puts the ops beside the package's sources. Renaming them into place spares
  # any process that has the old ones mapped.
  set(installed ${PROJECT_SOURCE_DIR}/python/linfuse/liblinfuse_torch.so)
  add_custom_command(TARGET linfuse_torch POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:linfuse_torch> ${installed}.new
    COMMAND ${CMAKE_COMMAND} -E rename ${installed}.new ${installed})
endif()
