find_package(GTest CONFIG QUIET)
if(NOT GTest_FOUND)
  message(STATUS "linfuse: GoogleTest is not installed; fetching it")
  include(FetchContent)
  set(BUILD_GMOCK OFF CACHE BOOL "" FORCE)
  set(INSTALL_GTEST OFF CACHE BOOL "" FORCE)
  FetchContent_Declare(googletest SYSTEM
    GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(googletest)
endif()

file(GLOB tests CONFIGURE_DEPENDS */*_test.cpp)
file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
list(REMOVE_ITEM support ${tests})
# The tests reach inside, so they take the shared library's parts and not the library.
add_executable(linfuse_tests ${tests} ${support} $<TARGET_OBJECTS:linfuse>)
target_include_directories(linfuse_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src ${LINFUSE_DLPACK_DIR})
target_link_libraries(linfuse_tests PRIVATE
  linfuse_core linfuse_warnings GTest::gtest_main OpenMP::OpenMP_CXX hwy::hwy)
# Only the support code has loops worth the optimiser's time.
set_source_files_properties(${tests} PROPERTIES COMPILE_OPTIONS -O0)
if(LINFUSE_WITH_CUDA)
  target_link_libraries(linfuse_tests PRIVATE CUDA::cudart_static)
  target_compile_definitions(linfuse_tests PRIVATE LINFUSE_WITH_CUDA)
  add_library(old_driver SHARED cuda/old_driver.cpp)
  set_target_properties(old_driver PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY old_driver)
  add_dependencies(linfuse_tests old_driver)
  set_property(SOURCE cuda/old_driver_test.cpp APPEND PROPERTY
    COMPILE_DEFINITIONS LINFUSE_OLD_DRIVER="$<TARGET_FILE:old_driver>")
endif()
if(LINFUSE_WITH_SM90)
  target_compile_definitions(linfuse_tests PRIVATE LINFUSE_WITH_SM90)
endif()

# One entry per test, so that ctest shows which ones were skipped.
include(GoogleTest)
gtest_discover_tests(linfuse_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
