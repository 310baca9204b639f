# The CPU back end.
find_package(hwy 1.0 CONFIG QUIET)
if(NOT hwy_FOUND)
  message(STATUS "linfuse: Highway is not installed; fetching it")
  include(FetchContent)
  foreach(part CONTRIB EXAMPLES INSTALL TESTS)
    set(HWY_ENABLE_${part} OFF CACHE BOOL "" FORCE)
  endforeach()
  FetchContent_Declare(highway SYSTEM
    GIT_REPOSITORY https://github.com/google/highway.git GIT_TAG 1.2.0 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(highway)
  if(NOT TARGET hwy::hwy)
    add_library(hwy::hwy ALIAS hwy)
  endif()
endif()

linfuse_sources(cpu cpu)
target_sources(linfuse_core PRIVATE ${cpu})
target_link_libraries(linfuse_core PRIVATE hwy::hwy)
