# liblinfuse, with the C API, and the package that `find_package(linfuse)` finds.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

find_path(LINFUSE_DLPACK_DIR dlpack/dlpack.h)
if(NOT LINFUSE_DLPACK_DIR)
  message(STATUS "linfuse: DLPack is not installed; fetching it")
  include(FetchContent)
  # Only its header is wanted, so SOURCE_SUBDIR names a folder with no project.
  FetchContent_Declare(dlpack
    GIT_REPOSITORY https://github.com/dmlc/dlpack.git GIT_TAG v1.1 GIT_SHALLOW ON
    SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(dlpack)
  set(LINFUSE_DLPACK_DIR ${dlpack_SOURCE_DIR}/include)
endif()

add_library(linfuse SHARED src/c_api/arguments.cpp src/c_api/c_api.cpp)
add_library(linfuse::linfuse ALIAS linfuse)
# A copy of DLPack's header, in a folder of its own so that the user's comes first.
set(dlpack_copy ${CMAKE_INSTALL_INCLUDEDIR}/linfuse/third_party)
target_include_directories(linfuse PRIVATE src PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(linfuse SYSTEM PUBLIC
  $<BUILD_INTERFACE:${LINFUSE_DLPACK_DIR}> $<INSTALL_INTERFACE:${dlpack_copy}>)
target_compile_features(linfuse PUBLIC cxx_std_20)
target_compile_definitions(linfuse PRIVATE LINFUSE_VERSION="${PROJECT_VERSION}")
target_link_libraries(linfuse PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,linfuse_core> linfuse_warnings)
set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
target_link_options(linfuse PRIVATE LINKER:--version-script=${exports})
# The C++ structs may grow from one minor version to the next.
set_target_properties(linfuse PROPERTIES LINK_DEPENDS ${exports}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/linfuse)
install(TARGETS linfuse EXPORT linfuse)
install(EXPORT linfuse NAMESPACE linfuse:: FILE linfuse-config.cmake DESTINATION ${package_dir})
install(DIRECTORY include/linfuse TYPE INCLUDE)
install(FILES ${LINFUSE_DLPACK_DIR}/dlpack/dlpack.h DESTINATION ${dlpack_copy}/dlpack)
write_basic_package_version_file(linfuse-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/linfuse-config-version.cmake DESTINATION ${package_dir})
